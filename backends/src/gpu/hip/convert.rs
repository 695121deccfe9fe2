//! HIP's arguments from CUDA's. Where the two differ, only the names of the types do.

use std::ffi::{c_uint, c_void};

use cudarc::driver::sys as cuda;
use ringwright_bindings::hip;

pub trait IntoHip<T> {
    fn into_hip(self) -> T;
}

impl<T> IntoHip<T> for T {
    fn into_hip(self) -> T {
        self
    }
}

macro_rules! casts {
    ($($from:ty => $to:ty),+ $(,)?) => {$(
        impl IntoHip<$to> for $from {
            fn into_hip(self) -> $to {
                self as $to
            }
        }
    )+};
}

/// A handle is passed by value, or is returned through a pointer.
macro_rules! handles {
    ($($from:ty => $to:ty),+ $(,)?) => { casts!($($from => $to, *mut $from => *mut $to),+); };
}

/// The driver writes these, so their sizes must agree.
macro_rules! results {
    ($($from:ty => $to:ty),+ $(,)?) => {$(
        const _: () = assert!(size_of::<$from>() == size_of::<$to>());
        casts!(*mut $from => *mut $to);
    )+};
}

handles! {
    cuda::CUdeviceptr => hip::hipDeviceptr_t,
    cuda::CUmodule => hip::hipModule_t,
    cuda::CUfunction => hip::hipFunction_t,
    cuda::CUstream => hip::hipStream_t,
    cuda::CUevent => hip::hipEvent_t,
    cuda::CUgraph => hip::hipGraph_t,
    cuda::CUgraphExec => hip::hipGraphExec_t,
    cuda::CUuserObject => hip::hipUserObject_t,
}

results! {
    cuda::CUuuid => hip::hipUUID,
    cuda::CUipcMemHandle => hip::hipIpcMemHandle_t,
    cuda::CUstreamCaptureMode => hip::hipStreamCaptureMode,
    cuda::CUstreamCaptureStatus => hip::hipStreamCaptureStatus,
    *const cuda::CUgraphNode => *const hip::hipGraphNode_t,
}

casts! {
    cuda::CUpointer_attribute => c_uint,
    cuda::CUstreamCaptureMode => c_uint,
    // Before ROCm 7, the source of a copy is not declared `const`.
    *const c_void => *mut c_void,
}

impl IntoHip<hip::hipIpcMemHandle_t> for cuda::CUipcMemHandle {
    fn into_hip(self) -> hip::hipIpcMemHandle_t {
        hip::hipIpcMemHandle_t { reserved: self.reserved }
    }
}

#[cfg(test)]
mod tests {
    use cuda::*;
    use hip::*;

    use super::*;

    #[test]
    fn the_constants_that_are_shared_with_cuda_agree() {
        let pairs = [
            (hipErrorOutOfMemory, CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32),
            (hipErrorNotReady, CUresult::CUDA_ERROR_NOT_READY as u32),
            (
                hipErrorPeerAccessAlreadyEnabled,
                CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32,
            ),
            (hipStreamNonBlocking, CUstream_flags::CU_STREAM_NON_BLOCKING as u32),
            (hipEventDisableTiming, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32),
            (hipHostMallocPortable, CU_MEMHOSTALLOC_PORTABLE),
            (hipHostMallocMapped, CU_MEMHOSTALLOC_DEVICEMAP),
            (hipHostRegisterPortable, CU_MEMHOSTREGISTER_PORTABLE),
            (hipHostRegisterMapped, CU_MEMHOSTREGISTER_DEVICEMAP),
            (
                hipIpcMemLazyEnablePeerAccess,
                CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32,
            ),
            (
                HIP_POINTER_ATTRIBUTE_MEMORY_TYPE,
                CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE as u32,
            ),
            (hipMemoryTypeHost, CUmemorytype::CU_MEMORYTYPE_HOST as u32),
            (
                hipStreamCaptureModeRelaxed,
                CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32,
            ),
            (
                hipStreamCaptureStatusNone,
                CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32,
            ),
            (
                hipUserObjectNoDestructorSync,
                CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32,
            ),
            (hipGraphUserObjectMove, CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32),
        ];
        for (index, (of_hip, of_cuda)) in pairs.into_iter().enumerate() {
            assert_eq!(of_hip, of_cuda, "pair {index}");
        }
    }
}
