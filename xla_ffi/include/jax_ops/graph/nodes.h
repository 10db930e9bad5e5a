// The graph that a back end sees.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "../dtype.h"
#include "exchange.h"

namespace jo::graph {

using Shape = std::vector<int64_t>;
struct Node;

namespace detail {
class Declaration;
}

// Options or attributes, by name.
class Settings {
 public:
  // T is bool, an integer, a float or std::string.
  template <class T>
  T get(const std::string& name) const {
    const auto found = items_.find(name);
    if (found == items_.end()) detail::raise("no option or attribute is named '", name, "'");
    if constexpr (jo::detail::is_same<T, std::string>) {
      return found->second;
    } else if constexpr (jo::detail::is_float<T>) {
      return T(detail::to_number(found->second));
    } else {
      if (found->second.find_first_not_of("-0123456789") != std::string::npos) {
        detail::raise("'", name, "' is ", found->second, ", which is no bool or integer");
      }
      return T(std::stoll(found->second));
    }
  }
  template <class T>
  void set(const std::string& name, const T& value) {
    items_[name] = detail::to_text(value);
  }
  bool has(const std::string& name) const { return items_.count(name) > 0; }

 private:
  friend class detail::Declaration;

  std::map<std::string, std::string> items_;
};

struct Value {
  int64_t id;   // Below Program::num_values().
  DType dtype;  // DType() for what C++ cannot be given, such as a PRNG key.
  Shape shape;
  bool is_constant;            // It depends on weights and literals alone.
  const Node* node = nullptr;  // Its producer, if that is in the graph.
  std::vector<const Node*> users;

  int64_t size() const {
    int64_t n = 1;
    for (int64_t dim : shape) n *= dim;
    return n;
  }
};

using Values = std::vector<const Value*>;

// A parameter of a JAX primitive.
struct Param {
  std::string text;
  // One list for a number or a tuple of them. Nested tuples, such as dot_general's
  // dimension_numbers, give one for each innermost tuple.
  std::vector<std::vector<double>> lists;

  Shape ints(size_t k = 0) const {
    if (k >= lists.size()) detail::raise("the parameter ", text, " has no list ", k, " of numbers");
    return Shape(lists[k].begin(), lists[k].end());
  }
};

struct Node {
  int64_t id;      // Its place in Graph::nodes.
  std::string op;  // The name of the JAX primitive.
  bool has_effects;
  Values inputs, outputs;
  std::map<std::string, Param> params;

  const Param& param(const std::string& name) const {
    const auto found = params.find(name);
    if (found == params.end()) detail::raise(op, " has no parameter '", name, "'");
    return found->second;
  }
};

using Nodes = std::vector<const Node*>;

// What a whole graph and a subgraph have in common.
class Program {
 public:
  Nodes nodes;  // Each comes after those that it depends on.
  Values inputs, outputs;
  Settings options;

  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  int64_t num_values() const { return values_.size(); }

  // The elements of a constant, row-major, until the selection, review or pass returns.
  template <class T>
  const T* constant(const Value& value) const {
    if (!value.is_constant) detail::raise("constant() was given a value that is no constant");
    if (value.dtype != dtype_of<T>) detail::raise("constant<T>() was given another dtype than T");
    return static_cast<const T*>(host_.send(detail::Message("constant", value.id)));
  }

 protected:
  Program(detail::Reader& reader, detail::Host host) : host_(host) {
    reader.list([&] { return read_value(reader); });
    nodes = reader.list([&] { return read_node(reader); });
    inputs = read_ids(reader);
    outputs = read_ids(reader);
    read_settings(reader, options);
  }

  const Value* read_value(detail::Reader& reader) {
    Value& value = values_.emplace_back();
    value.id = num_values() - 1;
    value.dtype = DType(reader.integer());
    value.is_constant = reader.integer();
    value.shape = reader.list([&] { return reader.integer(); });
    return &value;
  }

