// Declares a back end as one ordinary op, `jo_backend_NAME`, so that it needs nothing of the ABI
// that other ops lack. The op's kernel runs subgraphs. Its shape function gives their results'
// shapes, and also serves the partitioner, which calls it with the function "partitioner".
#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../detail/manifest.h"
#include "../shapes.h"
#include "strategy.h"

namespace jo::graph {

// Passes and strategies, which run in the order in which they are added.
class Backend {
 public:
  // The default gives the type: bool, an integer, a float or a string.
  template <class T>
  Backend& option(const std::string& name, const T& value) {
    using namespace jo::detail;
    const char* type = is_same<T, bool> ? "bool"
                       : is_integer<T>  ? "int"
                       : is_float<T>    ? "float"
                                        : "str";
    options_.emplace_back("option", name, type, value);
    return *this;
  }

  Backend& pass(const std::string& name, std::function<void(Graph&)> edit) {
    steps_.push_back({name, std::move(edit), nullptr});
    return *this;
  }

  // Each selection, review and build gets a copy of `model`.
  template <class S>
  Backend& strategy(const std::string& name, S model) {
    steps_.push_back({name, nullptr, [model] { return std::make_unique<S>(model); }});
    return *this;
  }

 private:
  friend class detail::Declaration;

  struct Step {
    std::string name;
    std::function<void(Graph&)> edit;
    std::function<std::unique_ptr<Strategy>()> make;
  };

  std::vector<detail::Message> options_;
  std::vector<Step> steps_;
};

namespace detail {

// A list of a schema has one dtype, so the op has a list of inputs and of outputs for each JoDType.
inline constexpr int num_dtypes = JO_COMPLEX128;
inline constexpr const char* dtype_names[num_dtypes] = {
    "bool",   "int8",    "int16",    "int32",   "int64",   "uint8",     "uint16",    "uint32",
    "uint64", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};

class Declaration {
 public:
  static void add(const JoRegistry& registry, const char* name, void (*declare)(Backend&)) {
    auto* self = new Declaration;
    declare(self->backend_);
    std::string arguments, results;
    std::vector<JoParam> params{{JO_ROLE_TEXT, 0, 0, false, false, false, 0}};
    for (int k = 0; k < num_dtypes; ++k) {
      const std::string dtype = dtype_names[k], type = ": list[" + dtype + "[...]]";
      arguments += "x_" + dtype + type + ", ";
      results += (k ? ", y_" : "y_") + dtype + type;
      for (int32_t role : {JO_ROLE_IN, JO_ROLE_OUT}) {
        params.push_back({role, k + 1, -1, false, true, {}});
      }
    }
    const std::string schema = std::string("jo_backend_") + name + "(" + arguments +
                               "*, subgraph: str) -> (" + results + ")";
    const int64_t op = registry.add_op(&registry, schema.c_str());
    JoKernel kernel{};
    kernel.size = sizeof(JoKernel);
    kernel.platform = JO_PLATFORM_CPU;
    kernel.form = JO_FORM_WHOLE;
    kernel.lanes = 1;
    kernel.functor = self;
    kernel.purpose = JO_PURPOSE_SHAPE;
    kernel.run = entry<&Declaration::trace>;
    registry.add_kernel(&registry, op, &kernel);
    kernel.purpose = JO_PURPOSE_VALUE;
    kernel.run = entry<&Declaration::run>;
    kernel.num_params = params.size();
    kernel.params = params.data();
    registry.add_kernel(&registry, op, &kernel);
  }

 private:
  template <void (Declaration::*Method)(const JoCall&) const>
  static int entry(const void* self, const JoCall* call) {
    return jo::detail::guard(*call,
                             [&] { (static_cast<const Declaration*>(self)->*Method)(*call); });
  }

  // The attribute of a call: which strategy made it, and the subgraph.
  struct Parsed {
    Reader reader;
    int64_t step;
    Subgraph subgraph;

