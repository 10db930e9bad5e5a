#include "cuda_driver.h"

#include <stdexcept>

namespace jo::bridge {
namespace {

// From cuda.h.
constexpr int kNotFound = 500;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr uintptr_t kParameterBuffer = 1, kParameterBufferSize = 2;

// DeviceError of check.h.
struct ErrorRecord {
  int raised;
  char message[252];
};

std::string text_of(const std::array<unsigned, 3>& size) {
  return "(" + std::to_string(size[0]) + ", " + std::to_string(size[1]) + ", " +
         std::to_string(size[2]) + ")";
}

}  // namespace

void* CudaModule::load_image() const {
  const CudaApi& api = CudaApi::get();
  void* handle = nullptr;
  int status = kNotFound;
  for (const std::string& image : images_) {
    if (!(status = api.load_module(&handle, image.c_str()))) return handle;
  }
  throw std::runtime_error("code from NVRTC does not load: " + api.describe(status));
}

// Threads that come at once each load the module, and all use the copy that is ready first.
CudaModule::Loaded& CudaModule::in_current_context() {
  const CudaApi& api = CudaApi::get();
  void* context = nullptr;
  api.check(api.current_context(&context), "finding the GPU's context");
  std::unique_lock lock(mutex_);
  if (auto found = by_context_.find(context); found != by_context_.end()) return *found->second;
  lock.unlock();
  auto loaded = std::make_unique<Loaded>();
  loaded->handle = load_image();
  uint64_t pointer = 0;
  size_t size = 0;
  const int status = api.find_global(&pointer, &size, loaded->handle, "jax_ops_error_record");
  if (status != kNotFound) {
    api.check(status, "finding the kernel's checks");
    loaded->error_pointer = pointer;
  }
  lock.lock();
  return *by_context_.try_emplace(context, std::move(loaded)).first->second;
}

// The driver loads a kernel when it is first looked up.
CudaModule::Function& CudaModule::Loaded::function(const std::string& symbol) {
  const CudaApi& api = CudaApi::get();
  Function& found = functions[symbol];
  if (!found.handle) {
    api.check(api.find_function(&found.handle, handle, symbol.c_str()), "finding the kernel");
  }
  return found;
}

void CudaModule::load(const std::string& symbol) {
  Loaded& loaded = in_current_context();
  std::lock_guard lock(loaded.mutex);
  loaded.function(symbol);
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
  std::unique_lock lock(module_.mutex);
  CudaModule::Function& function = module_.function(symbol);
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

void CudaStream::fetch(void* host, uint64_t device, size_t bytes) {
  api_.check(api_.to_host(host, device, bytes, stream_), "reading the kernel's checks");
  api_.check(api_.synchronize(stream_), "the kernel");
}

void CudaStream::raise_failed_check() {
  if (!module_.error_pointer) return;
  uint64_t address = module_.error_record;
  if (!address) {
    fetch(&address, module_.error_pointer, sizeof(address));
    module_.error_record = address;
  }
  ErrorRecord record{};
  fetch(&record, address, sizeof(record));
  if (!record.raised) return;
  const ErrorRecord none{};
  api_.check(api_.to_device(address, &none, sizeof(none), stream_), "clearing the kernel's checks");
  record.message[sizeof(record.message) - 1] = 0;
  throw std::runtime_error(record.message);
}

}  // namespace jo::bridge
