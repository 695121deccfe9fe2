//! The driver's entry points, with errors in words and the context made current.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use ringwright_engine::{Error, Result};

/// CUDA 12.0, the oldest driver that accepts the embedded PTX.
const OLDEST_DRIVER: c_int = 12_000;
const PTX: &str = concat!(include_str!("../../kernels/kernels.ptx"), "\0");

/// Calls the driver and turns a failure into an error that names the call.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: the driver is loaded and has the function, since `initialise` checked its version.
        // Handles are live ones that it gave out, and pointers are to locals that outlive the call
        // or to ranges that the `Device` contract makes valid.
        let status = unsafe { cudarc::driver::sys::$function($($argument),*) };
        $crate::cuda::driver::check(stringify!($function), status)
    }};
}
pub(super) use call;

/// Calls a function whose first parameter is its result.
macro_rules! fetch {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::with_result(|result| $crate::cuda::driver::call!($function(result $(, $argument)*)))
    };
}
pub(super) use fetch;

pub fn with_result<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut result = MaybeUninit::zeroed();
    call(result.as_mut_ptr())?;
    // SAFETY: the driver has succeeded, so it has written the result.
    Ok(unsafe { result.assume_init() })
}

pub fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver leaves `text` null or points it at a static string.
    let reason = unsafe {
        let known = sys::cuGetErrorString(status, &raw mut text) == CUresult::CUDA_SUCCESS;
        if known { CStr::from_ptr(text).to_string_lossy() } else { "unknown error".into() }
    };
    Err(Error::Driver(format!("{function} failed: {reason} (CUDA error {})", status as u32)))
}

/// Loads the driver and returns the number of GPUs.
pub fn initialise() -> Result<c_int> {
    let unavailable = |cause: String| Error::Unavailable(format!("CUDA is not available: {cause}"));
    // SAFETY: this only tries to load NVIDIA's library. Without the check, cudarc would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err(unavailable("the NVIDIA driver (libcuda.so.1) is not installed".into()));
    }
    let version = fetch!(cuDriverGetVersion()).map_err(|error| unavailable(error.to_string()))?;
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(unavailable(format!(
            "the driver is for CUDA {major}.{minor}; 12.0 (driver 525) is the oldest"
        )));
    }
    match call!(cuInit(0)).and_then(|()| fetch!(cuDeviceGetCount())) {
        Ok(0) => Err(unavailable("no GPU is visible".into())),
        result => result.map_err(|error| unavailable(error.to_string())),
    }
}

/// A driver object that threads may share.
#[derive(Debug)]
pub struct Shared<T>(pub *mut T);

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Shared<T> {}
// SAFETY: the driver's handles are opaque, and its calls are thread-safe.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<T> {}

pub type Function = Shared<sys::CUfunc_st>;

/// A GPU's primary context, which the process's other CUDA code shares.
pub struct Context {
    pub device: sys::CUdevice,
    pub handle: Shared<sys::CUctx_st>,
}

/// Restores the thread's previous context when dropped.
pub struct Entered {
    pushed: bool,
    capture_mode: Option<sys::CUstreamCaptureMode>,
}

impl Context {
    pub fn retain(device: sys::CUdevice) -> Result<Self> {
        Ok(Self { device, handle: Shared(fetch!(cuDevicePrimaryCtxRetain(device))?) })
    }

    /// While any thread captures a graph, the driver would refuse to allocate, query or wait, and
    /// would spoil that capture. None of those touches a captured stream here.
    pub fn enter(&self) -> Result<Entered> {
        let (mut entered, mut mode) =
            (self.enter_to_enqueue()?, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        call!(cuThreadExchangeStreamCaptureMode(&raw mut mode))?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    pub fn enter_to_enqueue(&self) -> Result<Entered> {
        let pushed = fetch!(cuCtxGetCurrent())? != self.handle.0;
        if pushed {
            call!(cuCtxPushCurrent_v2(self.handle.0))?;
        }
        Ok(Entered { pushed, capture_mode: None })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            let _ = call!(cuThreadExchangeStreamCaptureMode(mode));
        }
        if self.pushed {
            let _ = fetch!(cuCtxPopCurrent_v2());
        }
    }
}

pub fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<u32> {
    Ok(fetch!(cuDeviceGetAttribute(attribute, device))? as u32)
}

pub fn name(device: sys::CUdevice) -> Result<String> {
    let mut name = [0u8; 256];
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

pub fn uuid(device: sys::CUdevice) -> Result<u128> {
    Ok(u128::from_be_bytes(fetch!(cuDeviceGetUuid_v2(device))?.bytes.map(|byte| byte as u8)))
}

pub struct Kernels {
    pub module: Shared<sys::CUmod_st>,
    pub plans: Function,
    pub packets: Function,
    pub step: Function,
    pub post: Function,
    pub delay: Function,
    pub add_time: Function,
    pub verify: Function,
}

impl Kernels {
    /// Loads every kernel now: a lazy load could block behind a kernel that waits for its caller.
    pub fn load() -> Result<Self> {
        let module = fetch!(cuModuleLoadData(PTX.as_ptr().cast()))?;
        let function = |name: &CStr| fetch!(cuModuleGetFunction(module, name.as_ptr())).map(Shared);
        Ok(Self {
            module: Shared(module),
            plans: function(c"run_plans")?,
            packets: function(c"run_packets")?,
            step: function(c"run_step_orders")?,
            post: function(c"post_ticket")?,
            delay: function(c"delay")?,
            add_time: function(c"add_time")?,
            verify: function(c"verify")?,
        })
    }
}

/// Launches a kernel whose parameters are the values behind `arguments`.
pub fn launch<T, const N: usize>(
    function: Function,
    grid: (u32, u32, u32),
    stream: sys::CUstream,
    arguments: [&T; N],
) -> Result<()> {
    let mut pointers =
        arguments.map(|argument| ptr::from_ref(argument).cast_mut().cast::<c_void>());
    let (blocks, columns, rows) = grid;
    call!(cuLaunchKernel(
        function.0,
        blocks,
        1,
        1,
        columns,
        rows,
        1,
        0,
        stream,
        pointers.as_mut_ptr(),
        ptr::null_mut()
    ))
}
