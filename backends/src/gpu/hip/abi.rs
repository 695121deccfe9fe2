//! What HIP has besides the calls that it shares with CUDA; hiprtc; and the compiler under it.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::declarations::{constants, functions, structures};

constants! {
    hipDeviceAttributeMultiprocessorCount: c_int = 63;
    hipDeviceAttributeWallClockRate: c_int = 10_017;
    hipDeviceMallocFinegrained: c_uint = 1;
    hipDeviceMallocUncached: c_uint = 3;
    hipHostMallocCoherent: c_uint = 0x4000_0000;
    HSA_AMD_LINK_INFO_TYPE_XGMI: u32 = 4;
}

structures! {
    Properties = "hipDeviceProp_tR0600" whole { _before: [u64; 145], gcnArchName: [u8; 256], _after: [u64; 7] }
}

functions!(Own {
    hipRuntimeGetVersion(*mut c_int);
    hipGetErrorString(c_int) -> *const c_char;
    hipGetLastError();
    hipGetDevice(*mut c_int);
    hipSetDevice(c_int);
    hipDeviceGetAttribute(*mut c_int, c_int, c_int);
    hipGetDevicePropertiesR0600(*mut Properties, c_int);
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    hipDeviceEnablePeerAccess(c_int, c_uint);
    hipExtGetLinkTypeAndHopCount(c_int, c_int, *mut u32, *mut u32);
    hipExtMallocWithFlags(*mut u64, usize, c_uint);
});

pub type Program = *mut c_void;
type Texts = *const *const c_char;

functions!(Rtc {
    hiprtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts);
    hiprtcCompileProgram(Program, c_int, Texts);
    hiprtcGetProgramLogSize(Program, *mut usize);
    hiprtcGetProgramLog(Program, *mut c_char);
    hiprtcGetCodeSize(Program, *mut usize);
    hiprtcGetCode(Program, *mut c_char);
    hiprtcDestroyProgram(*mut Program);
});

functions!(Comgr {
    amd_comgr_get_isa_count(*mut usize);
    amd_comgr_get_isa_name(usize, *mut *const c_char);
});

#[cfg(test)]
mod tests {
    use cudarc::driver::sys::{self, *};

    use super::*;
    use crate::declarations::assert_headers_agree;
    use crate::gpu::driver::Renamed;

    /// CUDA's constants that are passed to HIP, or compared with its answers.
    const SHARED: [(&str, u32); 16] = [
        ("hipErrorOutOfMemory", CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32),
        ("hipErrorNotReady", CUresult::CUDA_ERROR_NOT_READY as u32),
        (
            "hipErrorPeerAccessAlreadyEnabled",
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32,
        ),
        ("hipStreamNonBlocking", CUstream_flags::CU_STREAM_NON_BLOCKING as u32),
        ("hipEventDisableTiming", CUevent_flags::CU_EVENT_DISABLE_TIMING as u32),
        ("hipHostMallocPortable", sys::CU_MEMHOSTALLOC_PORTABLE),
        ("hipHostMallocMapped", sys::CU_MEMHOSTALLOC_DEVICEMAP),
        ("hipHostRegisterPortable", sys::CU_MEMHOSTREGISTER_PORTABLE),
        ("hipHostRegisterMapped", sys::CU_MEMHOSTREGISTER_DEVICEMAP),
        (
            "hipIpcMemLazyEnablePeerAccess",
            CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32,
        ),
        (
            "HIP_POINTER_ATTRIBUTE_MEMORY_TYPE",
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE as u32,
        ),
        ("hipMemoryTypeHost", CUmemorytype::CU_MEMORYTYPE_HOST as u32),
        ("hipStreamCaptureModeRelaxed", CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32),
        ("hipStreamCaptureStatusNone", CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32),
        (
            "hipUserObjectNoDestructorSync",
            CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32,
        ),
        ("hipGraphUserObjectMove", CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32),
    ];

    #[test]
    #[ignore = "needs ROCm's headers and a C++ compiler"]
    fn the_headers_agree() {
        let includes =
            ["hip/hip_runtime_api", "hip/hiprtc", "amd_comgr/amd_comgr", "hsa/hsa_ext_amd"];
        let preamble = "#define __HIP_PLATFORM_AMD__\n#define __HIP_DISABLE_CPP_FUNCTIONS__\n"
            .to_owned()
            + &includes.map(|name| format!("#include <{name}.h>\n")).concat();
        let shared = SHARED.map(|(name, value)| format!("{name} == {value}")).into();
        let functions = [Renamed::claims(), Own::claims(), Rtc::claims(), Comgr::claims()].concat();
        assert_headers_agree(
            &preamble,
            &[constant_claims(), structure_claims(), shared, functions],
        );
    }
}
