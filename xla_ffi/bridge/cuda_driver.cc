#include "cuda_driver.h"

#include <dlfcn.h>

#include <stdexcept>

namespace jo::bridge {
namespace {

// From cuda.h, where handles are pointers, a device address has 64 bits and 0 means success.
constexpr int kNotFound = 500;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr uintptr_t kParameterBuffer = 1, kParameterBufferSize = 2;

// DeviceError of check.h.
struct ErrorRecord {
  int raised;
  char message[252];
};

void* open_driver(const std::string& name) {
  if (void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  throw std::runtime_error(std::string("cannot open the CUDA driver: ") + dlerror());
}

std::string text_of(const std::array<unsigned, 3>& size) {
  return "(" + std::to_string(size[0]) + ", " + std::to_string(size[1]) + ", " +
         std::to_string(size[2]) + ")";
}

}  // namespace

struct CudaApi {
  template <class... Args>
  struct Entry {
    Entry(void* library, const char* name)
        : call(reinterpret_cast<int (*)(Args...)>(dlsym(library, name))) {
      if (!call) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
    }
    int operator()(Args... args) const { return call(args...); }

    int (*call)(Args...);
  };

  explicit CudaApi(const std::string& name) : library(open_driver(name)) {}

  std::string describe(int status) const {
    const char* text = nullptr;
    return error_string(status, &text) || !text ? "error " + std::to_string(status) : text;
  }
  void check(int status, const char* what) const {
    if (status) throw std::runtime_error(std::string(what) + " failed: " + describe(status));
  }

  void* library;
  Entry<int, const char**> error_string{library, "cuGetErrorString"};
  Entry<void*, void**> stream_context{library, "cuStreamGetCtx"};
  Entry<void*> push_context{library, "cuCtxPushCurrent_v2"};
  Entry<void**> pop_context{library, "cuCtxPopCurrent_v2"};
  Entry<void**, const void*> load_module{library, "cuModuleLoadData"};
  Entry<void**, void*, const char*> find_function{library, "cuModuleGetFunction"};
  Entry<uint64_t*, size_t*, void*, const char*> find_global{library, "cuModuleGetGlobal_v2"};
  Entry<void*, int, int> set_attribute{library, "cuFuncSetAttribute"};
  Entry<uint64_t, const void*, size_t, void*> to_device{library, "cuMemcpyHtoDAsync_v2"};
  Entry<void*, uint64_t, size_t, void*> to_host{library, "cuMemcpyDtoHAsync_v2"};
  Entry<void*> synchronize{library, "cuStreamSynchronize"};
  Entry<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
        void**>
      launch{library, "cuLaunchKernel"};
};

const CudaApi& CudaModule::api() {
  std::lock_guard lock(mutex_);
  if (!api_) api_ = std::make_shared<const CudaApi>(driver_);
  return *api_;
}

void* CudaModule::load() {
  void* handle = nullptr;
  int status = kNotFound;
  for (const std::string& image : images_) {
    if (!(status = api_->load_module(&handle, image.c_str()))) return handle;
  }
  throw std::runtime_error("the GPU takes none of the compiled code: " + api_->describe(status) +
                           ". Unset JAX_OPS_CUDA_ARCHS or add this GPU to it, and use an NVRTC "
                           "that is no newer than the driver");
}

CudaStream::CudaStream(CudaModule& module, void* stream)
    : module_(module), api_(module.api()), stream_(stream) {
  api_.check(api_.stream_context(stream, &context_), "finding the stream's context");
  api_.check(api_.push_context(context_), "entering the stream's context");
}

CudaStream::~CudaStream() { api_.pop_context(&context_); }

// Threads that come at once each load the module, and all use the copy that is ready first.
CudaModule::Loaded& CudaStream::loaded() {
  std::unique_lock lock(module_.mutex_);
  auto found = module_.by_context_.find(context_);
  if (found != module_.by_context_.end()) return *found->second;
  lock.unlock();
  auto loaded = std::make_unique<CudaModule::Loaded>();
  loaded->handle = module_.load();
  uint64_t pointer = 0;
  size_t size = 0;
  const int status = api_.find_global(&pointer, &size, loaded->handle, "jax_ops_error_record");
  if (status != kNotFound) {
    constexpr const char* what = "finding the kernel's checks";
    api_.check(status, what);
    api_.check(api_.to_host(&loaded->error_record, pointer, sizeof(uint64_t), stream_), what);
    api_.check(api_.synchronize(stream_), what);
  }
  lock.lock();
  return *module_.by_context_.try_emplace(context_, std::move(loaded)).first->second;
}

// A copy from pageable memory has read its source when it returns.
void CudaStream::upload(void* device, const void* host, size_t bytes) {
  api_.check(api_.to_device(reinterpret_cast<uintptr_t>(device), host, bytes, stream_),
             "copying a list to the device");
}

void CudaStream::launch(const std::string& symbol, const Geometry& geometry,
                        std::vector<char>& parameters) {
  const auto& [grid, block, shared_bytes] = geometry;
  int status = 0;
  CudaModule::Loaded& module = loaded();
  std::unique_lock lock(module.mutex);
  CudaModule::Function& function = module.functions[symbol];
  if (!function.handle) {
    api_.check(api_.find_function(&function.handle, module.handle, symbol.c_str()),
               "finding the kernel");
  }
  // Shared memory past 48 KiB, the kernel's static share included, must be asked for.
  if (shared_bytes > function.shared_bytes) {
    status = api_.set_attribute(function.handle, kMaxDynamicSharedBytes, shared_bytes);
    if (!status) function.shared_bytes = shared_bytes;
  }
  lock.unlock();

  size_t size = parameters.size();
  void* extra[] = {reinterpret_cast<void*>(kParameterBuffer), parameters.data(),
                   reinterpret_cast<void*>(kParameterBufferSize), &size, nullptr};
  if (!status) {
    status = api_.launch(function.handle, grid[0], grid[1], grid[2], block[0], block[1], block[2],
                         shared_bytes, stream_, nullptr, extra);
  }
  if (!status) return;
  throw std::runtime_error("launching the grid " + text_of(grid) + " of blocks " + text_of(block) +
                           " with " + std::to_string(shared_bytes) +
                           " shared bytes failed: " + api_.describe(status));
}

void CudaStream::raise_failed_check() {
  const uint64_t address = loaded().error_record;
  if (!address) return;
  ErrorRecord record{};
  api_.check(api_.to_host(&record, address, sizeof(record), stream_),
             "reading the kernel's checks");
  api_.check(api_.synchronize(stream_), "the kernel");
  if (!record.raised) return;
  const ErrorRecord none{};
  api_.check(api_.to_device(address, &none, sizeof(none), stream_), "clearing the kernel's checks");
  record.message[sizeof(record.message) - 1] = 0;
  throw std::runtime_error(record.message);
}

}  // namespace jo::bridge