    explicit Parsed(const JoCall& call)
        : reader(text(call)),
          step((reader.check_format(), reader.integer())),
          subgraph(reader, {}) {}

    static std::string_view text(const JoCall& call) {
      const JoText& text = *static_cast<const JoText*>(call.attrs[0].data);
      return {text.data, size_t(text.size)};
    }
  };

  struct State : Parsed {
    std::unique_ptr<Strategy> strategy;
    std::unique_ptr<Runner> runner;

    State(const JoCall& call, const Declaration& owner)
        : Parsed(call),
          strategy(owner.strategy(step, subgraph)),
          runner(strategy->build(subgraph)) {
      if (!runner) raise("build returned no runner");
    }
  };

  std::unique_ptr<Strategy> strategy(int64_t step, const Program& graph) const {
    std::unique_ptr<Strategy> made = backend_.steps_.at(step).make();
    made->graph = &graph;
    return made;
  }

  void run(const JoCall& call) const {
    Context ctx(call);
    State& state = ctx.state<State>(call, *this);
    state.runner->run(ctx, buffers(state.subgraph.inputs, call.args),
                      buffers(state.subgraph.outputs, call.results));
  }

  static Buffers buffers(const Values& values, const JoSlot* slots) {
    Buffers found;
    int64_t used[num_dtypes] = {};
    for (const Value* value : values) {
      const int k = slot(*value);
      const JoArray* array = used[k] < slots[k].count ? &slots[k].arrays[used[k]++] : nullptr;
      if (!array || Shape(array->shape, array->shape + array->rank) != value->shape) {
        raise("the arrays are not those that the subgraph takes");
      }
      found.push_back({*value, array->data});
    }
    return found;
  }

  static int slot(const Value& value) {
    const int k = int(value.dtype) - 1;
    if (k < 0 || k >= num_dtypes) raise("the subgraph has a value of an unknown dtype");
    return k;
  }

  void trace(const JoCall& call) const {
    const JoValue* partitioner = call.host->lookup(&call, "function partitioner");
    if (partitioner && partitioner->kind == JO_VALUE_FUNCTION) {
      Host host;
      std::memcpy(&host.callback, partitioner->data, sizeof(host.callback));
      return serve(host);
    }
    Shapes shapes(call);
    const Parsed parsed(call);
    for (const char* dtype : dtype_names) shapes.set_count(std::string("y_") + dtype, 0);
    for (const Value* output : parsed.subgraph.outputs) {
      shapes.add_shape(std::string("y_") + dtype_names[slot(*output)], output->shape);
    }
  }

  void serve(Host host) const {
    Reader request = host.ask(Message("request"));
    request.check_format();
    const std::string task = request.word();
    if (task == "describe") {
      for (const Message& option : backend_.options_) host.send(option);
      for (const auto& step : backend_.steps_) {
        host.send(Message(step.edit ? "pass" : "strategy", step.name));
      }
      return;
    }
    const int64_t step = request.integer();
    if (task == "review") {
      Subgraph subgraph(request, host);
      if (!strategy(step, subgraph)->review(subgraph)) {
        host.send(Message("reject", subgraph.reason_));
      }
      for (const auto& [name, text] : subgraph.attrs.items_) {
        host.send(Message("attr", name, text));
      }
      return;
    }
    Graph graph(request, host);
    if (task == "pass") return backend_.steps_.at(step).edit(graph);
    if (task != "select") raise("the library does not know the task '", task, "'. Rebuild it");
    Selection(*strategy(step, graph), graph).send(host);
  }

  Backend backend_;
};

}  // namespace detail
}  // namespace jo::graph

#define JO_BACKEND(name, backend)                                                      \
  static void jo_declare_backend_##name(::jo::graph::Backend& backend);                \
  static ::jo::detail::Block jo_backend_##name([](const JoRegistry& registry) {        \
    ::jo::graph::detail::Declaration::add(registry, #name, jo_declare_backend_##name); \
  });                                                                                  \
  static void jo_declare_backend_##name(::jo::graph::Backend& backend)
