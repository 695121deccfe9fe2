//! What only AMD's runtime has.

mod cache;
mod compiler;
mod convert;

use std::ffi::{CStr, c_int};
use std::path::PathBuf;
use std::sync::OnceLock;

pub use abi::hipHostMallocCoherent as COHERENT;
pub use convert::IntoHip;
use ringwright_bindings::hip as abi;
use ringwright_os::libraries;
use ringwright_types::{Address, Result};

use super::facts::DeviceFacts;
use super::status::{Status, with_result};

/// ROCm 6.0.
const OLDEST_RUNTIME: c_int = 60_000_000;
/// Of the clock that kernels read, where the runtime does not say.
const USUAL_KILOHERTZ: c_int = 100_000;

pub struct Runtime {
    pub(super) functions: abi::Functions,
    version: c_int,
    folder: Option<PathBuf>,
}

macro_rules! status {
    ($hip:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: pointers are to locals that outlive the call.
        $hip.status(stringify!($function), unsafe { ($hip.functions.$function)($($argument),*) } as c_int)
    };
}

impl Runtime {
    pub fn get() -> Result<&'static Self, String> {
        static LOADED: OnceLock<Result<Runtime, String>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(String::clone)
    }

    fn load() -> Result<Self, String> {
        let (name, library) = libraries::load(libraries::HIP, None)
            .ok_or("ROCm (libamdhip64.so) is not installed")?;
        let too_old = |cause| format!("{name} is older than ROCm 6: {cause}");
        // SAFETY: the library is HIP's, whose functions have the types of its headers.
        let functions = unsafe { abi::Functions::from_library(library) }
            .map_err(|error| too_old(libraries::cause(&error)))?;
        let mut version = 0;
        // SAFETY: `version` outlives the call.
        if unsafe { (functions.hipRuntimeGetVersion)(&raw mut version) } == 0
            && version < OLDEST_RUNTIME
        {
            return Err(too_old(format!("its version is {version}")));
        }
        Ok(Self {
            folder: libraries::folder_of(functions.hipGetDevice as usize),
            functions,
            version,
        })
    }

    /// HIP remembers a thread's last failure, which the program would take for its own.
    pub fn status(&'static self, function: &'static str, code: c_int) -> Status {
        if code != 0 {
            // SAFETY: it takes nothing.
            unsafe { (self.functions.hipGetLastError)() };
        }
        let describe = |code| {
            let reason = Self::get().map(|hip| hip.reason(code)).unwrap_or_default();
            format!("{reason} (HIP error {code})")
        };
        Status { function, code, describe }
    }

    fn reason(&self, code: c_int) -> String {
        // SAFETY: it gives a static string for any code.
        unsafe { CStr::from_ptr((self.functions.hipGetErrorString)(code as abi::hipError_t)) }
            .to_string_lossy()
            .into()
    }

    pub fn current_device(&'static self) -> Result<c_int> {
        with_result(|device| status!(self, hipGetDevice(device)).check())
    }

    pub fn choose(&'static self, device: c_int) -> Result<()> {
        status!(self, hipSetDevice(device)).check()
    }

    pub fn enable_access(&'static self, peer: c_int) -> Status {
        status!(self, hipDeviceEnablePeerAccess(peer, 0))
    }

    pub fn bus_id(&'static self, device: c_int) -> Result<[u8; 16]> {
        let mut text = [0u8; 16];
        status!(self, hipDeviceGetPCIBusId(text.as_mut_ptr().cast(), 16, device)).check()?;
        Ok(text)
    }

    pub fn has_xgmi(&'static self, device: c_int, peer: c_int) -> bool {
        let mut kind = 0;
        let mut hops = 0;
        let asked =
            status!(self, hipExtGetLinkTypeAndHopCount(device, peer, &raw mut kind, &raw mut hops));
        asked.code == 0 && (kind, hops) == (abi::HSA_AMD_LINK_INFO_TYPE_XGMI, 1)
    }

    /// A running kernel may never see what another GPU writes to ordinary memory, which the L2 cache
    /// keeps. Uncached memory is the faster of the two kinds that it does not.
    pub fn allocate_uncached(&'static self, address: *mut Address, bytes: usize) -> Status {
        match status!(
            self,
            hipExtMallocWithFlags(address.into_hip(), bytes, abi::hipDeviceMallocUncached)
        ) {
            status if status.code == 0 => status,
            _ => status!(
                self,
                hipExtMallocWithFlags(address.into_hip(), bytes, abi::hipDeviceMallocFinegrained)
            ),
        }
    }

    pub(super) fn examine(&'static self, device: c_int) -> Result<DeviceFacts> {
        let attribute = |name| {
            with_result(|value| status!(self, hipDeviceGetAttribute(value, name, device)).check())
        };
        let properties =
            with_result(|all| status!(self, hipGetDevicePropertiesR0600(all, device)).check())?;
        let target = CStr::from_bytes_until_nul(bytemuck::cast_slice(&properties.gcnArchName))
            .unwrap_or_default()
            .to_string_lossy();
        let kilohertz =
            attribute(abi::hipDeviceAttributeWallClockRate).ok().filter(|&rate| rate > 0);
        let units = attribute(abi::hipDeviceAttributeMultiprocessorCount)? as u32;
        Ok(DeviceFacts {
            has_dependent_launch: false,
            images: vec![compiler::kernels(self, &target, kilohertz.unwrap_or(USUAL_KILOHERTZ))?],
            // Small copies are kernels too, and must find room while other blocks wait.
            multiprocessors: units - units / 8,
            // Only these can write their L2 cache back from within a kernel.
            can_publish: ["gfx90a", "gfx94", "gfx95"]
                .iter()
                .any(|family| target.starts_with(family)),
            needs_flush: true,
        })
    }
}
