// How `.each`, `.cpu` and `.cuda` kernels see their arrays. All of these are cheap to copy, own
// nothing, and may be passed by value to a __global__ function.
#pragma once

#include "abi.h"
#include "atomic.h"
#include "config.h"
#include "half.h"
#include "lanes.h"

namespace jo {

// The rank of a view of `T[...]`.
inline constexpr int any_rank = -1;

namespace detail {

template <int Rank>
class Extents {
 public:
  Extents() = default;
  JO_FN Extents(const int64_t* shape, int rank) : rank_(rank), shape_() {
    for (int axis = 0; axis < this->rank(); ++axis) shape_[axis] = shape[axis];
  }

  JO_FN int rank() const { return Rank == any_rank ? rank_ : Rank; }
  // A negative axis counts from the end.
  JO_FN int64_t dim(int axis) const { return shape_[axis < 0 ? axis + rank() : axis]; }
  JO_FN int64_t size() const {
    int64_t n = 1;
    for (int axis = 0; axis < rank(); ++axis) n *= shape_[axis];
    return n;
  }

 protected:
  // A flat index, or jo::Lanes if the last of the indices is.
  template <class... Indices>
  JO_FN auto flatten(Indices... indices) const {
    static_assert(Rank == any_rank || sizeof...(Indices) == Rank, "give one index a dimension");
    return flatten_from(0, 0, indices...);
  }

  JO_FN auto row_extents() const {
    static_assert(Rank > 0, "row() needs a view of a fixed rank above 0");
    return Extents<Rank - 1>(shape_ + 1, Rank - 1);
  }

 private:
  JO_FN int64_t flatten_from(int, int64_t flat) const { return flat; }
  template <class Index, class... Rest>
  JO_FN auto flatten_from(int axis, int64_t flat, Index index, Rest... rest) const {
    if constexpr (is_lanes<Index>) {
      static_assert(sizeof...(Rest) == 0,
                    "a vector's lanes are adjacent in memory, so the index of jo::for_lanes or "
                    "jo::sum must be the last one");
      return index + flat * shape_[axis];
    } else {
      return flatten_from(axis + 1, flat * shape_[axis] + static_cast<int64_t>(index), rest...);
    }
  }

  int rank_;
  int64_t shape_[Rank == any_rank ? JO_MAX_RANK : Rank == 0 ? 1 : Rank];
};

// Maps the number of an item to its offset, in whatever unit the strides have.
struct Walk {
  int rank;
  int64_t shape[JO_MAX_RANK];
  int64_t strides[JO_MAX_RANK];

  Walk() = default;
  JO_FN Walk(const JoCall& call, const int64_t* steps) : rank(call.batch_rank) {
    strides[0] = 0;
    for (int axis = 0; axis < rank; ++axis) {
      shape[axis] = call.batch_shape[axis];
      strides[axis] = steps[axis];
    }
  }

  JO_FN int64_t size() const {
    int64_t n = 1;
    for (int axis = 0; axis < rank; ++axis) n *= shape[axis];
    return n;
  }

  JO_FN int64_t offset(int64_t item) const {
    int64_t total = 0;
    for (int axis = rank - 1; axis > 0; --axis) {
      total += item % shape[axis] * strides[axis];
      item /= shape[axis];
    }
    return total + item * strides[0];
  }
};

}  // namespace detail

// One item: contiguous and row-major. `*v` is a scalar, `v[i]` an element by flat index, and
// `v(i, j)` one by coordinates.
template <class T, int Rank>
class View : public detail::Extents<Rank> {
 public:
  using Element = T;

  View() = default;
  JO_FN View(T* data, const detail::Extents<Rank>& extents)
      : detail::Extents<Rank>(extents), data_(data) {}

  JO_FN T* data() const { return data_; }
  JO_FN T* begin() const { return data_; }
  JO_FN T* end() const { return data_ + this->size(); }
  JO_FN T& operator*() const { return *data_; }
  JO_FN T& operator[](int64_t i) const { return data_[i]; }
  template <class... Indices>
  JO_FN decltype(auto) operator()(Indices... indices) const {
    return (*this)[this->flatten(indices...)];
  }
  template <int N, bool Partial>
  JO_FN auto operator[](Lanes<N, Partial> at) const {
#if !defined(__CUDA_ARCH__)
    // A row is often passed over twice, and memory would idle in the second pass: fetch the next.
    if constexpr (Rank == 1 && !Partial) {
      const uint64_t bytes = this->size() * sizeof(T);
      const uint64_t next =
          reinterpret_cast<uint64_t>(data_ + at.start) + (bytes < 4096 ? bytes : 4096);
      __builtin_prefetch(reinterpret_cast<const void*>(next));
    }
#endif
    if constexpr (detail::is_same<T, const T>) {
      return at.load(data_);
    } else {
      return detail::LanesReference<T, N, Partial>(data_, at);
    }
  }

