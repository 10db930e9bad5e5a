// How kernels see sparse matrices. Like the dense views, these own nothing and may be passed by
// value to a __global__ function. T is the dtype of the values, and I that of the indices.
#pragma once

#include "../check.h"
#include "../views.h"

namespace jo {

// Row i holds the entries [indptr[i], indptr[i + 1]), and entry e lies in column indices[e]. A row
// may list its columns in any order, and entries in one place add up.
template <class T, class I>
struct CsrView {
  View<T, 1> data;
  View<I, 1> indices, indptr;
  detail::Extents<2> shape;

  JO_FN int64_t dim(int axis) const { return shape.dim(axis); }
  JO_FN int64_t capacity() const { return indices.size(); }
  // How many entries are in use. The rest of `data` and `indices` is padding, of any value.
  JO_FN int64_t count() const { return indptr[dim(0)]; }
};

// Row indices[e] of the matrix is data.row(e), for e below count(). Rows may come in any order,
// and those of one index add up.
template <class T, class I>
struct RowsView {
  View<T, 2> data;
  View<I, 1> indices;
  View<I, 1> used;  // Holds count(), for code that cannot read the device's memory.
  detail::Extents<2> shape;

  JO_FN int64_t dim(int axis) const { return shape.dim(axis); }
  JO_FN int64_t capacity() const { return indices.size(); }
  JO_FN int64_t count() const { return used[0]; }
};

// Arguments. Their structure has been checked when the kernel starts.
template <class T, class I = int32_t>
using CsrIn = CsrView<const T, const I>;
template <class T, class I = int32_t>
using RowsIn = RowsView<const T, const I>;

namespace detail {

#if defined(__CUDACC__)
// JO_CHECK passes no numbers from a GPU, so they are written into the text here.
struct DeviceText {
  char text[128];
  int size = 0;

  __device__ DeviceText& operator<<(const char* part) {
    while ((text[size] = *part++)) ++size;
    return *this;
  }
  __device__ DeviceText& operator<<(int64_t number) {
    if (number < 0) *this << "-";
    const uint64_t magnitude = number < 0 ? 0 - uint64_t(number) : uint64_t(number);
    uint64_t unit = 1;
    while (magnitude / unit >= 10) unit *= 10;
    for (; unit; unit /= 10) text[size++] = char('0' + magnitude / unit % 10);
    text[size] = 0;
    return *this;
  }
};
#endif

JO_FN void require_capacity(int64_t count, int64_t capacity) {
  const char *needs = "the sparse result needs a capacity of ", *has = ", but has ";
#if defined(__CUDA_ARCH__)
  JO_CHECK(0 <= count && count <= capacity,
           (DeviceText() << needs << count << has << capacity).text);
#else
  JO_CHECK(0 <= count && count <= capacity, needs, count, has, capacity);
#endif
}

}  // namespace detail

// A result. It starts as an empty matrix whose arrays are all zero.
template <class T, class I = int32_t>
class CsrOut {
 public:
  JO_FN CsrOut(const CsrView<T, I>& view) : view_(view) {}

  JO_FN int64_t dim(int axis) const { return view_.dim(axis); }
  JO_FN int64_t capacity() const { return view_.capacity(); }
  // The arrays to write `count` entries and all of indptr to. Fails the call if they do not fit.
  JO_FN CsrView<T, I> reserve(int64_t count) const {
    detail::require_capacity(count, capacity());
    return view_;
  }

 private:
  CsrView<T, I> view_;
};

template <class T, class I = int32_t>
class RowsOut {
 public:
  JO_FN RowsOut(const RowsView<T, I>& view) : view_(view) {}

  JO_FN int64_t dim(int axis) const { return view_.dim(axis); }
  JO_FN int64_t capacity() const { return view_.capacity(); }
  // Sets the count, and returns the arrays to write that many rows to. Fails the call if they do
  // not fit. In a `.cuda` kernel, call it from device code.
  JO_FN RowsView<T, I> reserve(int64_t count) const {
    detail::require_capacity(count, capacity());
    view_.used[0] = I(count);
    return view_;
  }

 private:
  RowsView<T, I> view_;
};

namespace detail {

// V is what a kernel sees of one item, and Parts the CsrView or RowsView that it is made from.
template <class V, class Parts, class T, class I, int Rank>
struct SparseBatch {
  Batch<View<T, Rank>> data;
  Batch<View<I, 1>> indices, ends;
  Extents<2> shape;

  JO_FN int64_t count() const { return data.count(); }
  JO_FN int64_t dim(int axis) const { return shape.dim(axis); }
  JO_FN int64_t capacity() const { return indices.dim(0); }
  JO_FN V operator[](int64_t item) const {
    return Parts{data[item], indices[item], ends[item], shape};
  }
};

}  // namespace detail

// For `.cpu` and `.cuda`. Here count() is the number of items, as for a dense array.
template <class T, class I>
class Batch<CsrIn<T, I>>
    : public detail::SparseBatch<CsrIn<T, I>, CsrIn<T, I>, const T, const I, 1> {};
template <class T, class I>
class Batch<RowsIn<T, I>>
    : public detail::SparseBatch<RowsIn<T, I>, RowsIn<T, I>, const T, const I, 2> {};
template <class T, class I>
class Batch<CsrOut<T, I>> : public detail::SparseBatch<CsrOut<T, I>, CsrView<T, I>, T, I, 1> {};
template <class T, class I>
class Batch<RowsOut<T, I>> : public detail::SparseBatch<RowsOut<T, I>, RowsView<T, I>, T, I, 2> {};

}  // namespace jo
