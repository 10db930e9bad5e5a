// Makes a Kernel of a function that NVRTC compiled: it packs a call as nvrtc/launch.h lays it out,
// and chooses the grid.
#include <jax_ops/nvrtc/launch.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <stdexcept>

#include "cuda_driver.h"
#include "extension.h"
#include "registry.h"
#include "run.h"

namespace jo::bridge {
namespace {

namespace nb = nanobind;
using detail::LaunchHeader;
using detail::PackedValue;

constexpr int64_t kMostBlocks = (int64_t(1) << 31) - 1, kMostAlongZ = 65535;
constexpr unsigned kElementwiseBlock = 256;
constexpr int64_t kMostWorkspace = int64_t(1) << 30;
constexpr int kGeometryValues = 7;  // Three for the grid, three for the block, and shared bytes.

struct Launcher {
  std::shared_ptr<CudaModule> module;
  std::string symbol;
  int64_t args, results;       // The kernel has room for at least the call's.
  std::vector<JoParam> attrs;  // The call's first attributes.
  int64_t trailing;            // How many of its last ones, all integers, are packed after those.
  int64_t width;               // For an elementwise kernel, the elements of a thread.
  bool stacks_items;           // Whether the grid's z is free to count items.
  std::vector<int64_t> unfilled;  // The results that hold nothing until a thread writes them.
  // For a kernel whose blocks take whole items in turn, the workspace that an item needs.
  std::optional<int64_t> item_bytes;
  int64_t threads, block_items;  // Of such a block, and the items that it has at once.
  // If there are any, each is a launch that gives every item so many blocks. The workspace is then
  // the item's, and lasts from one to the next.
  std::vector<int64_t> phases;