  // Slice `i` of the first dimension.
  JO_FN auto row(int64_t i) const {
    const auto extents = this->row_extents();
    return View<T, Rank - 1>(data_ + i * extents.size(), extents);
  }

 private:
  T* data_;
};

// An argument.
template <class T, int Rank = 0>
using In = View<const T, Rank>;

// A result. It arrives uninitialised, unless the schema fills it.
template <class T, int Rank = 0>
using Out = View<T, Rank>;

// A `mut` argument.
template <class T, int Rank = 0>
struct Mut : View<T, Rank> {
  using View<T, Rank>::View;
};

// An argument that the kernel may overwrite.
template <class T, int Rank = 0>
struct Consumed : View<T, Rank> {
  using View<T, Rank>::View;
};

// A matrix that is stored by columns. V is a jo::In, Out, Mut or Consumed of rank 2.
template <class V>
class ColumnMajor : public detail::Extents<2> {
 public:
  using Element = typename V::Element;

  ColumnMajor() = default;
  JO_FN ColumnMajor(Element* data, const detail::Extents<2>& extents)
      : detail::Extents<2>(extents), data_(data) {}

  JO_FN Element* data() const { return data_; }
  JO_FN Element& operator()(int64_t i, int64_t j) const { return data_[i + j * dim(0)]; }

 private:
  Element* data_;
};

// Memory that one item of an `.each` kernel has to itself, sized by `.scratch("2 * n")`.
template <class T>
struct Scratch : View<T, 1> {
  using View<T, 1>::View;
};

// A `like` result, to which each item adds its share with `+=`. It starts at zero and holds half
// types as float. On a GPU the add is atomic where items share it. Threads that a `.cpu` kernel
// starts must not add to one element at once.
template <class T, int Rank = 0>
class Acc : public detail::Extents<Rank> {
 public:
  using Element = Compute<T>;

  struct Adder {
    Element* const target;  // Constant, so that `a[i] = b[j]` does not compile.
    bool shared;

    JO_FN void operator+=(Element value) const {
#if defined(__CUDA_ARCH__)
      if (shared) return atomic_add(target, value);
#endif
      *target += value;
    }
    JO_FN void operator-=(Element value) const { *this += -value; }
    JO_FN void operator=(Element) const { refuse(); }
  };

  template <int N, bool Partial>
  struct LanesAdder {
    Element* const data;
    Lanes<N, Partial> at;

    JO_FN void operator+=(Vec<Element, N> value) const { at.store(data, at.load(data) + value); }
    JO_FN void operator-=(Vec<Element, N> value) const { at.store(data, at.load(data) - value); }
    JO_FN void operator=(Vec<Element, N>) const { refuse(); }
  };

  Acc() = default;
  JO_FN Acc(Element* data, const detail::Extents<Rank>& extents, bool shared)
      : detail::Extents<Rank>(extents), data_(data), shared_(shared) {}

  JO_FN Element* data() const { return data_; }
  // Whether other items add to the same memory.
  JO_FN bool shared() const { return shared_; }
  JO_FN Adder operator*() const { return {data_, shared_}; }
  JO_FN Adder operator[](int64_t i) const { return {data_ + i, shared_}; }
  template <class... Indices>
  JO_FN auto operator()(Indices... indices) const {
    return (*this)[this->flatten(indices...)];
  }
  template <int N, bool Partial>
  JO_FN LanesAdder<N, Partial> operator[](Lanes<N, Partial> at) const {
    return {data_, at};
  }

  // Slice `i` of the first dimension.
  JO_FN auto row(int64_t i) const {
    const auto extents = this->row_extents();
    return Acc<T, Rank - 1>(data_ + i * extents.size(), extents, shared_);
  }

 private:
  JO_FN static void refuse() {
    static_assert(detail::never<T>,
                  "items may share a jo::Acc, so it takes only += and -=. It starts at zero");
  }

