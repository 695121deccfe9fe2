//! What a call of either vendor's driver has returned.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use cudarc::driver::sys::CUresult;
use ringwright_types::{Error, Result};

#[derive(Clone, Copy)]
#[must_use]
pub struct Status {
    pub function: &'static str,
    pub code: c_int,
    /// The vendor's words for a code.
    pub describe: fn(c_int) -> String,
}

impl Status {
    /// Both vendors give the codes that are asked for here the same numbers.
    pub fn is(self, code: CUresult) -> bool {
        self.code == code as c_int
    }

    pub fn check(self) -> Result<()> {
        if self.code == 0 {
            return Ok(());
        }
        Err(Error::Driver(format!("{} failed: {}", self.function, (self.describe)(self.code))))
    }

    /// The answer to a query of a stream or an event.
    pub fn is_ready(self) -> Result<bool> {
        if self.is(CUresult::CUDA_ERROR_NOT_READY) {
            return Ok(false);
        }
        Self { function: "a kernel", ..self }.check()?;
        Ok(true)
    }
}

/// The value that `call` writes through its pointer.
pub fn with_result<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut result = MaybeUninit::zeroed();
    call(result.as_mut_ptr())?;
    // SAFETY: the driver has succeeded, so it has written the result.
    Ok(unsafe { result.assume_init() })
}
