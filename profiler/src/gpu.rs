//! The GPU that the calling thread uses, from the runtime that the program has loaded.

use std::ffi::{CStr, c_char, c_int};

use crate::loader::{self, function};

/// Each runtime's names, and its functions for the current device, its name, its bus id and its memory.
const RUNTIMES: [(&[&CStr], [&CStr; 4]); 2] = [
    (
        &[c"libcuda.so.1"],
        [c"cuCtxGetDevice", c"cuDeviceGetName", c"cuDeviceGetPCIBusId", c"cuDeviceTotalMem_v2"],
    ),
    (
        &[c"libamdhip64.so.7", c"libamdhip64.so.6", c"libamdhip64.so"],
        [c"hipGetDevice", c"hipDeviceGetName", c"hipDeviceGetPCIBusId", c"hipDeviceTotalMem"],
    ),
];

type Current = unsafe extern "C" fn(*mut c_int) -> c_int;
type Text = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;
type Size = unsafe extern "C" fn(*mut u64, c_int) -> c_int;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Gpu {
    pub name: String,
    pub bus_id: String,
    pub memory_bytes: u64,
}

fn ask((names, functions): (&[&CStr], [&CStr; 4])) -> Option<Gpu> {
    let runtime = names.iter().find_map(|name| loader::loaded(name))?;
    let mut device = 0;
    let mut memory_bytes = 0;
    // SAFETY: both runtimes have these signatures, and the buffers have the sizes that are passed.
    unsafe {
        (function::<Current>(runtime, functions[0])?(&raw mut device) == 0).then_some(())?;
        function::<Size>(runtime, functions[3])?(&raw mut memory_bytes, device);
        let text = |name| {
            let mut buffer = [0u8; 256];
            function::<Text>(runtime, name)?(buffer.as_mut_ptr().cast(), 255, device);
            Some(CStr::from_bytes_until_nul(&buffer).ok()?.to_string_lossy().into())
        };
        Some(Gpu { name: text(functions[1])?, bus_id: text(functions[2])?, memory_bytes })
    }
}

pub fn current() -> Option<Gpu> {
    RUNTIMES.into_iter().find_map(ask)
}

/// Such as `nccl-2.28`.
pub fn library_name() -> String {
    let named = |(file, name): (&CStr, &str)| {
        let mut code = 0;
        // SAFETY: that is the function's signature.
        unsafe { function::<Current>(loader::loaded(file)?, c"ncclGetVersion")?(&raw mut code) };
        Some(format!("{name}-{}.{}", code / 10_000, code / 100 % 100))
    };
    loader::NCCL_NAMES.into_iter().zip(["nccl", "rccl"]).find_map(named).unwrap_or("nccl".into())
}
