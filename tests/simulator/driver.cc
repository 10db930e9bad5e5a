// Stands in for the CUDA driver, which the bridge calls to run what NVRTC compiled.
#include "device.h"

namespace sim {

void Device::require_own(void* stream) const {
  if (stream != this) fault("work was queued on a stream that is not XLA's");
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
    if (checks_rounding) require_one_rounding(kernel);
    log += "launch " + kernel.name;
    for (u64 n : {grid.x, grid.y, grid.z, block.x, block.y, block.z})
      log += " " + std::to_string(n);
    log += "\n";
    run_grid(kernel, grid, block, shared_bytes, std::move(parameters), backwards);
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
    case kNotFound: return "named symbol not found";
    default: return "invalid argument";
  }
}

// Code that looks for GPUs finds none, and so compiles to PTX.
SIM_EXPORT int cuInit(unsigned) { return kNoDevice; }

SIM_EXPORT int cuGetErrorString(int status, const char** text) {
  *text = device().describe(status);
  return kSuccess;
}

SIM_EXPORT int cuStreamGetCtx(void* stream, void** context) {
  *context = stream;
  return kSuccess;
}

// Modules belong to a context, so a thread must have entered one to use them.
static thread_local int contexts_entered;

SIM_EXPORT int cuCtxPushCurrent_v2(void*) { return ++contexts_entered, kSuccess; }
SIM_EXPORT int cuCtxPopCurrent_v2(void**) { return --contexts_entered, kSuccess; }

SIM_EXPORT int cuModuleLoadData(Module** module, const char* image) {
  return device().attempt([&] {
    if (contexts_entered != 1) fault("the thread is not in the stream's context");
    if (!std::strstr(image, ".version")) return kInvalidImage;
    *module = new Module(image);
    return kSuccess;
  });
}

SIM_EXPORT int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  const auto found = module->functions.find(name);
  if (found == module->functions.end()) return kNotFound;
  *function = &found->second;
  return kSuccess;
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
