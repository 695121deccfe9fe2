//! Compiles the kernels for a GPU's architecture with hiprtc.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use parking_lot::Mutex;
use ringwright_bindings::comgr::Functions as Comgr;
use ringwright_bindings::hiprtc::{Functions as Rtc, hiprtcProgram, hiprtcResult};
use ringwright_os::libraries;
use ringwright_types::{Error, Result};

use super::{Runtime, cache};

macro_rules! sources {
    ($($name:literal),+) => { [$((concat!($name, "\0"), concat!(include_str!(concat!("../../../kernels/", $name)), "\0"))),+] };
}

/// Each file's name and text. The first includes the others.
const SOURCES: [(&str, &str); 24] = sources![
    "kernels.cu",
    "abi.h",
    "abort.cuh",
    "aligned.cuh",
    "channel.cuh",
    "first_channel.cuh",
    "flat.cuh",
    "flat_operand.cuh",
    "grid_barrier.cuh",
    "handshake.cuh",
    "host_driven.cuh",
    "interpreter.cuh",
    "ll.cuh",
    "numbers.cuh",
    "one_chunk.cuh",
    "operands.cuh",
    "overlapped.cuh",
    "peers.cuh",
    "proxy.cuh",
    "prelude.cuh",
    "reduce_copy.cuh",
    "scratch.cuh",
    "signals.cuh",
    "wait.cuh"
];
const RTC: &[&str] = &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"];
const COMGR: &[&str] = &["libamd_comgr.so.3", "libamd_comgr.so.2", "libamd_comgr.so"];

/// The runtime may refer to an image for as long as it is loaded, so each is kept.
pub fn kernels(hip: &Runtime, target: &str, clock_kilohertz: c_int) -> Result<&'static [u8]> {
    static IMAGES: Mutex<BTreeMap<[String; 5], &[u8]>> = Mutex::new(BTreeMap::new());
    let options = [
        format!("--offload-arch={target}"),
        format!("-DNANOSECONDS_PER_TICK={}", (1_000_000 / clock_kilohertz).max(1)),
        "-O3".into(),
        "-std=c++17".into(),
        // Fused multiply-add would round differently from the host.
        "-ffp-contract=off".into(),
    ];
    let mut images = IMAGES.lock();
    if let Some(image) = images.get(&options) {
        return Ok(image);
    }
    let runtime = format!("{} {:?}", hip.version, hip.folder);
    let mut inputs = vec![&*runtime];
    inputs.extend(SOURCES.map(|(_, text)| text));
    inputs.extend(options.iter().map(String::as_str));
    let entry = cache::Entry::new(&inputs);
    let compile_and_keep = || {
        let code = compile(hip, target, &options).map_err(|cause| {
            Error::Unavailable(format!("cannot compile the kernels for {target}: {cause}"))
        })?;
        if let Some(entry) = &entry {
            entry.write(&code);
        }
        Ok(code)
    };
    let code = entry.as_ref().and_then(cache::Entry::read).map_or_else(compile_and_keep, Ok)?;
    Ok(images.entry(options).or_insert(code.leak()))
}

/// hiprtc crashes on an architecture that its compiler does not list.
fn is_known(comgr: &Comgr, target: &str) -> bool {
    let processor = format!("--{}", target.split(':').next().unwrap_or(target));
    let mut count = 0;
    // SAFETY: the pointers are to locals, and a name is a static string.
    unsafe {
        (comgr.amd_comgr_get_isa_count)(&raw mut count);
        (0..count).any(|index| {
            let mut name = ptr::null();
            (comgr.amd_comgr_get_isa_name)(index, &raw mut name) == 0
                && CStr::from_ptr(name).to_bytes().ends_with(processor.as_bytes())
        })
    }
}

