// Finds one item of every array of a call. Indexing each jo::Batch would repeat the divisions for
// each, which is more code and more work than the rest of a kernel.
#pragma once

#include <utility>

#include "../xla_ffi/kernels/rows/team.h"

namespace rows {

struct BatchShape {
  int rank;
  int64_t dims[JO_MAX_RANK];

  template <class V>
  explicit BatchShape(const jo::Batch<V>& array) : rank(array.batch_rank()), dims() {
    for (int axis = 0; axis < rank; ++axis) dims[axis] = array.batch_dim(axis);
  }
};

template <class Element>
struct Strided {
  Element* data;
  int64_t strides[JO_MAX_RANK];
};

// What a __global__ function takes for an argument of a kernel.
template <class Attribute>
Attribute strided(const Attribute& value) {
  return value;
}
template <class V>
Strided<typename V::Element> strided(const jo::Batch<V>& array) {
  Strided<typename V::Element> found{array.data(), {}};
  for (int axis = 0; axis < array.batch_rank(); ++axis) {
    found.strides[axis] = array.batch_stride(axis);
  }
  return found;
}
inline Strided<const bool> strided(const Where& where) {
  return where ? strided(*where) : Strided<const bool>{};
}

// Whether an argument lets packets be loaded whole, given that its rows are whole packets.
template <class Attribute>
bool is_aligned(const Attribute&) {
  return true;
}
template <class Element>
bool is_aligned(const Strided<Element>& array) {
  return reinterpret_cast<uintptr_t>(array.data) % 16 == 0;
}

template <class Attribute>
JO_FN int64_t stride_of(const Attribute&, int) {
  return 0;
}
template <class Element>
JO_FN int64_t stride_of(const Strided<Element>& array, int axis) {
  return array.strides[axis];
}

template <class Attribute>
JO_FN Attribute moved(const Attribute& value, int64_t) {
  return value;
}
template <class Element>
JO_FN Element* moved(const Strided<Element>& array, int64_t offset) {
  return array.data + offset;
}

// No object may keep a reference to an argument: nvcc would copy it to each thread's local memory.
template <size_t... K, class F, class... Args>
JO_FN void at_item(std::index_sequence<K...>, const BatchShape& shape, int64_t item, F f,
                   const Args&... args) {
  int64_t offsets[sizeof...(Args)] = {};
#pragma unroll 1
  for (int axis = shape.rank - 1; axis > 0; --axis) {
    const int64_t above = item / shape.dims[axis], steps = item - above * shape.dims[axis];
    ((offsets[K] += steps * stride_of(args, axis)), ...);
    item = above;
  }
  f(moved(args, offsets[K] + item * stride_of(args, 0))...);
}

// Calls f with a pointer to the item of each array, and with each attribute as it is.
template <class F, class... Args>
JO_FN void at_item(const BatchShape& shape, int64_t item, F f, const Args&... args) {
  at_item(std::index_sequence_for<Args...>(), shape, item, f, args...);
}

}  // namespace rows
