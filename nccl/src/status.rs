//! Result codes, their messages, and the guard around every entry point.

use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use parking_lot::Mutex;
use ringwright_runtime::Error;

use crate::comm::Handle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Code {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
}

const MEANINGS: [&CStr; 8] = [
    c"no error",
    c"the GPU's driver has refused a call",
    c"the system has refused a call",
    c"a fault in Ringwright",
    c"invalid argument",
    c"invalid usage",
    c"another rank has failed or cannot be reached",
    c"the operation is in progress",
];

#[derive(Clone, Debug)]
pub struct Refusal(pub Code, pub String);

pub type Outcome<T = Code> = Result<T, Refusal>;

pub fn bad_argument(message: impl Into<String>) -> Refusal {
    Refusal(Code::InvalidArgument, message.into())
}

pub fn bad_usage(message: impl Into<String>) -> Refusal {
    Refusal(Code::InvalidUsage, message.into())
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::Mismatch { .. } => Code::InvalidUsage,
            Error::Driver(_) | Error::OutOfMemory { .. } | Error::OverBudget { .. } => {
                Code::UnhandledCudaError
            }
            Error::Unavailable(_) | Error::Exhausted { .. } => Code::SystemError,
            _ => Code::RemoteError,
        };
        Self(code, error.to_string())
    }
}

static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

impl Refusal {
    /// Makes it the last error, and logs it unless it already is.
    pub fn report(&self, function: &str) -> Code {
        let (message, mut last) = (format!("{function}: {}", self.1), LAST_ERROR.lock());
        if *last != message {
            tracing::warn!("{message}");
            *last = message;
        }
        self.0
    }
}

pub fn guard(function: &str, body: impl FnOnce() -> Outcome) -> Code {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        crate::log::start();
        body()
    }));
    let panicked =
        |_| Err(Refusal(Code::InternalError, "Ringwright has panicked; please report it".into()));
    outcome.unwrap_or_else(panicked).unwrap_or_else(|refusal| refusal.report(function))
}

/// Defines guarded entry points. Each body gives an [`Outcome`].
macro_rules! entry_points {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)+) => {$(
        $(#[$attribute])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $crate::status::Code {
            $crate::status::guard(stringify!($name), || $body)
        }
    )+};
}
pub(crate) use entry_points;

/// Where the caller wants a result, or null.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Outcome {
        if self.0.is_null() {
            return Err(bad_argument("the pointer for the result is null"));
        }
        // SAFETY: only C makes an `Out`, and NCCL's interface has it point to a `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(Code::Success)
    }

    pub fn at(&self, index: usize) -> Self {
        Self(if self.0.is_null() { self.0 } else { self.0.wrapping_add(index) })
    }
}

/// What the caller passes by pointer, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(self, index: usize) -> Option<T> {
        // SAFETY: only C makes an `In`, and callers stay within the length that C has given.
        (!self.0.is_null()).then(|| unsafe { self.0.add(index).read_unaligned() })
    }

    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }

    pub fn address(self) -> u64 {
        self.0.expose_provenance() as u64
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: c_int) -> *const c_char {
    usize::try_from(code)
        .ok()
        .and_then(|code| MEANINGS.get(code))
        .unwrap_or(&c"unknown result code")
        .as_ptr()
}

/// The text lasts until this thread asks again.
#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: Handle) -> *const c_char {
    thread_local!(static SHOWN: std::cell::RefCell<CString> = Default::default());
    let text = CString::new(LAST_ERROR.lock().replace('\0', " ")).unwrap_or_default();
    let show = |shown: &std::cell::RefCell<CString>| {
        shown.replace(text);
        shown.borrow().as_ptr()
    };
    SHOWN.try_with(show).unwrap_or(c"".as_ptr())
}

/// For a structure that the caller fills in part.
impl<T> From<In<T>> for Out<T> {
    fn from(given: In<T>) -> Self {
        Self(given.0.cast_mut())
    }
}
