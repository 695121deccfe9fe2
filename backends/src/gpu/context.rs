//! Making a GPU the calling thread's own for a while.

use cudarc::driver::sys;
use cudarc::driver::sys::{CUdevice, CUresult};
use ringwright_types::Result;

use super::cuda;
use super::driver::{Driver, Shared, call};

pub struct Context {
    pub driver: Driver,
    pub device: CUdevice,
    /// On CUDA, the primary context, which the process's other code shares. HIP needs none.
    pub primary: Shared<sys::CUctx_st>,
}

/// Restores the thread's previous GPU when dropped.
pub struct Entered {
    driver: Driver,
    /// Set if it has been changed. On HIP, its number.
    previous: Option<CUdevice>,
    capture_mode: Option<sys::CUstreamCaptureMode>,
}

impl Context {
    pub fn retain(driver: Driver, device: CUdevice) -> Result<Self> {
        let primary = match driver {
            Driver::Cuda => cuda::fetch!(cuDevicePrimaryCtxRetain(device))?,
            Driver::Hip(_) => std::ptr::null_mut(),
        };
        Ok(Self { driver, device, primary: Shared(primary) })
    }

    /// While any thread captures a graph, the driver would refuse to allocate, query or wait, and
    /// would spoil that capture. None of those touches a captured stream here.
    pub fn enter(&self) -> Result<Entered> {
        let mut entered = self.enter_to_enqueue()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        call!(self.driver, cuThreadExchangeStreamCaptureMode(&raw mut mode))?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }

    /// Lets the current GPU reach this one's memory.
    pub fn enable_access_from_current(&self) -> Result<()> {
        let status = match self.driver {
            Driver::Cuda => cuda::attempt!(cuCtxEnablePeerAccess(self.primary.0, 0)),
            Driver::Hip(hip) => hip.enable_access(self.device),
        };
        if status.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
            Ok(())
        } else {
            status.check()
        }
    }

    pub fn enter_to_enqueue(&self) -> Result<Entered> {
        let previous = match self.driver {
            Driver::Cuda if cuda::fetch!(cuCtxGetCurrent())? == self.primary.0 => None,
            Driver::Cuda => cuda::call!(cuCtxPushCurrent_v2(self.primary.0)).map(|()| Some(0))?,
            Driver::Hip(hip) => match hip.current_device()? {
                current if current == self.device => None,
                current => hip.choose(self.device).map(|()| Some(current))?,
            },
        };
        Ok(Entered { driver: self.driver, previous, capture_mode: None })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Driver::Cuda = self.driver {
            let _ = cuda::call!(cuDevicePrimaryCtxRelease_v2(self.device));
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            let _ = call!(self.driver, cuThreadExchangeStreamCaptureMode(mode));
        }
        let _ = self.previous.map(|previous| match self.driver {
            Driver::Cuda => cuda::fetch!(cuCtxPopCurrent_v2()).map(drop),
            Driver::Hip(hip) => hip.choose(previous),
        });
    }
}
