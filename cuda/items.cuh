// Finds one item of every array of a call. Indexing each jo::Batch would repeat the divisions for
// each, which is more code and more work than the rest of a kernel.
#pragma once

#include <type_traits>
#include <utility>

#include "../xla_ffi/kernels/rows/team.h"

namespace rows {

// What a __global__ function takes for an argument of a kernel: an array as a pointer.
template <class Attribute>
Attribute plain(const Attribute& value) {
  return value;
}
template <class V>
auto plain(const jo::Batch<V>& array) {
  return array.data();
}
inline const bool* plain(const Where& where) { return where ? where->data() : nullptr; }

template <class Arg>
using Plain = decltype(plain(std::declval<Arg>()));

// Whether an argument lets packets be loaded whole, given that its rows are whole packets.
template <class Arg>
bool is_aligned(const Arg& arg) {
  if constexpr (std::is_pointer_v<Plain<Arg>>) {
    return reinterpret_cast<uintptr_t>(plain(arg)) % 16 == 0;
  } else {
    return true;
  }
}

// The batch shape, and the strides of N arguments. Take it as a `const __grid_constant__`, or each
// thread copies it to local memory.
template <int N>
class Layout {
 public:
  template <class V, class... Rest>
  explicit Layout(const jo::Batch<V>& first, const Rest&... rest) : rank_(first.batch_rank()) {
    for (int axis = 0; axis < rank_; ++axis) {
      axes_[axis] = {first.batch_dim(axis), {stride(first, axis), stride(rest, axis)...}};
    }
  }

  // Calls f with each pointer moved to an item, and with each attribute as it is.
  template <class F, class... Args>
  JO_FN void at(int64_t item, F f, Args... args) const {
    visit(std::index_sequence_for<Args...>(), item, f, args...);
  }

 private:
  template <class Attribute>
  static int64_t stride(const Attribute&, int) {
    return 0;
  }
  template <class V>
  static int64_t stride(const jo::Batch<V>& array, int axis) {
    return array.batch_stride(axis);
  }
  static int64_t stride(const Where& where, int axis) { return where ? stride(*where, axis) : 0; }

  template <class Arg>
  JO_FN static void move(Arg& arg, int64_t offset) {
    if constexpr (std::is_pointer_v<Arg>) arg += offset;
  }

  template <size_t... K, class F, class... Args>
  JO_FN void visit(std::index_sequence<K...>, int64_t item, F f, Args... args) const {
#pragma unroll 1
    for (int axis = rank_ - 1; axis > 0; --axis) {
      const int64_t above = item / axes_[axis].size, steps = item - above * axes_[axis].size;
      (move(args, steps * axes_[axis].strides[K]), ...);
      item = above;
    }
    (move(args, item * axes_[0].strides[K]), ...);
    f(args...);
  }

  int rank_;
  struct {
    int64_t size, strides[N];
  } axes_[JO_MAX_RANK] = {};
};

}  // namespace rows
