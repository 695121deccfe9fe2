//! An endpoint's event queue, which takes the errors that belong to no operation. EFA's provider
//! aborts the process if it has one of those and no queue.

use std::ffi::c_int;
use std::ptr;

use ringwright_bindings::libfabric::{self as abi, fid_eq, fid_fabric};

/// The start of `fi_ops_eq`, which the bindings keep opaque.
#[repr(C)]
struct Operations {
    _size: usize,
    _read: usize,
    read_error: Option<unsafe extern "C" fn(*mut fid_eq, *mut ErrorEntry, u64) -> isize>,
}

/// It is `fi_eq_err_entry`.
#[repr(C)]
#[derive(Default)]
struct ErrorEntry {
    _source: [u64; 3],
    error: c_int,
    _provider_error: c_int,
    _provider_data: [u64; 2],
}

/// Returns `None` if the provider has no event queues.
///
/// # Safety
/// The fabric is open.
pub unsafe fn open(fabric: *mut fid_fabric) -> Option<*mut fid_eq> {
    let mut attributes = abi::fi_eq_attr::default();
    let mut queue = ptr::null_mut();
    // SAFETY: as the caller promises. Both pointers outlive the call.
    let status = unsafe {
        (*(*fabric).ops).eq_open?(fabric, &raw mut attributes, &raw mut queue, ptr::null_mut())
    };
    (status == 0).then_some(queue)
}

/// Takes the next error, as a negative status.
///
/// # Safety
/// The queue is open.
pub unsafe fn next_error(queue: *mut fid_eq) -> Option<c_int> {
    let mut entry = ErrorEntry::default();
    // SAFETY: as the caller promises. The table starts with these fields.
    let read =
        unsafe { (*(*queue).ops.cast::<Operations>()).read_error?(queue, &raw mut entry, 0) };
    (read > 0).then(|| -entry.error.abs().max(1))
}
