#include "registry.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>

namespace jo::bridge {
namespace {

struct Collector {
  std::vector<Declaration> ops;
  std::string error;

  static Collector& of(const JoRegistry* registry) {
    return *static_cast<Collector*>(registry->context);
  }
};

int64_t add_op(const JoRegistry* registry, const char* schema) noexcept {
  auto& ops = Collector::of(registry).ops;
  ops.push_back({schema ? schema : "", {}, {}});
  return ops.size() - 1;
}

void add_kernel(const JoRegistry* registry, int64_t op, const JoKernel* k) noexcept {
  const bool has_traits = size_t(k->size) > offsetof(JoKernel, traits);
  const bool has_load = size_t(k->size) > offsetof(JoKernel, load);
  Collector::of(registry).ops[op].kernels.push_back({k->platform,
                                                     k->form,
                                                     k->purpose,
                                                     k->lanes,
                                                     {k->dtypes, k->dtypes + k->num_dtypes},
                                                     {k->params, k->params + k->num_params},
                                                     k->run,
                                                     k->functor,
                                                     has_traits ? k->traits : 0,
                                                     has_load ? k->load : nullptr});
}

void add_property(const JoRegistry* registry, int64_t op, const char* key,
                  const char* value) noexcept {
  Collector::of(registry).ops[op].properties.emplace_back(key, value ? value : "");
}

void fail(const JoRegistry* registry, const char* message) noexcept {
  Collector::of(registry).error = std::string("its JO_LIBRARY block threw: ") + message;
}

using Key = std::tuple<std::string, std::string, std::string, std::string, int32_t>;

// Never destroyed: XLA's threads may still compile while the process exits.
std::mutex& table_mutex = *new std::mutex;
auto& table = *new std::map<Key, std::shared_ptr<const Entry>>;
Resolver resolve = nullptr;

std::shared_ptr<const Entry> registered(const KernelName& name, int32_t platform) {
  std::lock_guard lock(table_mutex);
  auto found = table.find({name.library, name.hash, name.schema, name.variant, platform});
  return found == table.end() ? nullptr : found->second;
}

}  // namespace

std::vector<Declaration> open_library(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(dlerror());
  auto* manifest = static_cast<const JoManifest*>(dlsym(handle, "jo_manifest"));
  if (!manifest) throw std::runtime_error("it does not export the symbol jo_manifest");
  Collector collector;
  const JoRegistry registry{sizeof(JoRegistry), &collector, add_op, add_kernel, add_property, fail};
  manifest->declare(&registry);
  if (!collector.error.empty()) throw std::runtime_error(collector.error);
  return std::move(collector.ops);
}

void register_kernel(const KernelName& name, Entry entry) {
  std::lock_guard lock(table_mutex);
  const Key key{name.library, name.hash, name.schema, name.variant, entry.kernel.platform};
  table[key] = std::make_shared<const Entry>(std::move(entry));
}

void set_resolver(Resolver resolver) { resolve = resolver; }

std::shared_ptr<const Entry> find_kernel(const KernelName& name, int32_t platform) {
  auto entry = registered(name, platform);
  if (!entry && resolve) entry = registered(resolve(name, platform), platform);
  if (!entry) throw std::runtime_error("the library '" + name.library + "' is not loaded");
  return entry;
}

}  // namespace jo::bridge
