// HIP's runtime, hiprtc and the list of architectures in one library, over CUDA's driver and NVRTC.
// It exercises the HIP backend's host code, and says nothing about AMD's hardware.
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include <string>
#include <utility>
#include <vector>

#include "faults.h"

namespace {

thread_local int current = 0;
thread_local hipError_t last_error = hipSuccess;

void* function(std::initializer_list<const char*> libraries, const char* name) {
  for (const char* file : libraries) {
    if (void* library = dlopen(file, RTLD_NOW)) {
      return dlsym(library, name);
    }
  }
  fprintf(stderr, "no library has %s\n", name), abort();
}

#define LOAD_SYMBOL(name, ...)                                     \
  [](auto... arguments) {                                          \
    static void* found = function({__VA_ARGS__}, name);            \
    return ((int (*)(decltype(arguments)...))found)(arguments...); \
  }
#define CU(name) LOAD_SYMBOL("cu" #name, "libcuda.so.1")
#define NVRTC(name) (hiprtcResult) LOAD_SYMBOL("nvrtc" #name, "libnvrtc.so.13", "libnvrtc.so.12")

hipError_t remember(int status) { return status ? last_error = (hipError_t)status : hipSuccess; }

void* context_of(int device) {
  static std::atomic<void*> contexts[64];
  if (void* context; !contexts[device] && CU(DevicePrimaryCtxRetain)(&context, device) == 0) {
    contexts[device] = context;
  }
  return contexts[device];
}

// In HIP a thread always has a device.
template <class Call>
hipError_t on_device(Call call) {
  return CU(CtxSetCurrent)(context_of(current)), remember(call());
}

hipError_t counted(hipError_t status, int change) {
  return ledger.live += status == hipSuccess ? change : 0, status;
}

}  // namespace

#define FORWARD(name, ...) on_device([&] { return CU(name)(__VA_ARGS__); })
#define MAKE(name, ...) counted(FORWARD(name, __VA_ARGS__), 1)
#define DESTROY(name, ...) counted(FORWARD(name, __VA_ARGS__), -1)
using Error = hipError_t;
using Stream = hipStream_t;

Error hipInit(unsigned flags) { return remember(CU(Init)(flags)); }
Error hipRuntimeGetVersion(int* version) { return *version = 60400000, hipSuccess; }
const char* hipGetErrorString(Error code) {
  return code == 1 ? "invalid argument" : code == 2 ? "out of memory" : "CUDA's error";
}
Error hipGetLastError() { return std::exchange(last_error, hipSuccess); }
Error hipGetDevice(int* device) {
  // A program would take what the backend has left here for an error of its own.
  if (last_error != hipSuccess) {
    fprintf(stderr, "error %d was not cleared\n", last_error), abort();
  }
  return *device = current, hipSuccess;
}
Error hipSetDevice(int device) { return current = device, hipSuccess; }
Error hipGetDeviceCount(int* count) { return remember(CU(DeviceGetCount)(count)); }
Error hipDeviceGet(int* device, int ordinal) { return remember(CU(DeviceGet)(device, ordinal)); }
Error hipDeviceGetName(char* name, int room, int device) {
  return remember(CU(DeviceGetName)(name, room, device));
}
Error hipDeviceGetUuid(hipUUID* uuid, int) { return *uuid = {}, hipSuccess; }
Error hipDeviceGetPCIBusId(char* text, int room, int device) {
  return remember(CU(DeviceGetPCIBusId)(text, room, device));
}
Error hipDeviceGetAttribute(int* value, hipDeviceAttribute_t name, int device) {
  return remember(name == hipDeviceAttributeMultiprocessorCount
                      ? CU(DeviceGetAttribute)(value, 16, device)
                      : 1);
}
Error hipGetDeviceProperties(hipDeviceProp_t* facts, int) {
  return strcpy(facts->gcnArchName, "gfx942:xnack-"), hipSuccess;
}
Error hipExtGetLinkTypeAndHopCount(int, int, uint32_t* kind, uint32_t* hops) {
  return *kind = 4, *hops = 1, hipSuccess;
}
Error hipDeviceCanAccessPeer(int* can, int device, int peer) {
  return fails("peer") ? *can = 0, hipSuccess : FORWARD(DeviceCanAccessPeer, can, device, peer);
}
Error hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return FORWARD(CtxEnablePeerAccess, context_of(peer), flags);
}

