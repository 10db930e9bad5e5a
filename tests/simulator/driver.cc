// Stands in for the CUDA driver, which the bridge calls to run what NVRTC compiled.
#include "device.h"
#include "traffic.h"

namespace sim {

void Device::require_own(void* stream) const {
  if (stream != this) fault("work was queued on a stream that is not XLA's");
}

// Modules belong to a context, so a thread must have entered one to use them.
static thread_local int contexts_entered;

void Device::require_may_load() const {
  if (is_executing) fault("code is loaded while a program runs, which can hang several GPUs");
  if (contexts_entered != 1) fault("the thread is not in the stream's context");
}

void Device::load(Function& kernel) const {
  if (!kernel.is_loaded) require_may_load();
  kernel.is_loaded = true;
}

Status Device::launch(Function& kernel, Dim grid, Dim block, u64 shared_bytes, void* stream,
                      std::vector<char> parameters) {
  return attempt([&] {
    require_own(stream);
    const bool fits = block.count() <= kernel.most_threads && block.z <= 64 &&
                      grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535 &&
                      shared_bytes <= kernel.most_dynamic_bytes;
    if (!fits || !grid.count() || !block.count()) return kInvalidValue;
    if (parameters.size() != kernel.parameter_bytes) fault("the parameters have the wrong size");
    load(kernel);
    if (checks_rounding) require_one_rounding(kernel);
    log += "launch " + kernel.name;
    for (u64 n : {grid.x, grid.y, grid.z, block.x, block.y, block.z})
      log += " " + std::to_string(n);
    log += "\n";
    const auto traffic = counts_traffic ? std::make_unique<Traffic>() : nullptr;
    run_grid(kernel, grid, block, shared_bytes, std::move(parameters), backwards, traffic.get());
    if (!traffic) return kSuccess;
    log += "traffic";
    for (const auto& [requests, sectors, bytes] : traffic->counts) {
      for (u64 n : {requests, sectors, bytes}) log += " " + std::to_string(n);
    }
    log += "\n";
    return kSuccess;
  });
}

Status Device::copy(u64 to, bool to_device, u64 from, bool from_device, u64 bytes, void* stream) {
  auto bytes_at = [&](u64 address, bool on_device) {
    if (on_device) return global_bytes(address, bytes);
    if (address >> kTagShift) fault("a device pointer, used on the host");
    return reinterpret_cast<char*>(address);
  };
  return attempt([&] {
    require_own(stream);
    if (bytes) std::memmove(bytes_at(to, to_device), bytes_at(from, from_device), bytes);
    return kSuccess;
  });
}

Status Device::wait(void* stream) {
  return attempt([&] {
    require_own(stream);
    if (recording_graph) fault("a wait for a stream that a CUDA graph is recording");
    log += "wait\n";
    return kSuccess;
  });
}

const char* Device::describe(int status) const {
  switch (status) {
    case kLaunchFailed: return last_fault.c_str();
    case kInvalidImage: return "the simulator takes only PTX";
    case kDriverTooOld: return "CUDA driver version is insufficient for CUDA runtime version";
    case kNoImageForGpu: return "no kernel image is available for execution on the device";
    case kPtxTooNew: return "the provided PTX was compiled with an unsupported toolchain";
    case kNotFound: return "named symbol not found";
    default: return "invalid argument";
  }
}

SIM_EXPORT int cuInit(unsigned) { return device().machine->is_visible ? kSuccess : kNoDevice; }

// Where cuInit succeeds, NVRTC looks here for the driver's cache of compiled code.
SIM_EXPORT int cuGetExportTable(const void** table, const void*) {
  return *table = nullptr, kNotFound;
}

SIM_EXPORT int cuDriverGetVersion(int* version) {
  return *version = device().machine->driver, kSuccess;
}

SIM_EXPORT int cuDeviceGetCount(int* count) {
  return device().machine->is_visible ? (*count = 1, kSuccess) : kNotInitialized;
}

SIM_EXPORT int cuDeviceGet(int* handle, int ordinal) { return *handle = ordinal, kSuccess; }

SIM_EXPORT int cuDeviceComputeCapability(int* major, int* minor, int) {
  *major = device().machine->arch / 10, *minor = device().machine->arch % 10;
  return kSuccess;
}

SIM_EXPORT int cuGetErrorString(int status, const char** text) {
  *text = device().describe(status);
  return kSuccess;
}

static int the_context(const void** context) { return *context = device().machine, kSuccess; }

SIM_EXPORT int cuStreamGetCtx(void*, const void** context) { return the_context(context); }
SIM_EXPORT int cuCtxGetCurrent(const void** context) { return the_context(context); }
SIM_EXPORT int cuCtxGetDevice(int* handle) { return *handle = 0, kSuccess; }
SIM_EXPORT int cuDevicePrimaryCtxRetain(const void** context, int) { return the_context(context); }
SIM_EXPORT int cuDevicePrimaryCtxRelease_v2(int) { return kSuccess; }

SIM_EXPORT int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = 1, kSuccess;
}

