// Finds one item of every array of a call. Indexing each jo::Batch would repeat the divisions for
// each, which is more code and more work than the rest of a kernel.
#pragma once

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
struct Cursor {
  Attribute value;

  JO_FN explicit Cursor(Attribute value) : value(value) {}
  JO_FN void move(int, int64_t) {}
};
template <class Element>
struct Cursor<Strided<Element>> {
  Element* value;
  const Strided<Element>& array;

  JO_FN explicit Cursor(const Strided<Element>& array) : value(array.data), array(array) {}
  JO_FN void move(int axis, int64_t steps) { value += steps * array.strides[axis]; }
};

// Calls f with the value of each cursor at an item.
template <class F, class... Cursors>
JO_FN void at_item(const BatchShape& shape, int64_t item, F f, Cursors... cursors) {
#pragma unroll 1
  for (int axis = shape.rank - 1; axis > 0; --axis) {
    const int64_t above = item / shape.dims[axis];
    (cursors.move(axis, item - above * shape.dims[axis]), ...);
    item = above;
  }
  (cursors.move(0, item), ...);
  f(cursors.value...);
}

}  // namespace rows
