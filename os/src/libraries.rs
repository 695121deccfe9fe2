//! The vendors' libraries that this machine can load. None is ever unloaded.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use libloading::os::unix::Library;
use libloading::os::unix::{RTLD_LAZY, RTLD_LOCAL, RTLD_NOW};

/// The names of a library, newest first.
type Names = &'static [&'static str];

pub const HIP: Names = &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
pub const LEVEL_ZERO: Names = &["libze_loader.so.1"];

pub const RUNTIMES: [(&str, Names); 4] = [
    ("CUDA driver", &["libcuda.so.1"]),
    ("HIP", HIP),
    ("Level Zero", LEVEL_ZERO),
    ("libfabric", &["libfabric.so.1"]),
];

/// Dropping the handle does not unload the library.
fn open(path: &Path, flags: i32) -> Option<Library> {
    let flags = RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NODELETE | flags;
    // SAFETY: loading runs the library's initialisers, which are the vendor's own.
    unsafe { Library::open(Some(path), flags) }.ok()
}

/// Loads a file by its path or from the loader's path. The error is the loader's own words.
pub fn open_file(path: &Path) -> Result<Library, String> {
    // SAFETY: loading runs the library's initialisers, and the user has named or installed it.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE) }
        .map_err(|error| cause(&error))
}

pub fn already_loaded(names: Names) -> Option<(&'static str, Library)> {
    names.iter().find_map(|&name| Some((name, open(name.as_ref(), libc::RTLD_NOLOAD)?)))
}

/// The program's own copy if it has one, since streams belong to it. Or else the first in `beside`,
/// under `ROCM_PATH`, on the loader's path, or where ROCm installs itself.
pub fn load(names: Names, beside: Option<&Path>) -> Option<(&'static str, Library)> {
    let chosen = std::env::var_os("ROCM_PATH").map(|root| PathBuf::from(root).join("lib"));
    let usual = ["", "/opt/rocm/lib"].map(Path::new);
    let mut folders = beside.into_iter().chain(chosen.as_deref()).chain(usual);
    let in_folder =
        |folder: &Path| names.iter().find_map(|&name| Some((name, open(&folder.join(name), 0)?)));
    already_loaded(names).or_else(|| folders.find_map(in_folder))
}

/// The loader's own words for a failure.
pub fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}

/// The folder of the library that has a function at this address.
pub fn folder_of(function: usize) -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, and on success its name is a string of the loader's.
    let name = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function as *const c_void, &raw mut found) != 0)
            .then(|| CStr::from_ptr(found.dli_fname))?
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).parent().map(Path::to_owned)
}

/// The first of the names that loads.
pub fn find(names: Names) -> Option<&'static str> {
    load(names, None).map(|found| found.0)
}