  static void read_settings(detail::Reader& reader, Settings& settings) {
    for (int64_t count = reader.integer(); count > 0; --count) {
      const std::string name = reader.word();
      settings.set(name, reader.word());
    }
  }

  detail::Host host_;

 private:
  Values read_ids(detail::Reader& reader) {
    return reader.list([&]() -> const Value* { return &values_.at(reader.integer()); });
  }

  const Node* read_node(detail::Reader& reader) {
    Node& node = nodes_.emplace_back();
    node.id = nodes_.size() - 1;
    node.op = reader.word();
    node.has_effects = reader.integer();
    node.inputs = read_ids(reader);
    node.outputs = read_ids(reader);
    for (const Value* input : node.inputs) {
      Nodes& users = values_[input->id].users;
      if (users.empty() || users.back() != &node) users.push_back(&node);
    }
    for (const Value* output : node.outputs) values_[output->id].node = &node;
    auto numbers = [&] { return reader.list([&] { return detail::to_number(reader.word()); }); };
    for (int64_t count = reader.integer(); count > 0; --count) {
      Param& param = node.params[reader.word()];
      param.text = reader.word();
      param.lists = reader.list(numbers);
    }
    return &node;
  }

  // Deques, so that pointers to their items stay valid.
  std::deque<Value> values_;
  std::deque<Node> nodes_;
};

// Nodes that can run as one op. Its inputs are all that they read, weights and literals too.
class Subgraph : public Program {
 public:
  Settings attrs;  // For the review to fill, and `build` to read.

  // Returns false, for a review to return, and keeps the reason for `explain`.
  bool reject(const std::string& reason) {
    reason_ = reason;
    return false;
  }

 private:
  friend class detail::Declaration;

  Subgraph(detail::Reader& reader, detail::Host host) : Program(reader, host) {
    read_settings(reader, attrs);
  }

  std::string reason_ = "the review rejected it";
};

// What a pass edits. Its nodes go on showing the graph as the pass found it.
class Graph : public Program {
 public:
  // Adds a weight, which reaches the executable as an argument. The data are copied.
  template <class T>
  const Value& weight(const Shape& shape, const std::vector<T>& data) {
    Value probe{};
    probe.shape = shape;
    if (probe.size() != int64_t(data.size())) {
      detail::raise("weight() was given ", data.size(), " elements for a shape of ", probe.size());
    }
    return added(detail::Message("weight", int32_t(dtype_of<T>), shape), data.data());
  }

  // Adds the nodes of a function of jax.numpy, jax.lax or jax.nn that takes arrays alone.
  const Value& add(const std::string& function, const Values& operands) {
    return added(detail::Message("add", function, ids(operands)));
  }
  // Adds a node with the primitive and the parameters of `model`, which has one result.
  const Value& add(const Node& model, const Values& operands) {
    return added(detail::Message("repeat", model.id, ids(operands)));
  }
  const Value& cast(const Value& value, DType dtype) {
    return added(detail::Message("cast", value.id, int32_t(dtype)));
  }

  // Makes all that read `old` read `with`, except the added nodes that make `with`.
  void replace(const Value& old, const Value& with) {
    host_.send(detail::Message("replace", old.id, with.id));
  }
  // Changes one input of one node.
  void set_input(const Node& node, int64_t position, const Value& value) {
    host_.send(detail::Message("set_input", node.id, position, value.id));
  }
  // Records for `explain` why a node was left alone.
  void note(const Node& node, const std::string& reason) {
    host_.send(detail::Message("note", node.id, reason));
  }

 private:
  friend class detail::Declaration;

  Graph(detail::Reader& reader, detail::Host host) : Program(reader, host) {}

  const Value& added(const detail::Message& message, const void* data = nullptr) {
    detail::Reader reply = host_.ask(message, data);
    return *read_value(reply);
  }

  static std::vector<int64_t> ids(const Values& values) {
    std::vector<int64_t> found;
    for (const Value* value : values) found.push_back(value->id);
    return found;
  }
};

}  // namespace jo::graph
