//! Finding each vendor's GPUs, and what is asked of them in different ways.

use std::ffi::{CStr, c_int};

use cudarc::driver::sys::CUdevice;
use ringwright_engine::hal::GpuFamily;
use ringwright_types::{Error, Result};

use super::context::Context;
use super::driver::{Driver, call, fetch};
use super::facts::DeviceFacts;
use super::{cuda, hip};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
}

/// The hardware queues among which a driver deals out streams.
pub(super) struct Queues {
    variable: &'static str,
    usual: u32,
    most: u32,
    pub remedy: &'static str,
}

impl Queues {
    pub fn count(&self) -> u32 {
        let chosen = std::env::var(self.variable).ok().and_then(|text| text.trim().parse().ok());
        chosen.unwrap_or(self.usual).clamp(2, self.most)
    }
}

/// Asks the drivers for their most hardware queues, unless the user has chosen. Ranks that share a
/// GPU need a queue each. Does nothing once the process has a second thread.
pub fn ask_for_all_queues() {
    let alone = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    for Queues { variable, most, .. } in [Vendor::Nvidia, Vendor::Amd].map(Vendor::queues) {
        if alone && std::env::var_os(variable).is_none() {
            // SAFETY: no other thread exists that could be reading the environment.
            unsafe { std::env::set_var(variable, most.to_string()) }
        }
    }
}

impl Vendor {
    pub(super) fn queues(self) -> Queues {
        match self {
            Self::Nvidia => Queues {
                variable: "CUDA_DEVICE_MAX_CONNECTIONS",
                usual: 8,
                most: 32,
                remedy: "CUDA_DEVICE_MAX_CONNECTIONS=32 allows the most, 31",
            },
            // A GPU with more than about 24 in all time-slices them.
            Self::Amd => Queues {
                variable: "GPU_MAX_HW_QUEUES",
                usual: 4,
                most: 16,
                remedy: "GPU_MAX_HW_QUEUES=16 allows the most, 15",
            },
        }
    }

    /// Loads the driver, and counts its GPUs.
    pub(super) fn initialise(self) -> Result<(Driver, c_int)> {
        let (name, driver) = match self {
            Self::Nvidia => ("CUDA", cuda::load().map(|()| Driver::Cuda)),
            Self::Amd => ("HIP", hip::Runtime::get().map(Driver::Hip)),
        };
        let count = |driver| match call!(driver, cuInit(0))
            .and_then(|()| fetch!(driver, cuDeviceGetCount()))
        {
            Ok(0) => Err("no GPU is visible".into()),
            counted => counted.map(|count| (driver, count)).map_err(|error| error.to_string()),
        };
        driver
            .and_then(count)
            .map_err(|cause| Error::Unavailable(format!("{name} is not available: {cause}")))
    }

    pub fn device_count(self) -> Result<usize> {
        Ok(self.initialise()?.1 as usize)
    }

    /// The GPU that the calling thread has chosen.
    pub fn current_device(self) -> Result<usize> {
        let current = match self.initialise()?.0 {
            Driver::Cuda => cuda::fetch!(cuCtxGetDevice()),
            Driver::Hip(hip) => hip.current_device(),
        };
        Ok(current.unwrap_or(0) as usize)
    }

    /// Makes a GPU the calling thread's for the rest of its life, as `cudaSetDevice` does.
    pub fn make_current(self, ordinal: usize) -> Result<()> {
        let driver = self.initialise()?.0;
        let context = Context::retain(driver, fetch!(driver, cuDeviceGet(ordinal as c_int))?)?;
        std::mem::forget(context.enter_to_enqueue()?);
        std::mem::forget(context);
        Ok(())
    }

    /// The one for which the calling program has been built.
    pub fn of_program() -> Self {
        if ringwright_os::libraries::already_loaded(ringwright_os::libraries::HIP).is_some() {
            Self::Amd
        } else {
            Self::Nvidia
        }
    }
}

impl Driver {
    pub(super) fn devices(self) -> impl Iterator<Item = CUdevice> {
        let count = fetch!(self, cuDeviceGetCount()).unwrap_or(0);
        (0..count).filter_map(move |ordinal| fetch!(self, cuDeviceGet(ordinal)).ok())
    }

    pub(super) fn name(self, device: CUdevice) -> Result<String> {
        let mut name = [0u8; 256];
        call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The same in every process.
    pub(super) fn identity(self, device: CUdevice) -> Result<u128> {
        let uuid = fetch!(self, cuDeviceGetUuid_v2(device))?.bytes.map(|byte| byte as u8);
        // Some of AMD's cards all have one UUID.
        let bus_id = if let Self::Hip(hip) = self { hip.bus_id(device)? } else { [0; 16] };
        Ok(u128::from_be_bytes(uuid).wrapping_add(u128::from_le_bytes(bus_id)))
    }

    pub(super) fn examine(self, device: CUdevice, name: &str) -> Result<DeviceFacts> {
        match self {
            Self::Cuda => cuda::examine(device, name),
            Self::Hip(hip) => hip.examine(device),
        }
    }

    pub(super) fn family(self) -> GpuFamily {
        match self {
            Self::Cuda => GpuFamily::Cuda,
            Self::Hip(_) => GpuFamily::Hip,
        }
    }
}
