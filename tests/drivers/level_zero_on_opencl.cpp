// A Level Zero driver with two GPUs, whose kernels run on a CPU's OpenCL runtime. That runtime
// shares this address space, so memory is mapped files, and a dma-buf is a file's descriptor.
#define CL_TARGET_OPENCL_VERSION 220
#include <CL/cl.h>
#include <level_zero/ze_ddi.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "faults.h"

namespace {

constexpr auto OK = ZE_RESULT_SUCCESS, INVALID = ZE_RESULT_ERROR_INVALID_ARGUMENT;
constexpr auto FULL = ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
constexpr size_t USUAL_LIMIT = 1 << 30, CAPACITY = 16ull << 30;
constexpr uint32_t GPUS = 2, COMPUTE_GROUP = 1;

// Newer loaders look into handles.
struct Handle {
  void* reserved[4] = {};
};
struct Kernel : Handle {
  cl_kernel kernel;
  size_t group_size;
};
struct Event : Handle {
  cl_event last = nullptr;
};
struct Module : Handle {
  cl_program program;
};
struct List : Handle {
  cl_command_queue queue;
};
struct Block {
  size_t bytes;
  int file;
  bool is_exportable;
  ze_memory_type_t type;
};

Handle driver, gpus[GPUS];
cl_device_id cpu;
cl_context runtime;
std::mutex lock;
std::map<const char*, Block> blocks;

template <class T>
T* as(const void* handle) {
  return (T*)handle;
}
template <class T, class Result>
T* make(Result* result) {
  return ledger.live++, as<T>(*result = (Result) new T{});
}
template <class T>
ze_result_t destroy(const void* handle) {
  return ledger.live--, delete as<T>(handle), OK;
}

template <class T>
const T* extension(const void* next, ze_structure_type_t kind) {
  while (next && as<ze_base_desc_t>(next)->stype != kind) {
    next = as<ze_base_desc_t>(next)->pNext;
  }
  return as<T>(next);
}

Block* block_of(const void* address, size_t bytes = 1) {
  std::lock_guard held(lock);
  auto after = blocks.upper_bound((const char*)address);
  if (after == blocks.begin()) {
    return nullptr;
  }
  auto& [start, block] = *--after;
  return (const char*)address + bytes <= start + block.bytes ? &block : nullptr;
}

ze_result_t allocate(const void* next, size_t bytes, ze_memory_type_t type, void** address) {
  auto import =
      extension<ze_external_memory_import_fd_t>(next, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD);
  if (bytes > USUAL_LIMIT &&
      !extension<void>(next, ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC)) {
    return ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
  }
  if (bytes > CAPACITY || (type == ZE_MEMORY_TYPE_DEVICE && fails("allocation"))) {
    return FULL;
  }
  bool is_exportable = extension<void>(next, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC);
  int file = import ? dup(import->fd) : memfd_create("test driver", MFD_CLOEXEC);
  if (!import && ftruncate(file, bytes) != 0) {
    return FULL;
  }
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  std::lock_guard held(lock);
  blocks[(char*)*address] = {bytes, file, is_exportable, type};
  return ledger.live++, OK;
}

// `enqueue` is given the place for OpenCL's event.
template <class Enqueue>
ze_result_t submit(ze_command_list_handle_t list, ze_event_handle_t event, Enqueue enqueue) {
  if (!event || as<Event>(event)->last) {
    return INVALID;
  }
  if (enqueue(as<List>(list)->queue, &as<Event>(event)->last) != CL_SUCCESS) {
    return ZE_RESULT_ERROR_UNKNOWN;
  }
  return clFlush(as<List>(list)->queue), OK;
}

ze_result_t reset(ze_event_handle_t event) {
  if (as<Event>(event)->last) {
    clReleaseEvent(as<Event>(event)->last);
  }
  return as<Event>(event)->last = nullptr, OK;
}

}  // namespace

#define TABLE(Name, name) \
  extern "C" ze_result_t zeGet##Name##ProcAddrTable(ze_api_version_t, ze_##name##_dditable_t* table)

