//! Finding functions in the process, past this library's own definitions of them.

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::Pointer;

pub const NCCL_NAMES: [&CStr; 2] = [c"libnccl.so.2", c"librccl.so.1"];
/// The first version of `dlsym` on this architecture, which every later glibc keeps.
const DLSYM_VERSION: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

type Dlsym = unsafe extern "C" fn(Pointer, *const c_char) -> Pointer;

/// The C library's `dlsym`. This does not allocate, since allocators call `dlsym` as they start.
pub fn real_dlsym() -> Dlsym {
    static KNOWN: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: glibc defines `dlsym` under that version, with that signature.
    unsafe {
        if KNOWN.load(Relaxed).is_null() {
            KNOWN.store(
                libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), DLSYM_VERSION.as_ptr()),
                Relaxed,
            );
        }
        std::mem::transmute::<Pointer, Dlsym>(KNOWN.load(Relaxed))
    }
}

/// `library` is a handle of `dlopen`'s, or one of its constants.
pub fn find(library: Pointer, name: &CStr) -> Option<Pointer> {
    // SAFETY: the handle is valid, and the name is a string.
    Some(unsafe { real_dlsym()(library, name.as_ptr()) }).filter(|found| !found.is_null())
}

/// # Safety
/// `F` is the type of the function that has this name.
pub unsafe fn function<F: Copy>(library: Pointer, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    find(library, name).map(|found| unsafe { std::mem::transmute_copy(&found) })
}

/// A library that the program has loaded already.
pub fn loaded(name: &CStr) -> Option<Pointer> {
    // SAFETY: with this flag nothing is loaded, so no initialiser runs.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    (!library.is_null()).then_some(library)
}

/// The path of the library that holds this address.
pub fn library_at(address: Pointer) -> Option<&'static CStr> {
    // SAFETY: zeros are a valid `Dl_info`, and the name lasts as long as the library, which is in use.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(address, &raw mut found) != 0 && !found.dli_fname.is_null();
        is_found.then(|| CStr::from_ptr(found.dli_fname))
    }
}

pub fn is_own(address: Pointer) -> bool {
    library_at(address) == library_at(is_own as fn(Pointer) -> bool as Pointer)
}
