// Back ends that exercise what the example does not: weights, state, dtypes, passes and faults.
#include <jax_ops/graph.h>

using namespace jo::graph;

static void fail_if(const Program& graph, const std::string& where) {
  if (graph.options.get<std::string>("fail") == where) throw std::runtime_error("no " + where);
}

// Runs select_n, and adds the number of earlier runs of its state times an option.
struct SelectRunner : Runner {
  const Subgraph& subgraph;
  int runs = 0;

  explicit SelectRunner(const Subgraph& subgraph) : subgraph(subgraph) {}

  void run(jo::Context&, const Buffers& in, const Buffers& out) override {
    fail_if(subgraph, "run");
    const float extra =
        subgraph.attrs.get<float>("first") + runs++ * subgraph.options.get<float>("per_run");
    for (int64_t i = 0; i < out[0].size(); ++i) {
      out[0].data<float>()[i] = in[1 + in[0].data<bool>()[i]].data<float>()[i] + extra;
    }
  }
};

struct Select : Strategy {
  bool supports(const Node& node) override {
    fail_if(*graph, "supports");
    return node.op == "select_n";
  }
  bool review(Subgraph& subgraph) override {
    fail_if(subgraph, "review");
    const Value& last = *subgraph.inputs.back();
    subgraph.attrs.set("first", last.is_constant ? subgraph.constant<float>(last)[0] : 0.0f);
    return true;
  }
  std::unique_ptr<Runner> build(const Subgraph& subgraph) override {
    fail_if(subgraph, "build");
    return std::make_unique<SelectRunner>(subgraph);
  }
};

// (x @ w) * c becomes x @ (w * c), and logistic becomes a call of jax.nn.relu.
static void fold_scale(Graph& graph) {
  fail_if(graph, "pass");
  for (const Node* node : graph.nodes) {
    if (node->op == "logistic") graph.replace(*node->outputs[0], graph.add("relu", node->inputs));
    const Node* dot = node->op == "mul" ? node->inputs[0]->node : nullptr;
    if (!dot || dot->op != "dot_general") continue;
    const Value& w = *dot->inputs[1];
    if (dot->param("dimension_numbers").ints(1) != Shape{0} || !w.is_constant) {
      graph.note(*dot, "no weight");
      continue;
    }
    const float *data = graph.constant<float>(w), scale = *graph.constant<float>(*node->inputs[1]);
    std::vector<float> scaled(data, data + w.size());
    for (float& element : scaled) element *= scale;
    const Value& weight = graph.weight(w.shape, scaled);
    if (graph.options.get<std::string>("fail") == "shape") graph.replace(*node->outputs[0], weight);
    graph.replace(*node->outputs[0], graph.add(*dot, {dot->inputs[0], &weight}));
  }
}

JO_BACKEND(tested_natively, backend) {
  backend.option("fail", "").option("per_run", 0.0);
  backend.pass("fold_scale", fold_scale).strategy("select", Select{});
}
