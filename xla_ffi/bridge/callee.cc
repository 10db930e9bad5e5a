#include "callee.h"

#include <stdexcept>

#include "drivers.h"

namespace jo::bridge {
namespace {

// What a call site of the generated kernel keeps for one op.
struct Callee {
  explicit Callee(const JoCallee& named)
      : layout(named.layout),
        attrs(named.attrs),
        entry(find_kernel({named.library, named.schema, named.variant, named.hash},
                          JO_PLATFORM_CPU)) {
    if (++layout.batch_rank > JO_MAX_RANK || !layout.index_strides.empty()) {
      throw std::runtime_error("a generated kernel cannot make this call");
    }
    for (const Layout::Slot& slot : layout.slots) arrays += slot.count;
  }

  Layout layout;
  const Values attrs;
  const std::shared_ptr<const Entry> entry;
  int64_t arrays = 0;
  StatePool states;
};

void run_callee(Run& run, const JoCall& outer, const JoCallee& named, Callee& callee,
                void* const* data, const int64_t* counts) {
  std::vector<int64_t> shapes;
  std::vector<Buffer> buffers;
  shapes.reserve(callee.arrays * (2 * JO_MAX_RANK + 1));  // So that it never moves.
  buffers.reserve(callee.arrays);
  const int64_t* type = named.types;
  for (int64_t k = 0; k < callee.arrays; ++k, type += 2 + type[1]) {
    if (type[1] > 2 * JO_MAX_RANK) throw std::runtime_error("an array has too many dimensions");
    buffers.push_back({data[k], int32_t(type[0]), type[1] + 1, shapes.data() + shapes.size()});
    shapes.push_back(counts[k]);
    shapes.insert(shapes.end(), type + 2, type + 2 + type[1]);
  }
  JoCall call = run.empty_call();
  call.device = outer.device;
  call.num_attrs = callee.attrs.size();
  call.attrs = callee.attrs.data();
  Frame frame(call, callee.layout, *callee.entry, buffers);
  drive(callee.entry->kernel, run, frame);
}

}  // namespace

int call_op(const JoCall* call, const JoCallee* named, void* const* data,
            const int64_t* counts) noexcept {
  Run& outer = Run::of(call);
  auto make = [](void* named) -> void* { return new Callee(*static_cast<JoCallee*>(named)); };
  auto destroy = [](void* callee) { delete static_cast<Callee*>(callee); };
  try {
    void* found = outer.state(call->device, named, make, const_cast<JoCallee*>(named), destroy);
    if (!found) return 1;
    // A run of its own, since threads that call at once must not share the op's state.
    Run run(outer.runtime, static_cast<Callee*>(found)->states);
    run.guard([&] { run_callee(run, *call, *named, *static_cast<Callee*>(found), data, counts); });
    if (run.failed()) throw std::runtime_error(run.error());
  } catch (const std::exception& error) {
    outer.fail(std::string(named->op) + ": " + error.what());
  }
  return outer.failed();
}

}  // namespace jo::bridge