TABLE(Global, global) {
  table->pfnInit = [](auto) {
    cl_platform_id platform;
    if (runtime) {
      return OK;
    }
    if (clGetPlatformIDs(1, &platform, nullptr) ||
        clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &cpu, nullptr)) {
      return ZE_RESULT_ERROR_UNINITIALIZED;
    }
    return runtime = clCreateContext(nullptr, 1, &cpu, nullptr, nullptr, nullptr), OK;
  };
  return OK;
}

TABLE(Driver, driver) {
  table->pfnGet = [](uint32_t* count, ze_driver_handle_t* all) {
    if (all) {
      *all = (ze_driver_handle_t)&driver;
    }
    return *count = 1, OK;
  };
  table->pfnGetProperties = [](auto, auto) { return OK; };
  table->pfnGetExtensionProperties = [](auto, uint32_t* count, auto) { return *count = 0, OK; };
  return OK;
}

TABLE(Device, device) {
  table->pfnGet = [](auto, uint32_t* count, ze_device_handle_t* all) {
    for (uint32_t i = 0; all && i < GPUS; i++) {
      all[i] = (ze_device_handle_t)&gpus[i];
    }
    return *count = GPUS, OK;
  };
  table->pfnGetProperties = [](ze_device_handle_t gpu, ze_device_properties_t* facts) {
    facts->type = ZE_DEVICE_TYPE_GPU, facts->maxMemAllocSize = USUAL_LIMIT;
    facts->uuid = {{1, uint8_t(as<Handle>(gpu) - gpus)}};
    return strcpy(facts->name, "OpenCL on a CPU"), OK;
  };
  table->pfnGetMemoryProperties = [](auto, uint32_t* count, ze_device_memory_properties_t* all) {
    if (all) {
      all->totalSize = CAPACITY;
    }
    return *count = 1, OK;
  };
  table->pfnGetCommandQueueGroupProperties = [](auto, uint32_t* count,
                                                ze_command_queue_group_properties_t* all) {
    if (all) {
      all[0].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY,
      all[COMPUTE_GROUP].flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
    }
    return *count = 2, OK;
  };
  table->pfnGetP2PProperties = [](auto, auto, ze_device_p2p_properties_t* link) {
    return link->flags = 3, OK;
  };
  table->pfnCanAccessPeer = [](auto, auto, ze_bool_t* can) { return *can = !fails("peer"), OK; };
  return OK;
}

TABLE(Context, context) {
  table->pfnCreate = [](auto, auto, ze_context_handle_t* context) {
    return make<Handle>(context), OK;
  };
  table->pfnDestroy = [](auto context) { return destroy<Handle>(context); };
  table->pfnMakeMemoryResident = [](auto, auto, void* address, size_t bytes) {
    return block_of(address, bytes) ? OK : INVALID;
  };
  return OK;
}

TABLE(Mem, mem) {
  table->pfnAllocDevice = [](auto, auto wish, size_t bytes, auto, auto, void** address) {
    return allocate(wish->pNext, bytes, ZE_MEMORY_TYPE_DEVICE, address);
  };
  table->pfnAllocHost = [](auto, auto wish, size_t bytes, auto, void** address) {
    return allocate(wish->pNext, bytes, ZE_MEMORY_TYPE_HOST, address);
  };
  table->pfnFree = [](auto, void* address) {
    std::lock_guard held(lock);
    auto found = blocks.extract((char*)address);
    if (!found) {
      abort();
    }
    munmap(address, found.mapped().bytes), close(found.mapped().file);
    return ledger.live--, OK;
  };
  table->pfnGetAllocProperties = [](auto, const void* address,
                                    ze_memory_allocation_properties_t* facts, auto) {
    const Block* block = block_of(address);
    facts->type = block ? block->type : ZE_MEMORY_TYPE_UNKNOWN;
    auto request = extension<void>(facts->pNext, ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD);
    if (!request) {
      return OK;
    }
    if (!block || !block->is_exportable ||
        (block->type == ZE_MEMORY_TYPE_DEVICE && fails("export"))) {
      return INVALID;
    }
    // As older drivers do.
    if (block->type == ZE_MEMORY_TYPE_HOST && fails("host-export")) {
      return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    }
    return as<ze_external_memory_export_fd_t>(request)->fd = block->file, OK;
  };
  return OK;
}