fn compile(hip: &Runtime, target: &str, options: &[String]) -> Result<Vec<u8>, String> {
    let library = |names: &'static [&str]| {
        let found = libraries::load(names, hip.folder.as_deref());
        found
            .map(|(_, library)| library)
            .ok_or(format!("{} is not installed", names[names.len() - 1]))
    };
    let unusable = |error| libraries::cause(&error);
    // SAFETY: the library is hiprtc, whose functions have the types of its header.
    let rtc = unsafe { Rtc::from_library(library(RTC)?) }.map_err(unusable)?;
    // SAFETY: as above.
    let comgr = unsafe { Comgr::from_library(library(COMGR)?) }.map_err(unusable)?;
    if !is_known(&comgr, target) {
        return Err("this ROCm does not know that architecture; install a newer one".into());
    }
    let options: Vec<_> = options.iter().flat_map(|option| CString::new(&**option)).collect();
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let names = SOURCES.map(|source| source.0.as_ptr().cast::<c_char>());
    let texts = SOURCES.map(|source| source.1.as_ptr().cast::<c_char>());
    let headers = SOURCES.len() as c_int - 1;
    let mut program = ptr::null_mut();
    // SAFETY: the strings end in zeros and outlive the program, and each buffer has the size that
    // hiprtc has asked for.
    unsafe {
        let header_texts = texts[1..].as_ptr().cast_mut();
        let header_names = names[1..].as_ptr().cast_mut();
        if (rtc.hiprtcCreateProgram)(
            &raw mut program,
            texts[0],
            names[0],
            headers,
            header_texts,
            header_names,
        ) != 0
        {
            return Err("hiprtcCreateProgram failed".into());
        }
        let fetch =
            |size: unsafe extern "C" fn(hiprtcProgram, *mut usize) -> hiprtcResult,
             get: unsafe extern "C" fn(hiprtcProgram, *mut c_char) -> hiprtcResult| {
                let mut count = 0;
                size(program, &raw mut count);
                let mut bytes = vec![0u8; count];
                (count > 0 && get(program, bytes.as_mut_ptr().cast()) == 0).then_some(bytes)
            };
        let status = (rtc.hiprtcCompileProgram)(
            program,
            options.len() as c_int,
            options.as_ptr().cast_mut(),
        );
        let code = (status == 0).then(|| fetch(rtc.hiprtcGetCodeSize, rtc.hiprtcGetCode)).flatten();
        let log = fetch(rtc.hiprtcGetProgramLogSize, rtc.hiprtcGetProgramLog).unwrap_or_default();
        (rtc.hiprtcDestroyProgram)(&raw mut program);
        code.ok_or_else(|| {
            format!(
                "hiprtc error {status}: {}",
                String::from_utf8_lossy(&log).trim_end_matches('\0')
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::gpu::Vendor;

    /// Each architecture's 16-byte load, and what system scope takes on it.
    const MARKS: [(&str, [&str; 3]); 7] = [
        ("gfx908", ["global_load_dwordx4", "buffer_wbinvl1_vol", " glc"]),
        ("gfx90a", ["global_load_dwordx4", "buffer_wbl2", "buffer_invl2"]),
        (
            "gfx942:sramecc+:xnack-",
            ["global_load_dwordx4", "buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1"],
        ),
        ("gfx1030", ["global_load_dwordx4", "buffer_gl1_inv", " glc dlc"]),
        ("gfx1100", ["global_load_b128", "buffer_gl1_inv", " glc"]),
        (
            "gfx1200",
            ["global_load_b128", "global_wb scope:SCOPE_SYS", "global_inv scope:SCOPE_SYS"],
        ),
        (
            "gfx1201",
            ["global_load_b128", "global_wb scope:SCOPE_SYS", "global_inv scope:SCOPE_SYS"],
        ),
    ];

    #[test]
    #[ignore = "needs ROCm and llvm-objdump-19"]
    fn with_rocm_every_architecture_has_wide_loads_and_system_scope() {
        for (target, marks) in MARKS {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, kernels(Runtime::get().unwrap(), target, 100_000).unwrap())
                .unwrap();
            let listing =
                Command::new("llvm-objdump-19").arg("-d").arg(file.path()).output().unwrap();
            let listing = String::from_utf8(listing.stdout).unwrap();
            for mark in marks.into_iter().chain(["<run_plans>:", "<run_ll>:", "<run_work_items>:"])
            {
                assert!(listing.contains(mark), "{target} lacks {mark}");
            }
            assert!(
                !listing.contains("v_fma_mixlo") && !listing.contains("v_fma_mixhi"),
                "{target}"
            );
            assert!(!listing.contains("atomic_or") && !listing.contains("atomic_and"), "{target}");
        }
    }

    #[test]
    #[ignore = "needs ROCm"]
    fn with_rocm_an_unknown_architecture_is_an_error() {
        for target in ["gfx9999", "", "gfx90"] {
            let error_text = kernels(Runtime::get().unwrap(), target, 100_000).unwrap_err();
            assert!(error_text.to_string().contains("does not know"), "{error_text}");
        }
    }

    #[test]
    #[ignore = "needs ROCm, and no GPU of AMD's"]
    fn with_rocm_no_device_is_reported() {
        let error_text = Vendor::Amd.device_count().unwrap_err().to_string();
        assert!(
            error_text.starts_with("HIP is not available") && error_text.contains("error 100"),
            "{error_text}"
        );
    }
}
