// Stands in for the CUDA runtime, which the host code that nvcc writes calls.
#include "device.h"

namespace sim {
namespace {

// The device code of one source file. Few of those that a process loads are ever run.
class Unit {
 public:
  explicit Unit(const char* ptx) : ptx_(ptx) {}

  Module& module() {
    if (!ptx_) fault("the library has no plain PTX");
    if (!module_) module_ = std::make_unique<Module>(ptx_);
    return *module_;
  }

 private:
  const char* ptx_;
  std::unique_ptr<Module> module_;
};

// What the host's address of a kernel or of a variable stands for.
struct Registered {
  Unit* unit;
  std::string name;
};

std::map<const void*, Registered>& registry() {
  static auto& all = *new std::map<const void*, Registered>;
  return all;
}

void add_to_registry(const void* host, Unit* unit, const char* name) {
  std::lock_guard lock(device().mutex);
  registry()[host] = {unit, name};
}

struct Configuration {
  Dim grid, block;
  size_t shared_bytes;
  void* stream;
};

thread_local std::vector<Configuration> configurations;
thread_local Status last_error;

template <class Work>
Status recorded(Work work) {
  const Status status = device().attempt(work);
  if (status) last_error = status;
  return status;
}

u64 address_of(const void* variable) {
  const auto& [unit, name] = registry().at(variable);
  return unit->module().symbols.at(name).address.constant;
}

Function& kernel_of(const void* host) {
  const auto& [unit, name] = registry().at(host);
  const auto found = unit->module().functions.find(name);
  if (found == unit->module().functions.end()) fault("the device code lacks " + name);
  return found->second;
}

// As fatbinary_section.h and fatbinary.h lay them out.
struct FatBinary {
  u32 magic;
  uint16_t version, header_bytes;
  u64 bytes;
};
struct FatBinaryWrapper {
  int magic, version;
  const FatBinary* binary;
};

}  // namespace

SIM_EXPORT Unit* __cudaRegisterFatBinary(const FatBinaryWrapper* wrapper) {
  const FatBinary& binary = *wrapper->binary;
  const void* ptx = memmem(&binary, binary.header_bytes + binary.bytes, ".version", 8);
  return new Unit(static_cast<const char*>(ptx));
}

SIM_EXPORT void __cudaRegisterFatBinaryEnd(Unit*) {}
SIM_EXPORT void __cudaUnregisterFatBinary(Unit*) {}
SIM_EXPORT char __cudaInitModule(Unit*) { return 1; }

SIM_EXPORT void __cudaRegisterFunction(Unit* unit, const void* host, char*, const char* name) {
  add_to_registry(host, unit, name);
  std::lock_guard lock(device().mutex);
  device().log += std::string("register ") + name + "\n";
}

SIM_EXPORT void __cudaRegisterVar(Unit* unit, const void* host, char*, const char* name) {
  add_to_registry(host, unit, name);
}

SIM_EXPORT unsigned __cudaPushCallConfiguration(Dim grid, Dim block, size_t bytes, void* stream) {
  configurations.push_back({grid, block, bytes, stream});
  return kSuccess;
}

SIM_EXPORT int __cudaPopCallConfiguration(Dim* grid, Dim* block, size_t* bytes, void** stream) {
  const Configuration last = configurations.back();
  configurations.pop_back();
  *grid = last.grid, *block = last.block, *bytes = last.shared_bytes, *stream = last.stream;
  return kSuccess;
}

SIM_EXPORT int __cudaGetKernel(const void** handle, const void* host) {
  *handle = host;
  return kSuccess;
}

// A runtime needs a driver of its own major version at least.
SIM_EXPORT int cudaGetFuncBySymbol(Function** function, const void* host) {
  return recorded([&] {
    Function& kernel = kernel_of(host);
    const Machine& machine = *device().machine;
    if (kernel.module->cuda / 1000 > machine.driver / 1000) return kDriverTooOld;
    if (const Status status = machine.accepts(*kernel.module)) return status;
    device().load(*(*function = &kernel));
    return kSuccess;
  });
}

SIM_EXPORT int cudaLaunchKernel(const void* host, Dim grid, Dim block, void** arguments,
                                size_t shared_bytes, void* stream) {
  return recorded([&] {
    Function& kernel = kernel_of(host);
    std::vector<char> parameters(kernel.parameter_bytes);
    for (const Variable& parameter : kernel.parameters) {
      std::memcpy(&parameters[parameter.offset], *arguments++, parameter.size);
    }
    return device().launch(kernel, grid, block, shared_bytes, stream, std::move(parameters));
  });
}

// Its name since CUDA 13.
SIM_EXPORT decltype(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));

SIM_EXPORT int cudaGetLastError() { return std::exchange(last_error, kSuccess); }
SIM_EXPORT const char* cudaGetErrorString(int status) { return device().describe(status); }

SIM_EXPORT int cudaGetDevice(int* ordinal) {
  *ordinal = 0;
  return kSuccess;
}

// It knows one attribute: the number of multiprocessors. With few, small arrays fill the device.
SIM_EXPORT int cudaDeviceGetAttribute(int* value, int attribute, int) {
  *value = 2;
  return attribute == 16 ? kSuccess : kInvalidValue;
}

SIM_EXPORT int cudaStreamSynchronize(void* stream) {
  return recorded([&] { return device().wait(stream); });
}

// A cudaMemcpyKind has a bit for each side that is on the device.
SIM_EXPORT int cudaMemcpyAsync(u64 to, u64 from, size_t bytes, int kind, void* stream) {
  return recorded([&] { return device().copy(to, kind & 1, from, kind & 2, bytes, stream); });
}

SIM_EXPORT int cudaMemsetAsync(u64 to, int value, size_t bytes, void* stream) {
  const std::vector<char> values(bytes, value);
  return cudaMemcpyAsync(to, u64(values.data()), bytes, 1, stream);
}

SIM_EXPORT int cudaMemcpyFromSymbolAsync(u64 to, const void* variable, size_t bytes, size_t offset,
                                         int kind, void* stream) {
  return recorded([&] {
    return device().copy(to, kind & 1, address_of(variable) + offset, true, bytes, stream);
  });
}

SIM_EXPORT int cudaMemcpyToSymbolAsync(const void* variable, u64 from, size_t bytes, size_t offset,
                                       int kind, void* stream) {
  return recorded([&] {
    return device().copy(address_of(variable) + offset, true, from, kind & 2, bytes, stream);
  });
}

}  // namespace sim
