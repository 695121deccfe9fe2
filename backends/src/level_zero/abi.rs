//! The parts of `ze_api.h` that are used. All of them are in Level Zero 1.2.

use std::ffi::{c_char, c_int, c_void};

use crate::declarations::{constants, functions, structures};

constants! {
    ZE_RESULT_NOT_READY: c_int = 1;
    ZE_RESULT_ERROR_DEVICE_LOST: c_int = 0x7000_0001;
    ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY: c_int = 0x7000_0002;
    ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY: c_int = 0x7000_0003;
    ZE_RESULT_ERROR_MODULE_BUILD_FAILURE: c_int = 0x7000_0004;
    ZE_RESULT_ERROR_UNINITIALIZED: c_int = 0x7800_0001;
    ZE_RESULT_ERROR_UNSUPPORTED_FEATURE: c_int = 0x7800_0003;
    ZE_RESULT_ERROR_INVALID_ARGUMENT: c_int = 0x7800_0004;
    ZE_RESULT_ERROR_UNSUPPORTED_SIZE: c_int = 0x7800_0009;

    ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES: u32 = 0x3;
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES: u32 = 0x6;
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES: u32 = 0x7;
    ZE_STRUCTURE_TYPE_DEVICE_P2P_PROPERTIES: u32 = 0xb;
    ZE_STRUCTURE_TYPE_CONTEXT_DESC: u32 = 0xd;
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC: u32 = 0xe;
    ZE_STRUCTURE_TYPE_EVENT_POOL_DESC: u32 = 0x10;
    ZE_STRUCTURE_TYPE_EVENT_DESC: u32 = 0x11;
    ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC: u32 = 0x15;
    ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC: u32 = 0x16;
    ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES: u32 = 0x17;
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC: u32 = 0x18;
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD: u32 = 0x19;
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD: u32 = 0x1a;
    ZE_STRUCTURE_TYPE_MODULE_DESC: u32 = 0x1b;
    ZE_STRUCTURE_TYPE_KERNEL_DESC: u32 = 0x1d;
    ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC: u32 = 0x2_0001;

    ZE_INIT_FLAG_GPU_ONLY: u32 = 1;
    ZE_DEVICE_TYPE_GPU: u32 = 1;
    ZE_MEMORY_TYPE_HOST: u32 = 1;
    ZE_DEVICE_P2P_PROPERTY_FLAG_ATOMICS: u32 = 2;
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE: u32 = 1;
    ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS: u32 = 2;
    ZE_EVENT_POOL_FLAG_HOST_VISIBLE: u32 = 1;
    ZE_EVENT_SCOPE_FLAG_HOST: u32 = 4;
    ZE_MODULE_FORMAT_IL_SPIRV: u32 = 0;
    ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF: u32 = 2;
    ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE: u32 = 1;
    ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_UNCACHED: u32 = 2;
}

/// Of a driver, a device or anything that they make.
pub type Object = usize;
type Next = *const c_void;

