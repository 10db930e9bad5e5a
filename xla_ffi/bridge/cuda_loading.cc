#include "cuda_loading.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <mutex>
#include <optional>
#include <set>

#include "cuda_api.h"
#include "extension.h"

namespace jo::bridge {
namespace {

// What does not load here is left to its launch, which reports any error.
void load_module_of(void* function) noexcept {
  const CudaApi& api = CudaApi::get();
  if (!api.module_of || !api.count_functions || !api.list_functions || !api.load_function) return;
  void* module = nullptr;
  unsigned count = 0;
  if (api.module_of(&module, function) || api.count_functions(&count, module)) return;
  std::vector<void*> functions(count);
  if (api.list_functions(functions.data(), count, module)) return;
  for (void* each : functions) api.load_function(each);
}

std::string advice_for_current_gpu() {
  const CudaApi& api = CudaApi::get();
  int version = 0, device = 0, major = 0, minor = 0;
  api.version(&version), api.current_device(&device), api.capability(&major, &minor, device);
  return "The driver is for CUDA " + std::to_string(version / 1000) + "." +
         std::to_string(version % 1000 / 10) + ", and the GPU has the architecture " +
         std::to_string(10 * major + minor) +
         ". Update the driver, or compile with a CUDA that is no newer and knows this GPU, with "
         "JAX_OPS_CUDA_ARCHS unset";
}

// Never destroyed: XLA's threads may still run while the process exits.
std::mutex& loaded_mutex = *new std::mutex;
auto& loaded = *new std::set<std::pair<void*, const void*>>;  // A context, and a functor.

// Returns why it cannot, if it cannot. The mutex is not held while the driver works.
std::optional<std::string> load_into(void* context, const Kernel& kernel) {
  std::unique_lock lock(loaded_mutex);
  if (loaded.count({context, kernel.functor})) return std::nullopt;
  lock.unlock();
  const InContext entered(context);
  if (const char* reason = kernel.load(kernel.functor, load_module_of)) {
    return reason + (". " + advice_for_current_gpu());
  }
  lock.lock();
  loaded.insert({context, kernel.functor});
  return std::nullopt;
}

// The GPUs that JAX uses are those whose primary context is active. Others may be another
// process's, so it starts neither a context nor the driver.
std::optional<std::string> try_loading(const Kernel& kernel) {
  if (!kernel.load || !CudaApi::is_in_use()) return std::nullopt;
  const CudaApi& api = CudaApi::get();
  int count = 0;
  if (api.count_devices(&count)) return std::nullopt;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0, is_active = 0;
    unsigned flags = 0;
    void* context = nullptr;
    if (api.find_device(&device, ordinal) || api.primary_state(device, &flags, &is_active) ||
        !is_active || api.retain_primary(&context, device)) {
      continue;
    }
    const std::optional<std::string> reason = load_into(context, kernel);
    api.release_primary(device);
    if (reason) return reason;
  }
  return std::nullopt;
}

// The work that loading waits for may call back into Python.
const Extension extension([](nanobind::module_& m) {
  m.def("try_loading", try_loading, nanobind::call_guard<nanobind::gil_scoped_release>());
});

}  // namespace

void load_kernel(const Kernel& kernel, void* stream) {
  if (!kernel.load) return;
  if (const auto reason = load_into(context_of(stream), kernel)) throw std::runtime_error(*reason);
}

}  // namespace jo::bridge
