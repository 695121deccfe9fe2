//! The line of Python from which this thread has called NCCL.

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int};
use std::sync::LazyLock;

use parking_lot::Mutex;
use ringwright_telemetry::snapshot::CallInfo;

use crate::abi::{self, Pointer};
use crate::loader;

const MOST_SITES: usize = 4096;
const MOST_FRAMES: usize = 64;

/// Functions that Python has from version 3.9 on.
struct Python {
    own_thread: unsafe extern "C" fn() -> Pointer,
    is_finalizing: unsafe extern "C" fn() -> c_int,
    lock: unsafe extern "C" fn() -> c_int,
    unlock: unsafe extern "C" fn(c_int),
    frame_of: unsafe extern "C" fn(Pointer) -> Pointer,
    caller_of: unsafe extern "C" fn(Pointer) -> Pointer,
    code_of: unsafe extern "C" fn(Pointer) -> Pointer,
    line_of: unsafe extern "C" fn(Pointer) -> c_int,
    attribute: unsafe extern "C" fn(Pointer, *const c_char) -> Pointer,
    text_of: unsafe extern "C" fn(Pointer) -> *const c_char,
    release: unsafe extern "C" fn(Pointer),
    error: unsafe extern "C" fn() -> Pointer,
    clear_error: unsafe extern "C" fn(),
}

static PYTHON: LazyLock<Option<Python>> = LazyLock::new(|| {
    use loader::function;
    let all = libc::RTLD_DEFAULT;
    // SAFETY: the fields have the types of the functions that they are given.
    unsafe {
        Some(Python {
            own_thread: function(all, c"PyGILState_GetThisThreadState")?,
            is_finalizing: function(all, c"Py_IsFinalizing")
                .or(function(all, c"_Py_IsFinalizing"))?,
            lock: function(all, c"PyGILState_Ensure")?,
            unlock: function(all, c"PyGILState_Release")?,
            frame_of: function(all, c"PyThreadState_GetFrame")?,
            caller_of: function(all, c"PyFrame_GetBack")?,
            code_of: function(all, c"PyFrame_GetCode")?,
            line_of: function(all, c"PyFrame_GetLineNumber")?,
            attribute: function(all, c"PyObject_GetAttrString")?,
            text_of: function(all, c"PyUnicode_AsUTF8")?,
            release: function(all, c"Py_DecRef")?,
            error: function(all, c"PyErr_Occurred")?,
            clear_error: function(all, c"PyErr_Clear")?,
        })
    }
});

impl Python {
    /// # Safety
    /// The thread holds the interpreter's lock, and `frame` is a frame.
    unsafe fn place_of(&self, frame: Pointer) -> Option<String> {
        // SAFETY: each object is released once, after its last use. Releasing null does nothing.
        unsafe {
            let code = (self.code_of)(frame);
            let file = (self.attribute)(code, c"co_filename".as_ptr());
            let text = if file.is_null() { &[] } else { abi::text((self.text_of)(file)) };
            let place =
                CallInfo::place_of(&String::from_utf8_lossy(text), (self.line_of)(frame).into());
            (self.clear_error)();
            (self.release)(file);
            (self.release)(code);
            place
        }
    }

    /// The innermost frame that is not PyTorch's. NCCL's own threads have none, and take no lock.
    fn place(&self) -> Option<String> {
        // SAFETY: frames are used only under the lock, and each is released once.
        unsafe {
            let thread = Some((self.own_thread)())
                .filter(|thread| !thread.is_null() && (self.is_finalizing)() == 0)?;
            let state = (self.lock)();
            let mut frame = if (self.error)().is_null() {
                (self.frame_of)(thread)
            } else {
                std::ptr::null_mut()
            };
            let mut place = None;
            for _ in 0..MOST_FRAMES {
                if frame.is_null() || place.is_some() {
                    break;
                }
                place = self.place_of(frame);
                let caller = (self.caller_of)(frame);
                (self.release)(std::mem::replace(&mut frame, caller));
            }
            (self.release)(frame);
            (self.unlock)(state);
            place
        }
    }
}

/// Such as `train.py:212`. It is empty outside Python.
pub fn call_site() -> &'static str {
    static SITES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let Some(place) = PYTHON.as_ref().and_then(Python::place) else { return "" };
    let mut sites = SITES.lock();
    if !sites.contains(&*place) && sites.len() < MOST_SITES {
        sites.insert(place.clone().leak());
    }
    sites.get(&*place).copied().unwrap_or_default()
}