SIM_EXPORT int cuCtxPushCurrent_v2(void*) { return ++contexts_entered, kSuccess; }
SIM_EXPORT int cuCtxPopCurrent_v2(void**) { return --contexts_entered, kSuccess; }

SIM_EXPORT int cuModuleLoadData(Module** module, const char* image) {
  return device().attempt([&] {
    device().require_may_load();
    if (!std::strstr(image, ".version")) return kInvalidImage;
    auto read = std::make_unique<Module>(image);
    const Status status = device().machine->accepts(*read);
    if (!status) *module = read.release();
    return status;
  });
}

SIM_EXPORT int cuFuncLoad(Function* kernel) {
  return device().attempt([&] { return device().load(*kernel), kSuccess; });
}

SIM_EXPORT int cuFuncGetModule(Module** module, Function* kernel) {
  return *module = kernel->module, kSuccess;
}

SIM_EXPORT int cuModuleGetFunctionCount(unsigned* count, Module* module) {
  *count = 0;
  for (const auto& [name, function] : module->functions) *count += function.is_kernel;
  return kSuccess;
}

SIM_EXPORT int cuModuleEnumerateFunctions(Function** kernels, unsigned most, Module* module) {
  for (auto& [name, function] : module->functions) {
    if (function.is_kernel && most) *kernels++ = &function, --most;
  }
  return kSuccess;
}

SIM_EXPORT int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  const auto found = module->functions.find(name);
  if (found == module->functions.end()) return kNotFound;
  return cuFuncLoad(*function = &found->second);
}

SIM_EXPORT int cuModuleGetGlobal_v2(u64* address, size_t* size, Module* module, const char* name) {
  const auto found = module->symbols.find(name);
  if (found == module->symbols.end()) return kNotFound;
  *address = found->second.address.constant, *size = found->second.size;
  return kSuccess;
}

// It knows one attribute: the most dynamic shared memory. The limit is an A100's.
SIM_EXPORT int cuFuncSetAttribute(Function* function, int attribute, int bytes) {
  if (attribute != 8 || bytes > 163 << 10) return kInvalidValue;
  function->most_dynamic_bytes = bytes;
  return kSuccess;
}

SIM_EXPORT int cuMemcpyHtoDAsync_v2(u64 to, u64 from, size_t bytes, void* stream) {
  return device().copy(to, true, from, false, bytes, stream);
}

SIM_EXPORT int cuMemcpyDtoHAsync_v2(u64 to, u64 from, size_t bytes, void* stream) {
  return device().copy(to, false, from, true, bytes, stream);
}

SIM_EXPORT int cuMemcpyDtoDAsync_v2(u64 to, u64 from, size_t bytes, void* stream) {
  return device().copy(to, true, from, true, bytes, stream);
}

SIM_EXPORT int cuStreamSynchronize(void* stream) { return device().wait(stream); }

// The parameters come as one buffer: `extra` is {1, its address, 2, the address of its size, 0}.
SIM_EXPORT int cuLaunchKernel(Function* kernel, u32 gx, u32 gy, u32 gz, u32 bx, u32 by, u32 bz,
                              u32 shared_bytes, void* stream, void**, void** extra) {
  if (!extra || u64(extra[0]) != 1 || u64(extra[2]) != 2 || extra[4]) return kInvalidValue;
  const char* first = static_cast<const char*>(extra[1]);
  return device().launch(*kernel, {gx, gy, gz}, {bx, by, bz}, shared_bytes, stream,
                         {first, first + *static_cast<size_t*>(extra[3])});
}

}  // namespace sim