Error hipModuleLoadData(hipModule_t* module, const void* image) {
  return MAKE(ModuleLoadData, module, image);
}
Error hipModuleUnload(hipModule_t module) { return DESTROY(ModuleUnload, module); }
Error hipModuleGetFunction(hipFunction_t* kernel, hipModule_t module, const char* name) {
  return FORWARD(ModuleGetFunction, kernel, module, name);
}
Error hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t kernel,
                                                         int threads, size_t shared) {
  return FORWARD(OccupancyMaxActiveBlocksPerMultiprocessor, blocks, kernel, threads, shared);
}
Error hipModuleLaunchKernel(hipFunction_t kernel, unsigned a, unsigned b, unsigned c, unsigned x,
                            unsigned y, unsigned z, unsigned shared, Stream stream,
                            void** parameters, void** extra) {
  if (y > 1 && fails("submission")) {
    return remember(hipErrorOutOfMemory);
  }
  return FORWARD(LaunchKernel, kernel, a, b, c, x, y, z, shared, stream, parameters, extra);
}

Error hipMemGetInfo(size_t* free, size_t* total) { return FORWARD(MemGetInfo_v2, free, total); }
Error hipMalloc(void** address, size_t bytes) {
  return fails("allocation") ? remember(hipErrorOutOfMemory) : MAKE(MemAlloc_v2, address, bytes);
}
Error hipExtMallocWithFlags(void** address, size_t bytes, unsigned flags) {
  return flags == hipDeviceMallocFinegrained ? hipMalloc(address, bytes)
                                             : remember(hipErrorInvalidValue);
}
Error hipFree(void* address) { return DESTROY(MemFree_v2, address); }
Error hipHostMalloc(void** address, size_t bytes, unsigned flags) {
  return flags & hipHostMallocCoherent ? MAKE(MemHostAlloc, address, bytes, flags & 3)
                                       : remember(hipErrorInvalidValue);
}
Error hipHostFree(void* address) { return DESTROY(MemFreeHost, address); }
Error hipHostRegister(void* address, size_t bytes, unsigned flags) {
  return MAKE(MemHostRegister_v2, address, bytes, flags);
}
Error hipHostUnregister(void* address) { return DESTROY(MemHostUnregister, address); }
Error hipHostGetDevicePointer(void** seen, void* address, unsigned flags) {
  return FORWARD(MemHostGetDevicePointer_v2, seen,
                 fails("host-export") ? (char*)address + 8 : address, flags);
}
Error hipPointerGetAttribute(void* value, hipPointer_attribute name, void* address) {
  return FORWARD(PointerGetAttribute, value, name, address);
}
Error hipMemcpyHtoDAsync(void* to, void* from, size_t bytes, Stream stream) {
  return FORWARD(MemcpyHtoDAsync_v2, to, from, bytes, stream);
}
Error hipMemcpyDtoHAsync(void* to, void* from, size_t bytes, Stream stream) {
  return FORWARD(MemcpyDtoHAsync_v2, to, from, bytes, stream);
}
Error hipMemcpyDtoDAsync(void* to, void* from, size_t bytes, Stream stream) {
  return FORWARD(MemcpyDtoDAsync_v2, to, from, bytes, stream);
}
Error hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* address) {
  return fails("export") ? remember(hipErrorInvalidValue)
                         : FORWARD(IpcGetMemHandle, handle, address);
}
Error hipIpcOpenMemHandle(void** address, hipIpcMemHandle_t handle, unsigned flags) {
  return MAKE(IpcOpenMemHandle_v2, address, handle, flags);
}
Error hipIpcCloseMemHandle(void* address) { return DESTROY(IpcCloseMemHandle, address); }

