// How a back end chooses nodes and runs them.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "nodes.h"

namespace jo::graph {

// An input or an output of a running subgraph: contiguous and row-major.
struct Buffer {
  const Value& value;
  void* address;

  template <class T>
  T* data() const {
    if (value.dtype != dtype_of<jo::detail::Plain<T>>) {
      detail::raise("data<T>() was called on a buffer of another dtype than T");
    }
    return static_cast<T*>(address);
  }
  int64_t size() const { return value.size(); }
};

using Buffers = std::vector<Buffer>;

// The state of one subgraph's op. It is made at the first run and destroyed with the executable,
// and one call holds it at a time. It must leave the inputs as they are, and fill every output.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual void run(Context& ctx, const Buffers& inputs, const Buffers& outputs) = 0;
};

// Override `build`, and either `supports` or the selector's methods: `seed`, `grow_input`,
// `grow_output` and `filter`. An object serves one selection, review or build. A group that would
// make a cycle is split before its review, and nodes that have effects are never offered.
class Strategy {
 public:
  virtual ~Strategy() = default;

  // Connected nodes that pass this test make a group.
  virtual bool supports(const Node&) { return false; }

  // Whether a group starts at this node.
  virtual bool seed(const Node& node) { return supports(node); }
  // Whether the producer of an input of a node of the group joins it.
  virtual bool grow_input(const Nodes& /*group*/, const Node& /*node*/, const Node& producer) {
    return supports(producer);
  }
  // Whether a user of a result of a node of the group joins it.
  virtual bool grow_output(const Nodes& /*group*/, const Node& /*node*/, const Node& user) {
    return supports(user);
  }
  // The nodes to keep. If there are none, no node of the group seeds another.
  virtual Nodes filter(const Nodes& group) { return group; }

  // Accepts or rejects a candidate, and may fill its `attrs`.
  virtual bool review(Subgraph&) { return true; }

  // The subgraph outlives the runner.
  virtual std::unique_ptr<Runner> build(const Subgraph& subgraph) = 0;

  // The graph that nodes are being chosen from, or the subgraph, with its options and constants.
  const Program* graph = nullptr;
};

namespace detail {

class Selection {
 public:
  Selection(Strategy& strategy, const Program& graph)
      : strategy_(strategy), graph_(graph), marks_(graph.nodes.size()) {
    for (const Node* node : graph.nodes) marks_[node->id].taken = node->has_effects;
  }

  void send(Host host) {
    for (const Node* first : graph_.nodes) {
      if (marks_[first->id].taken || marks_[first->id].barren || !strategy_.seed(*first)) continue;
      const Nodes group = grow(first), kept = strategy_.filter(group);
      Message message("group");
      for (const Node* node : kept) {
        if (!node || marks_.at(node->id).seed != first) {
          raise("filter returned a node that is not in its group");
        }
        marks_[node->id].taken = true;
        message.add(node->id);
      }
      for (const Node* node : group) marks_[node->id].barren |= kept.empty();
      host.send(kept.empty() ? Message("note", first->id, "the selector's filter kept no node")
                             : message);
    }
  }

 private:
  struct Mark {
    bool taken = false, barren = false;
    const Node* seed = nullptr;  // Of the last group that it was in.
  };

  Nodes grow(const Node* first) {
    Nodes group;
    auto join = [&](const Node* node) {
      marks_[node->id].seed = first;
      group.push_back(node);
    };
    auto is_free = [&](const Node* node) {
      return node && !marks_[node->id].taken && marks_[node->id].seed != first;
    };
    join(first);
    for (size_t k = 0; k < group.size(); ++k) {
      const Node& node = *group[k];
      for (const Value* input : node.inputs) {
        const Node* producer = input->node;
        if (is_free(producer) && strategy_.grow_input(group, node, *producer)) join(producer);
      }
      for (const Value* output : node.outputs) {
        for (const Node* user : output->users) {
          if (is_free(user) && strategy_.grow_output(group, node, *user)) join(user);
        }
      }
    }
    std::sort(group.begin(), group.end(), [](auto* a, auto* b) { return a->id < b->id; });
    return group;
  }

  Strategy& strategy_;
  const Program& graph_;
  std::vector<Mark> marks_;
};

}  // namespace detail
}  // namespace jo::graph
