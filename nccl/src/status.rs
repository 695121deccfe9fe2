//! Result codes, their messages, and the guard around every entry point.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::LocalKey;

use parking_lot::Mutex;
use ringwright_runtime::Error;

/// A pointer to a buffer on the device.
pub type Address = u64;

/// An `ncclComm_t`: a number that is never reused, so that a stale one is an error. 0 is null.
pub type Handle = usize;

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

const MEANINGS: [&CStr; 9] = [
    c"no error",
    c"the GPU's driver has refused a call",
    c"the system has refused a call",
    c"a fault in Ringwright",
    c"invalid argument",
    c"invalid usage",
    c"another rank has failed or cannot be reached",
    c"the operation is in progress",
    c"the operation has timed out",
];

#[derive(Clone, Debug)]
pub struct NcclError(pub Code, pub String);

pub type NcclResult<T = Code> = Result<T, NcclError>;

pub fn bad_argument(message: impl Into<String>) -> NcclError {
    NcclError(Code::InvalidArgument, message.into())
}

pub fn bad_usage(message: impl Into<String>) -> NcclError {
    NcclError(Code::InvalidUsage, message.into())
}

impl From<Error> for NcclError {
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

impl NcclError {
    /// Makes it the last error, and logs it unless it already is.
    pub fn report(&self, function: &str) -> Code {
        let message = format!("{function}: {}", self.1);
        let mut last = LAST_ERROR.lock();
        if *last != message {
            tracing::warn!("{message}");
            *last = message;
        }
        self.0
    }
}

pub fn guard(function: &str, body: impl FnOnce() -> NcclResult) -> Code {
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        crate::log::start();
        body()
    }));
    let panicked =
        |_| Err(NcclError(Code::InternalError, "Ringwright has panicked; please report it".into()));
    outcome.unwrap_or_else(panicked).unwrap_or_else(|error| error.report(function))
}

/// Exports each function under its name, and with a `p` before it, by which profilers reach it.
macro_rules! exports {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty $body:block)+) => {$(
        const _: () = {
            $(#[$attribute])*
            #[allow(clippy::too_many_arguments, clippy::unused_unit, reason = "the signature is NCCL's")]
            fn body($($argument: $type),*) -> $result $body

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn plain($($argument: $type),*) -> $result {
                body($($argument),*)
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn for_profilers($($argument: $type),*) -> $result {
                body($($argument),*)
            }
        };
    )+};
}
pub(crate) use exports;

/// Exports guarded functions. Each body gives an [`NcclResult`].
macro_rules! entry_points {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)+) => {
        $crate::status::exports! {$(
            $(#[$attribute])*
            fn $name($($argument: $type),*) -> $crate::status::Code {
                $crate::status::guard(stringify!($name), || $body)
            }
        )+}
    };
}
pub(crate) use entry_points;

/// Where the caller wants a result, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> NcclResult {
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
    pub const NULL: Self = Self(std::ptr::null());

    pub fn get(self, index: usize) -> Option<T> {
        // SAFETY: only C makes an `In`, and callers stay within the length that C has given.
        (!self.0.is_null()).then(|| unsafe { self.0.add(index).read_unaligned() })
    }

    /// What is `offset` bytes into the structure.
    pub fn field<U>(self, offset: usize) -> In<U> {
        In(self.0.wrapping_byte_add(offset).cast())
    }

    pub fn address(self) -> u64 {
        self.0.expose_provenance() as u64
    }
}

impl In<c_char> {
    pub fn text(self) -> Option<String> {
        // SAFETY: NCCL's interface makes it a C string.
        (!self.0.is_null())
            .then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

/// A C string that lasts until this thread puts another in `storage`.
pub fn store_text(storage: &'static LocalKey<RefCell<CString>>, text: &str) -> *const c_char {
    let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
    let store = |stored: &RefCell<CString>| {
        stored.replace(text);
        stored.borrow().as_ptr()
    };
    storage.try_with(store).unwrap_or(c"".as_ptr())
}

exports! {
    fn ncclGetErrorString(code: c_int) -> *const c_char {
        let meaning = usize::try_from(code).ok().and_then(|code| MEANINGS.get(code));
        meaning.unwrap_or(&c"unknown result code").as_ptr()
    }

    fn ncclGetLastError(_comm: Handle) -> *const c_char {
        thread_local!(static STORAGE: RefCell<CString> = RefCell::default());
        store_text(&STORAGE, &LAST_ERROR.lock())
    }
}

/// For a structure that the caller fills in part.
impl<T> From<In<T>> for Out<T> {
    fn from(given: In<T>) -> Self {
        Self(given.0.cast_mut())
    }
}