Error hipStreamCreateWithFlags(Stream* stream, unsigned flags) {
  return MAKE(StreamCreate, stream, flags);
}
Error hipStreamDestroy(Stream stream) { return DESTROY(StreamDestroy_v2, stream); }
Error hipStreamQuery(Stream stream) { return FORWARD(StreamQuery, stream); }
Error hipStreamSynchronize(Stream stream) { return FORWARD(StreamSynchronize, stream); }
Error hipStreamWaitEvent(Stream stream, hipEvent_t event, unsigned flags) {
  return flags ? remember(hipErrorInvalidValue) : FORWARD(StreamWaitEvent, stream, event, flags);
}
Error hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  return MAKE(EventCreate, event, flags);
}
Error hipEventDestroy(hipEvent_t event) { return DESTROY(EventDestroy_v2, event); }
Error hipEventRecord(hipEvent_t event, Stream stream) {
  return FORWARD(EventRecord, event, stream);
}
Error hipEventQuery(hipEvent_t event) { return FORWARD(EventQuery, event); }

Error hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return FORWARD(ThreadExchangeStreamCaptureMode, mode);
}
Error hipStreamBeginCapture(Stream stream, hipStreamCaptureMode mode) {
  return FORWARD(StreamBeginCapture_v2, stream, mode);
}
Error hipStreamEndCapture(Stream stream, hipGraph_t* graph) {
  return MAKE(StreamEndCapture, stream, graph);
}
Error hipStreamIsCapturing(Stream stream, hipStreamCaptureStatus* status) {
  return FORWARD(StreamIsCapturing, stream, status);
}
Error hipStreamGetCaptureInfo_v2(Stream stream, hipStreamCaptureStatus* status,
                                 unsigned long long* id, hipGraph_t* graph,
                                 const hipGraphNode_t** nodes, size_t* count) {
  return FORWARD(StreamGetCaptureInfo_v2, stream, status, id, graph, nodes, count);
}
Error hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph,
                                   unsigned long long flags) {
  return MAKE(GraphInstantiateWithFlags, executable, graph, flags);
}
Error hipGraphUpload(hipGraphExec_t executable, Stream stream) {
  return FORWARD(GraphUpload, executable, stream);
}
Error hipGraphLaunch(hipGraphExec_t executable, Stream stream) {
  return FORWARD(GraphLaunch, executable, stream);
}
Error hipGraphDestroy(hipGraph_t graph) { return DESTROY(GraphDestroy, graph); }
Error hipGraphExecDestroy(hipGraphExec_t executable) {
  return DESTROY(GraphExecDestroy, executable);
}
Error hipUserObjectCreate(hipUserObject_t* object, void* argument, hipHostFn_t destroy,
                          unsigned count, unsigned flags) {
  return FORWARD(UserObjectCreate, object, argument, destroy, count, flags);
}
Error hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count,
                               unsigned flags) {
  return FORWARD(GraphRetainUserObject, graph, object, count, flags);
}

extern "C" int amd_comgr_get_isa_count(size_t* count) { return *count = 1, 0; }
extern "C" int amd_comgr_get_isa_name(size_t, const char** name) {
  return *name = "amdgcn-amd-amdhsa--gfx942", 0;
}

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char* name,
                                 int count, const char** texts, const char** names) {
  return NVRTC(CreateProgram)(program, source, name, count, texts, names);
}
hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char** given) {
  std::vector<const char*> options = {"--gpu-architecture=compute_75"};
  for (int i = 0; i < count; i++) {
    std::string option = given[i];
    if (option == "-ffp-contract=off") {
      options.push_back("--fmad=false");
    } else if (option.rfind("-D", 0) == 0 || option.rfind("-std", 0) == 0) {
      options.push_back(given[i]);
    }
  }
  return NVRTC(CompileProgram)(program, (int)options.size(), options.data());
}
hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t* bytes) {
  return NVRTC(GetProgramLogSize)(program, bytes);
}
hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char* log) {
  return NVRTC(GetProgramLog)(program, log);
}
hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t* bytes) {
  return NVRTC(GetPTXSize)(program, bytes);
}
hiprtcResult hiprtcGetCode(hiprtcProgram program, char* code) {
  return NVRTC(GetPTX)(program, code);
}
hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) { return NVRTC(DestroyProgram)(program); }