structures! {
    DeviceProperties = "ze_device_properties_t" whole {
        stype: u32, pNext: Next, r#type: u32, _ids: [u32; 5], maxMemAllocSize: u64, _sizes: [u64; 6],
        uuid: [u8; 16], name: [u8; 256],
    }
    MemoryProperties = "ze_device_memory_properties_t" whole {
        stype: u32, pNext: Next, _bus: [u32; 3], totalSize: u64, _name: [u8; 256],
    }
    GroupProperties = "ze_command_queue_group_properties_t" whole { stype: u32, pNext: Next, flags: u32, _sizes: [u64; 2] }
    PeerProperties = "ze_device_p2p_properties_t" whole { stype: u32, pNext: Next, flags: u32 }
    AllocationProperties = "ze_memory_allocation_properties_t" whole { stype: u32, pNext: Next, r#type: u32, _facts: [u64; 2] }

    ContextDescription = "ze_context_desc_t" whole { stype: u32, pNext: Next, flags: u32 }
    QueueDescription = "ze_command_queue_desc_t" whole {
        stype: u32, pNext: Next, ordinal: u32, index: u32, flags: u32, mode: u32, priority: u32,
    }
    EventPoolDescription = "ze_event_pool_desc_t" whole { stype: u32, pNext: Next, flags: u32, count: u32 }
    EventDescription = "ze_event_desc_t" whole { stype: u32, pNext: Next, index: u32, signal: u32, wait: u32 }
    ModuleDescription = "ze_module_desc_t" whole {
        stype: u32, pNext: Next, format: u32, inputSize: usize, pInputModule: *const u8,
        pBuildFlags: *const c_char, pConstants: Next,
    }
    KernelDescription = "ze_kernel_desc_t" whole { stype: u32, pNext: Next, flags: u32, pKernelName: *const c_char }
    DeviceAllocation = "ze_device_mem_alloc_desc_t" whole { stype: u32, pNext: Next, flags: u32, ordinal: u32 }
    HostAllocation = "ze_host_mem_alloc_desc_t" whole { stype: u32, pNext: Next, flags: u32 }
    Exportable = "ze_external_memory_export_desc_t" whole { stype: u32, pNext: Next, flags: u32 }
    Export = "ze_external_memory_export_fd_t" whole { stype: u32, pNext: Next, flags: u32, fd: c_int }
    Import = "ze_external_memory_import_fd_t" whole { stype: u32, pNext: Next, flags: u32, fd: c_int }
    RelaxedLimits = "ze_relaxed_allocation_limits_exp_desc_t" whole { stype: u32, pNext: Next, flags: u32 }
    GroupCount = "ze_group_count_t" whole { groupCountX: u32, groupCountY: u32, groupCountZ: u32 }
}

functions!(Functions {
    zeInit(u32);
    zeDriverGet(*mut u32, *mut Object);
    zeDeviceGet(Object, *mut u32, *mut Object);
    zeDeviceGetProperties(Object, *mut DeviceProperties);
    zeDeviceGetMemoryProperties(Object, *mut u32, *mut MemoryProperties);
    zeDeviceGetCommandQueueGroupProperties(Object, *mut u32, *mut GroupProperties);
    zeDeviceGetP2PProperties(Object, Object, *mut PeerProperties);
    zeDeviceCanAccessPeer(Object, Object, *mut u8);
    zeContextCreate(Object, *const ContextDescription, *mut Object);
    zeContextDestroy(Object);
    zeContextMakeMemoryResident(Object, Object, u64, usize);

    zeMemAllocDevice(Object, *const DeviceAllocation, usize, usize, Object, *mut u64);
    zeMemAllocHost(Object, *const HostAllocation, usize, usize, *mut u64);
    zeMemFree(Object, u64);
    zeMemGetAllocProperties(Object, u64, *mut AllocationProperties, *mut Object);

    zeModuleCreate(Object, Object, *const ModuleDescription, *mut Object, *mut Object);
    zeModuleDestroy(Object);
    zeKernelCreate(Object, *const KernelDescription, *mut Object);
    zeKernelDestroy(Object);
    zeKernelSetGroupSize(Object, u32, u32, u32);
    zeKernelSetArgumentValue(Object, u32, usize, *const c_void);

    zeCommandListCreateImmediate(Object, Object, *const QueueDescription, *mut Object);
    zeCommandListDestroy(Object);
    zeCommandListAppendLaunchKernel(Object, Object, *const GroupCount, Object, u32, *mut Object);
    zeCommandListAppendMemoryCopy(Object, u64, u64, usize, Object, u32, *mut Object);
    zeEventPoolCreate(Object, *const EventPoolDescription, u32, *mut Object, *mut Object);
    zeEventPoolDestroy(Object);
    zeEventCreate(Object, *const EventDescription, *mut Object);
    zeEventDestroy(Object);
    zeEventHostReset(Object);
    zeEventHostSynchronize(Object, u64);
});

#[cfg(test)]
mod tests {
    use super::*;
    use crate::declarations::assert_headers_agree;

    #[test]
    #[ignore = "needs Level Zero's headers and a C++ compiler"]
    fn the_headers_agree() {
        let claims = [constant_claims(), structure_claims(), Functions::claims()];
        assert_headers_agree("#include <level_zero/ze_api.h>", &claims);
    }
}
