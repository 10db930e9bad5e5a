// What a shape function sees. It runs at trace time, once for each signature, and says what the
// schema cannot: a constraint (with JO_CHECK), a size, or a result's shape, count or absence.
#pragma once

#include <string>
#include <vector>

#include "abi.h"
#include "check.h"
#include "detail/attributes.h"

namespace jo {

class Shapes {
 public:
  using Shape = std::vector<int64_t>;

  explicit Shapes(const JoCall& call) : call_(call) {}

  // A size that the arguments give, such as "n".
  int64_t size(const std::string& name) const { return get<int64_t>("size", name); }
  // An attribute, as any type that a kernel could take it as.
  template <class T>
  T attr(const std::string& name) const {
    return get<T>("attribute", name);
  }
  // How many arrays an argument has: 0 if it is absent, and a list's length.
  int64_t count(const std::string& argument) const { return get<int64_t>("argument", argument); }
  // The core shape of an argument, or of array `k` of a list.
  Shape shape(const std::string& argument, int64_t k = 0) const {
    return get<Shape>("array", argument + "[" + std::to_string(k) + "]");
  }

  // Gives a size that only results have.
  void set_size(const std::string& name, int64_t size) { emit("size " + name, &size, 1); }
  // Gives the length of a list result; 0 leaves an optional result out.
  void set_count(const std::string& result, int64_t count) { emit("count " + result, &count, 1); }
  // Gives the shape of a `T[...]` result. For a list, each call adds one array.
  void add_shape(const std::string& result, const Shape& shape) {
    emit("shape " + result, shape.data(), shape.size());
  }

 private:
  template <class T>
  T get(const char* what, const std::string& name) const {
    const JoValue* value = call_.host->lookup(&call_, (what + (" " + name)).c_str());
    if (!value) detail::raise("the shape function asked for the unknown ", what, " '", name, "'");
    if (!detail::can_read<T>(*value)) {
      detail::raise("the shape function reads the ", what, " '", name, "' as the wrong type");
    }
    return detail::Attribute<T>::read({call_, false}, *value);
  }

  void emit(const std::string& name, const int64_t* data, int64_t count) {
    JoValue value{JO_VALUE_INT, count, data};
    call_.host->emit(&call_, name.c_str(), &value);
  }

  const JoCall& call_;
};

}  // namespace jo