TABLE(Module, module) {
  table->pfnCreate = [](auto, auto, const ze_module_desc_t* code, ze_module_handle_t* module,
                        auto) {
    cl_program program =
        clCreateProgramWithIL(runtime, code->pInputModule, code->inputSize, nullptr);
    if (clBuildProgram(program, 1, &cpu, "", nullptr, nullptr)) {
      return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    }
    return make<Module>(module)->program = program, OK;
  };
  table->pfnDestroy = [](auto module) {
    return clReleaseProgram(as<Module>(module)->program), destroy<Module>(module);
  };
  return OK;
}

TABLE(Kernel, kernel) {
  table->pfnCreate = [](auto module, auto wish, ze_kernel_handle_t* kernel) {
    cl_kernel made = clCreateKernel(as<Module>(module)->program, wish->pKernelName, nullptr);
    return made ? (make<Kernel>(kernel)->kernel = made, OK) : ZE_RESULT_ERROR_INVALID_KERNEL_NAME;
  };
  table->pfnDestroy = [](auto kernel) {
    return clReleaseKernel(as<Kernel>(kernel)->kernel), destroy<Kernel>(kernel);
  };
  table->pfnSetGroupSize = [](auto kernel, uint32_t size, auto, auto) {
    return as<Kernel>(kernel)->group_size = size, OK;
  };
  table->pfnSetArgumentValue = [](auto kernel, uint32_t index, size_t bytes, const void* value) {
    return clSetKernelArg(as<Kernel>(kernel)->kernel, index, bytes, value) ? INVALID : OK;
  };
  return OK;
}

TABLE(CommandList, command_list) {
  table->pfnCreateImmediate = [](auto, auto, auto wish, ze_command_list_handle_t* list) {
    if (wish->ordinal != COMPUTE_GROUP) {
      return INVALID;
    }
    return make<List>(list)->queue =
               clCreateCommandQueueWithProperties(runtime, cpu, nullptr, nullptr),
           OK;
  };
  table->pfnDestroy = [](auto list) {
    return clReleaseCommandQueue(as<List>(list)->queue), destroy<List>(list);
  };
  table->pfnAppendLaunchKernel = [](auto list, auto handle, auto groups, auto event, auto, auto) {
    const Kernel& kernel = *as<Kernel>(handle);
    size_t items = groups->groupCountX * kernel.group_size;
    return fails("submission") ? FULL : submit(list, event, [&](auto queue, auto done) {
      return clEnqueueNDRangeKernel(queue, kernel.kernel, 1, nullptr, &items, &kernel.group_size, 0,
                                    nullptr, done);
    });
  };
  table->pfnAppendMemoryCopy = [](auto list, void* to, const void* from, size_t bytes, auto event,
                                  auto, auto) {
    if (!block_of(to, bytes) || !block_of(from, bytes)) {
      return INVALID;
    }
    return submit(list, event, [&](auto queue, auto done) {
      return memcpy(to, from, bytes), clEnqueueMarkerWithWaitList(queue, 0, nullptr, done);
    });
  };
  return OK;
}

TABLE(EventPool, event_pool) {
  table->pfnCreate = [](auto, auto, auto, auto, ze_event_pool_handle_t* pool) {
    return make<Handle>(pool), OK;
  };
  table->pfnDestroy = [](auto pool) { return destroy<Handle>(pool); };
  return OK;
}

TABLE(Event, event) {
  table->pfnCreate = [](auto, auto, ze_event_handle_t* event) { return make<Event>(event), OK; };
  table->pfnDestroy = [](auto event) { return reset(event), destroy<Event>(event); };
  table->pfnHostReset = reset;
  table->pfnHostSynchronize = [](auto event, auto) {
    cl_int status = CL_QUEUED;
    clGetEventInfo(as<Event>(event)->last, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status,
                   &status, nullptr);
    return status == CL_COMPLETE ? OK
           : status > 0          ? ZE_RESULT_NOT_READY
                                 : ZE_RESULT_ERROR_DEVICE_LOST;
  };
  return OK;
}