  Element* data_;
  bool shared_;
};

namespace detail {

template <class V>
inline constexpr bool is_acc = false;
template <class T, int Rank>
inline constexpr bool is_acc<Acc<T, Rank>> = true;

template <int Rank>
Extents<Rank> extents_of(const Extents<Rank>&);

}  // namespace detail

// All the items of an array, for `.cpu` and `.cuda`. Every array of a call has the same count(),
// and item `i` of each belongs with item `i` of the others, whatever was broadcast.
template <class V>
class Batch {
  using Extents = decltype(detail::extents_of(V()));

 public:
  using Element = typename V::Element;

  Batch() = default;
  JO_FN Batch(const JoCall& call, const JoArray& array)
      : data_(static_cast<char*>(array.data)),
        extents_(array.shape, array.rank),
        walk_(call, array.strides),
        broadcast_(false) {
    for (int axis = 0; axis < walk_.rank; ++axis) broadcast_ |= walk_.strides[axis] == 0;
  }

  JO_FN int64_t count() const { return walk_.size(); }
  JO_FN V operator[](int64_t item) const {
    auto* data = reinterpret_cast<Element*>(data_ + walk_.offset(item));
    if constexpr (detail::is_acc<V>) {
      return V(data, extents_, broadcast_);
    } else {
      return V(data, extents_);
    }
  }

  // The shape of one item.
  JO_FN int rank() const { return extents_.rank(); }
  JO_FN int64_t dim(int axis) const { return extents_.dim(axis); }
  JO_FN int64_t item_size() const { return extents_.size(); }

  // The raw layout. Strides are in elements, and 0 where the array is broadcast.
  JO_FN Element* data() const { return reinterpret_cast<Element*>(data_); }
  JO_FN int batch_rank() const { return walk_.rank; }
  JO_FN int64_t batch_dim(int axis) const { return walk_.shape[axis]; }
  JO_FN int64_t batch_stride(int axis) const {
    return walk_.strides[axis] / int64_t(sizeof(Element));
  }
  // The items come in runs of this many that are one array, because it is broadcast.
  JO_FN int64_t repeats() const {
    int64_t n = 1;
    for (int axis = walk_.rank - 1; axis >= 0 && !walk_.strides[axis]; --axis)
      n *= walk_.shape[axis];
    return n;
  }
  // Whether item `i` starts at data() + i * item_size().
  JO_FN bool contiguous() const { return !broadcast_; }

 private:
  char* data_;
  Extents extents_;
  detail::Walk walk_;
  bool broadcast_;
};

// An array or an attribute that the schema marks `| None`. Test it before use.
template <class T>
class Optional {
 public:
  JO_FN Optional() : value_(), present_(false) {}
  JO_FN Optional(const T& value) : value_(value), present_(true) {}

  JO_FN explicit operator bool() const { return present_; }
  JO_FN const T& operator*() const { return value_; }
  JO_FN const T* operator->() const { return &value_; }
  JO_FN T value_or(const T& other) const { return present_ ? value_ : other; }
  template <class Index>
  JO_FN decltype(auto) operator[](Index i) const {
    return value_[i];
  }

 private:
  T value_;
  bool present_;
};

// A list attribute, or a list of jo::Batch. For a `.cuda` kernel it lies in host memory.
template <class T, class = void>
class List {
 public:
  List() = default;
  JO_FN List(const T* data, int64_t size) : data_(data), size_(size) {}

  JO_FN int64_t size() const { return size_; }
  JO_FN const T& operator[](int64_t k) const { return data_[k]; }
  JO_FN const T* begin() const { return data_; }
  JO_FN const T* end() const { return data_ + size_; }

 private:
  const T* data_;
  int64_t size_;
};

// A list of arrays as one item of an `.each` kernel sees it.
template <class V>
class List<V, decltype(void(detail::extents_of(V())))> {
 public:
  List() = default;
  JO_FN List(List<Batch<V>> batches, int64_t item) : batches_(batches), item_(item) {}

  JO_FN int64_t size() const { return batches_.size(); }
  JO_FN V operator[](int64_t k) const { return batches_[k][item_]; }

  struct Iterator {
    const Batch<V>* batch;
    int64_t item;

    JO_FN V operator*() const { return (*batch)[item]; }
    JO_FN Iterator& operator++() { return ++batch, *this; }
    JO_FN bool operator==(const Iterator& other) const { return batch == other.batch; }
    JO_FN bool operator!=(const Iterator& other) const { return batch != other.batch; }
  };
  JO_FN Iterator begin() const { return {batches_.begin(), item_}; }
  JO_FN Iterator end() const { return {batches_.end(), item_}; }

 private:
  List<Batch<V>> batches_;
  int64_t item_;
};

}  // namespace jo