  // Whether the call's last attributes are its geometry. The other two kinds need none.
  bool has_geometry() const { return !width && !item_bytes; }
};

int64_t integer_of(const JoValue& value) { return *static_cast<const int64_t*>(value.data); }

template <class T>
void append(std::vector<char>& bytes, const T& value) {
  const char* first = reinterpret_cast<const char*>(&value);
  bytes.insert(bytes.end(), first, first + sizeof(T));
}

const void* upload_list(const JoCall& call, CudaStream& stream, JoParam param,
                        const JoValue& list) {
  std::vector<char> bytes;
  for (int64_t k = 0; k < list.count; ++k) {
    int64_t bits;
    std::memcpy(&bits, static_cast<const char*>(list.data) + k * sizeof(bits), sizeof(bits));
    if (param.role == JO_ROLE_DTYPE) {
      append(bytes, int32_t(bits));
    } else if (param.dtype == JO_BOOL) {
      append(bytes, bits != 0);
    } else {
      append(bytes, bits);
    }
  }
  void* device = Run::of(&call).runtime.allocate_on_device(bytes.size());
  stream.upload(device, bytes.data(), bytes.size());
  return device;
}

std::vector<char> pack(const Launcher& launcher, const JoCall& call, CudaStream& stream) {
  std::vector<char> bytes;
  append(bytes, LaunchHeader{call, 0, nullptr, 0});
  auto add_slots = [&](const JoSlot* slots, int64_t count, int64_t room) {
    for (int64_t k = 0; k < room; ++k) {
      append(bytes, k < count && slots[k].count ? *slots[k].arrays : JoArray{});
    }
  };
  add_slots(call.args, call.num_args, launcher.args);
  add_slots(call.results, call.num_results, launcher.results);

  auto add_value = [&](JoParam param, const JoValue& value) {
    PackedValue packed{{0}, value.kind == JO_VALUE_NONE ? -1 : value.count};
    if (packed.count > 0 && param.is_list) {
      packed.items = upload_list(call, stream, param, value);
    } else if (packed.count > 0) {
      std::memcpy(&packed.integer, value.data, sizeof(packed.integer));
    }
    append(bytes, packed);
  };
  for (size_t k = 0; k < launcher.attrs.size(); ++k) add_value(launcher.attrs[k], call.attrs[k]);
  const int64_t end = call.num_attrs - (launcher.has_geometry() ? kGeometryValues : 0);
  for (int64_t k = end - launcher.trailing; k < end; ++k) add_value({}, call.attrs[k]);
  append(bytes, PackedValue{});
  return bytes;
}

int64_t product(const int64_t* sizes, int count) {
  int64_t total = 1;
  for (int k = 0; k < count; ++k) total *= sizes[k];
  return total;
}

void launch_elementwise(const Launcher& launcher, const JoCall& call, CudaStream& stream) {
  const int last = call.batch_rank - 1;
  const int64_t per_row = (call.batch_shape[last] + launcher.width - 1) / launcher.width;
  const int64_t threads = product(call.batch_shape, last) * per_row;
  const auto blocks = std::min((threads + kElementwiseBlock - 1) / kElementwiseBlock, kMostBlocks);
  std::vector<char> parameters = pack(launcher, call, stream);
  stream.launch(launcher.symbol, {{unsigned(blocks), 1, 1}, {kElementwiseBlock, 1, 1}, 0},
                parameters);
}

template <class T>
void set_field(std::vector<char>& parameters, size_t offset, T value) {
  std::memcpy(parameters.data() + offset, &value, sizeof(value));
}

void add_workspace(std::vector<char>& parameters, const JoCall& call, int64_t bytes) {
  if (!bytes) return;
  set_field(parameters, offsetof(LaunchHeader, workspace),
            Run::of(&call).runtime.allocate_on_device(bytes));
}

void launch_in_turn(const Launcher& launcher, const JoCall& call, CudaStream& stream) {
  const int64_t items = product(call.batch_shape, call.batch_rank), bytes = *launcher.item_bytes;
  const int64_t block = launcher.block_items;
  const int64_t most = bytes ? std::max<int64_t>(kMostWorkspace / (block * bytes), 1) : kMostBlocks;
  const int64_t blocks = std::min((items + block - 1) / block, most);
  std::vector<char> parameters = pack(launcher, call, stream);
  add_workspace(parameters, call, blocks * block * bytes);
  const unsigned threads = launcher.threads;
  stream.launch(launcher.symbol, {{unsigned(blocks), 1, 1}, {threads, 1, 1}, 0}, parameters);
}

// The grid's y counts items: as many at once as the workspace has room for.
void launch_in_phases(const Launcher& launcher, const JoCall& call, CudaStream& stream) {
  const int64_t items = product(call.batch_shape, call.batch_rank), bytes = *launcher.item_bytes;
  const int64_t most = bytes ? std::max<int64_t>(kMostWorkspace / bytes, 1) : items;
  const int64_t step = std::min({items, most, kMostAlongZ});
  std::vector<char> parameters = pack(launcher, call, stream);
  add_workspace(parameters, call, step * bytes);
  for (int64_t first = 0; first < items; first += step) {
    set_field(parameters, offsetof(LaunchHeader, first), first);
    const unsigned count = std::min(step, items - first), threads = launcher.threads;
    for (int64_t phase = 0; phase < int64_t(launcher.phases.size()); ++phase) {
      set_field(parameters, offsetof(LaunchHeader, phase), phase);
      const unsigned blocks = launcher.phases[phase];
      stream.launch(launcher.symbol, {{blocks, count, 1}, {threads, 1, 1}, 0}, parameters);
    }
  }
}

void require_nothing_to_write(const Launcher& launcher, const JoCall& call) {
  for (int64_t j : launcher.unfilled) {
    const JoSlot& slot = call.results[j];
    if (slot.count == 0 || product(slot.arrays->shape, slot.arrays->rank) == 0) continue;
    throw std::runtime_error(
        "its grid or block is empty for these sizes, so no thread would write its results. Write "
        "such a size as max(n, 1), or give the results a starting value in the schema");
  }
}

// Python has held each size of the geometry within CUDA's limits.
void launch_items(const Launcher& launcher, const JoCall& call, CudaStream& stream) {
  const JoValue* sizes = call.attrs + call.num_attrs - kGeometryValues;
  auto at = [&](int k) { return unsigned(integer_of(sizes[k])); };
  for (int k = 0; k < 6; ++k) {
    if (at(k) == 0) return require_nothing_to_write(launcher, call);
  }
  Geometry geometry{{at(0), at(1), at(2)}, {at(3), at(4), at(5)}, at(6)};
  std::vector<char> parameters = pack(launcher, call, stream);
  const int64_t items = product(call.batch_shape, call.batch_rank);
  const int64_t step = launcher.stacks_items ? kMostAlongZ : 1;
  for (int64_t first = 0; first < items; first += step) {
    set_field(parameters, offsetof(LaunchHeader, first), first);
    if (launcher.stacks_items) geometry.grid[2] = std::min(step, items - first);
    stream.launch(launcher.symbol, geometry, parameters);
  }
}

int run(const void* functor, const JoCall* call) {
  const Launcher& launcher = *static_cast<const Launcher*>(functor);
  Run& run = Run::of(call);
  run.guard([&] {
    CudaStream stream(*launcher.module, call->stream);
    if (launcher.has_geometry()) {
      launch_items(launcher, *call, stream);
    } else if (!launcher.phases.empty()) {
      launch_in_phases(launcher, *call, stream);
    } else {
      (launcher.width ? launch_elementwise : launch_in_turn)(launcher, *call, stream);
    }
    stream.raise_failed_check();
  });
  return run.failed();
}

const char* load(const void* functor, void (*)(void*)) {
  const Launcher& launcher = *static_cast<const Launcher*>(functor);
  try {
    launcher.module->load(launcher.symbol);
    return nullptr;
  } catch (const std::exception& error) {
    static thread_local std::string reason;
    return (reason = error.what()).c_str();
  }
}

using ParamFields = std::tuple<int32_t, int32_t, int32_t, bool, bool>;

Kernel make_kernel(std::shared_ptr<CudaModule> module, std::string symbol, int32_t purpose,
                   std::vector<int32_t> dtypes, const std::vector<ParamFields>& fields,
                   int64_t args, int64_t results, int64_t trailing, int64_t width,
                   bool stacks_items, std::vector<int64_t> unfilled,
                   std::optional<int64_t> item_bytes, int64_t threads, int64_t block_items,
                   std::vector<int64_t> phases, bool has_checks) {
  std::vector<JoParam> params, attrs;
  for (const auto& [role, dtype, rank, is_optional, is_list] : fields) {
    params.push_back({role, dtype, rank, is_optional, is_list, {}});
    if (role >= JO_ROLE_NUMBER) attrs.push_back(params.back());
  }
  // Never freed, like a library's functors: compiled programs hold it.
  auto* launcher =
      new Launcher{module,       symbol,   args,       results, attrs,       trailing, width,
                   stacks_items, unfilled, item_bytes, threads, block_items, phases};
  const int32_t form = width ? JO_FORM_ELEMENTWISE : JO_FORM_WHOLE;
  const bool uploads = std::any_of(attrs.begin(), attrs.end(), [](JoParam p) { return p.is_list; });
  const uint64_t traits = (width ? JO_TRAIT_WIDE_RESULTS : 0) |
                          (has_checks || uploads || item_bytes > 0 ? 0 : JO_TRAIT_ONLY_LAUNCHES);
  return {JO_PLATFORM_CUDA, form, purpose, 1, dtypes, params, run, launcher, traits, load};
}

const Extension extension([](nb::module_& m) {
  using namespace nb::literals;
  nb::class_<CudaModule>(m, "CudaModule")
      .def("__init__", [](CudaModule* self, const std::vector<nb::bytes>& images) {
        std::vector<std::string> copies;
        for (const nb::bytes& image : images) copies.emplace_back(image.c_str(), image.size());
        new (self) CudaModule(std::move(copies));
      });
  m.def("cuda_kernel", make_kernel, "module"_a, "symbol"_a, "purpose"_a, "dtypes"_a, "params"_a,
        "args"_a, "results"_a, "trailing"_a, "width"_a, "stacks_items"_a, "unfilled"_a,
        "item_bytes"_a.none(), "threads"_a, "block_items"_a, "phases"_a, "has_checks"_a);
});

}  // namespace
}  // namespace jo::bridge
