//! The calls in which CUDA's driver and HIP differ only by name.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys;
use cudarc::driver::sys::*;
use ringwright_types::Result;

use super::hip::IntoHip;
use super::status::Status;
use super::{cuda, hip};

#[derive(Clone, Copy)]
pub enum Driver {
    Cuda,
    Hip(&'static hip::Runtime),
}

macro_rules! renamed {
    ($($cuda:ident = $hip:ident($($argument:ident: $type:ty),*);)+) => {


        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {$(
            pub(super) unsafe fn $cuda(self, $($argument: $type),*) -> Status {
                // SAFETY: the caller vouches for the arguments.
                unsafe {
                    match self {
                        Self::Cuda => cuda::status(stringify!($cuda), sys::$cuda($($argument),*)),
                        Self::Hip(hip) => hip.status(stringify!($hip), (hip.functions.$hip)($($argument.into_hip()),*) as c_int),
                    }
                }
            }
        )+}
    };
}

renamed! {
    cuInit = hipInit(flags: c_uint);
    cuDeviceGetCount = hipGetDeviceCount(count: *mut c_int);
    cuDeviceGet = hipDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName = hipDeviceGetName(name: *mut c_char, room: c_int, device: CUdevice);
    cuDeviceGetUuid_v2 = hipDeviceGetUuid(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceCanAccessPeer = hipDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);

    cuModuleLoadData = hipModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleUnload = hipModuleUnload(module: CUmodule);
    cuModuleGetFunction = hipModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuOccupancyMaxActiveBlocksPerMultiprocessor = hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut c_int, function: CUfunction, threads: c_int, shared: usize);
    cuLaunchKernel = hipModuleLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint, z: c_uint,
        shared: c_uint, stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void);

    cuMemGetInfo_v2 = hipMemGetInfo(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2 = hipMalloc(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2 = hipFree(address: CUdeviceptr);
    cuMemHostAlloc = hipHostMalloc(address: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost = hipHostFree(address: *mut c_void);
    cuMemHostRegister_v2 = hipHostRegister(address: *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostUnregister = hipHostUnregister(address: *mut c_void);
    cuMemHostGetDevicePointer_v2 = hipHostGetDevicePointer(seen: *mut CUdeviceptr, address: *mut c_void, flags: c_uint);
    cuPointerGetAttribute = hipPointerGetAttribute(value: *mut c_void, attribute: CUpointer_attribute, address: CUdeviceptr);
    cuMemcpyHtoDAsync_v2 = hipMemcpyHtoDAsync(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2 = hipMemcpyDtoHAsync(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoDAsync_v2 = hipMemcpyDtoDAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuIpcGetMemHandle = hipIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    cuIpcOpenMemHandle_v2 = hipIpcOpenMemHandle(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    cuIpcCloseMemHandle = hipIpcCloseMemHandle(address: CUdeviceptr);

    cuStreamCreate = hipStreamCreateWithFlags(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2 = hipStreamDestroy(stream: CUstream);
    cuStreamQuery = hipStreamQuery(stream: CUstream);
    cuStreamSynchronize = hipStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent = hipStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuEventCreate = hipEventCreateWithFlags(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2 = hipEventDestroy(event: CUevent);
    cuEventRecord = hipEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery = hipEventQuery(event: CUevent);

    cuThreadExchangeStreamCaptureMode = hipThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
    cuStreamBeginCapture_v2 = hipStreamBeginCapture(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamEndCapture = hipStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuStreamIsCapturing = hipStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuStreamGetCaptureInfo_v2 = hipStreamGetCaptureInfo_v2(
        stream: CUstream, status: *mut CUstreamCaptureStatus, id: *mut u64, graph: *mut CUgraph,
        nodes: *mut *const CUgraphNode, count: *mut usize);
    cuGraphInstantiateWithFlags = hipGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphUpload = hipGraphUpload(executable: CUgraphExec, stream: CUstream);
    cuGraphLaunch = hipGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuGraphDestroy = hipGraphDestroy(graph: CUgraph);
    cuGraphExecDestroy = hipGraphExecDestroy(executable: CUgraphExec);
    cuUserObjectCreate = hipUserObjectCreate(
        object: *mut CUuserObject, argument: *mut c_void, destroy: CUhostFn, count: c_uint, flags: c_uint);
    cuGraphRetainUserObject = hipGraphRetainUserObject(graph: CUgraph, object: CUuserObject, count: c_uint, flags: c_uint);
}

/// Calls the driver, and gives the [`Status`].
macro_rules! status {
    ($driver:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let driver: $crate::gpu::driver::Driver = $driver;
        // SAFETY: the driver is loaded and has the function, since its version has been checked.
        // Handles are live ones that it gave out, and pointers are to locals that outlive the call
        // or to ranges that the `Device` contract makes valid.
        unsafe { driver.$function($($argument),*) }
    }};
}
pub(super) use status;

/// Calls the driver and turns a failure into an error that names the call.
macro_rules! call {
    ($($call:tt)+) => { $crate::gpu::driver::status!($($call)+).check() };
}
pub(super) use call;

/// Calls a function whose first parameter is its result.
macro_rules! fetch {
    ($driver:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::gpu::status::with_result(|result| $crate::gpu::driver::call!($driver, $function(result $(, $argument)*)))
    };
}
pub(super) use fetch;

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

pub type Event = Shared<CUevent_st>;

impl Driver {
    pub fn new_event(self) -> Result<Event> {
        fetch!(self, cuEventCreate(CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)).map(Shared)
    }

    pub fn has_passed(self, event: Event) -> Result<bool> {
        status!(self, cuEventQuery(event.0)).is_ready()
    }

    pub fn is_capturing(self, stream: CUstream) -> bool {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let known = call!(self, cuStreamIsCapturing(stream, &raw mut status)).is_ok();
        known && status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
    }
}
