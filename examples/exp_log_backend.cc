// Two back ends that take a function's exp and log nodes and run them: one chooses by a
// supported-ops test, the other by a selector.
//
//   jo.load("examples/exp_log_backend.cc")
//   jo.optimize_for(f, "exp_log", reject=False)
#include <jax_ops/graph.h>

#include <cmath>

using namespace jo::graph;

static bool is_exp_or_log(const Node& node) {
  return (node.op == "exp" || node.op == "log") && node.outputs[0]->dtype == jo::dtype_of<float>;
}

// Its state is a plan: for each node what to compute, and memory for values that stay inside.
class ExpLogRunner : public Runner {
 public:
  explicit ExpLogRunner(const Subgraph& subgraph)
      : size_(subgraph.attrs.get<int64_t>("size")), memory_(subgraph.num_values()) {
    for (const Node* node : subgraph.nodes) {
      steps_.push_back({node->op == "exp", node->inputs[0]->id, node->outputs[0]->id});
    }
  }

  void run(jo::Context& ctx, const Buffers& inputs, const Buffers& outputs) override {
    std::fill(memory_.begin(), memory_.end(), nullptr);
    for (const Buffer& input : inputs) memory_[input.value.id] = input.data<float>();
    for (const Buffer& output : outputs) memory_[output.value.id] = output.data<float>();
    for (float*& data : memory_) data = data ? data : ctx.workspace<float>(size_);
    ctx.parallel_for(size_, 4096, [&](int64_t begin, int64_t end) {
      for (const Step& step : steps_) {
        const float* x = memory_[step.from];
        float* y = memory_[step.to];
        for (int64_t i = begin; i < end; ++i) y[i] = step.is_exp ? std::exp(x[i]) : std::log(x[i]);
      }
    });
  }

 private:
  struct Step {
    bool is_exp;
    int64_t from, to;
  };

  int64_t size_;
  std::vector<float*> memory_;
  std::vector<Step> steps_;
};

struct ExpLog : Strategy {
  bool review(Subgraph& subgraph) override {
    if (subgraph.options.get<bool>("reject")) return subgraph.reject("the option reject is set");
    // Connected elementwise nodes all have one size.
    subgraph.attrs.set("size", subgraph.outputs[0]->size());
    return true;
  }

  std::unique_ptr<Runner> build(const Subgraph& subgraph) override {
    return std::make_unique<ExpLogRunner>(subgraph);
  }
};

struct BySupport : ExpLog {
  bool supports(const Node& node) override { return is_exp_or_log(node); }
};

// Starts at an exp, and keeps only groups that are worth a call.
struct BySelector : ExpLog {
  bool seed(const Node& node) override { return node.op == "exp" && is_exp_or_log(node); }
  bool grow_input(const Nodes&, const Node&, const Node& producer) override {
    return is_exp_or_log(producer);
  }
  bool grow_output(const Nodes&, const Node&, const Node& user) override {
    return is_exp_or_log(user);
  }
  Nodes filter(const Nodes& group) override {
    return int64_t(group.size()) < graph->options.get<int64_t>("min_nodes") ? Nodes() : group;
  }
};

JO_BACKEND(exp_log, backend) { backend.option("reject", false).strategy("exp_log", BySupport{}); }

JO_BACKEND(exp_log_chains, backend) {
  backend.option("reject", false).option("min_nodes", 2).strategy("chain", BySelector{});
}
