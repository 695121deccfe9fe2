//! The vendors' libraries that this machine can load.

/// Each runtime, and the names of its library, newest first.
pub const RUNTIMES: [(&str, &[&str]); 4] = [
    ("CUDA driver", &["libcuda.so.1"]),
    ("HIP", &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"]),
    ("Level Zero", &["libze_loader.so.1"]),
    ("libfabric", &["libfabric.so.1"]),
];

/// The first of the names that loads. The library then stays loaded.
pub fn find(names: &[&'static str]) -> Option<&'static str> {
    // SAFETY: loading runs the library's initialisers, which are the vendor's own.
    let loads =
        |name: &&str| unsafe { libloading::Library::new(*name) }.map(std::mem::forget).is_ok();
    names.iter().copied().find(loads)
}
