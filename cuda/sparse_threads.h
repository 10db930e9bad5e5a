// The work of one CUDA thread in each sparse kernel. The structures have been checked.
//
// Work is either `work(at)` for each `at` below size(), or size() sums, of which each of `lanes`
// threads computes a share().
#pragma once

#include <jax_ops/detail/long_sum.h>
#include <jax_ops/sparse/structure.h>

namespace sparse {

using jo::detail::long_sum;
using jo::detail::Structure;
using jo::detail::Structures;

template <class T, int Rank>
using Ins = jo::Batch<jo::In<T, Rank>>;
template <class T, int Rank>
using Outs = jo::Batch<jo::Out<T, Rank>>;

// The row of a CSR matrix that holds entry e, which is below its count.
template <class I>
JO_FN int64_t row_of(const Structure<I>& a, int64_t e) {
  int64_t low = 0, high = a.ends.size() - 1;  // ends[low] <= e < ends[high]
  while (high - low > 1) {
    const int64_t middle = low + (high - low) / 2;
    (a.ends[middle] <= e ? low : high) = middle;
  }
  return low;
}

// One sum for each element of y = a x.
template <class T, class I>
struct ProductSums {
  using Sum = T;
  Structures<I> matrices;
  Ins<T, 1> data;
  Ins<T, 2> x;
  Outs<T, 2> y;

  JO_FN int64_t size() const { return y.count() * y.item_size(); }
  JO_FN T share(int64_t at, int lane, int lanes) const {
    const int64_t item = at / y.item_size(), row = at % y.item_size() / y.dim(1);
    const int64_t column = at % y.dim(1);
    const auto a = matrices[item];
    const auto values = data[item];
    const auto dense = x[item];
    return long_sum<T>(int64_t(a.ends[row]) + lane, a.ends[row + 1], lanes,
                       [&](int64_t e) { return values[e] * dense(a.indices[e], column); });
  }
  JO_FN void store(int64_t at, T sum) const { y.data()[at] = sum; }
};

// One term of y = a^T x for each entry and column, so long rows cost no more than short ones.
template <class T, class I>
struct TransposedTerms {
  Structures<I> matrices;
  Ins<T, 1> data;
  Ins<T, 2> x;
  Outs<T, 2> y;

  JO_FN int64_t size() const { return y.count() * data.dim(0) * y.dim(1); }
  JO_FN void operator()(int64_t at) const {
    const int64_t column = at % y.dim(1), entry = at / y.dim(1);
    const int64_t item = entry / data.dim(0), e = entry % data.dim(0);
    const auto a = matrices[item];
    if (e >= a.count()) return;
    jo::atomic_add(&y[item](a.indices[e], column), data[item][e] * x[item](row_of(a, e), column));
  }
};

// One sum for each entry: an element of u v^T.
template <class T, class I>
struct SampledSums {
  using Sum = T;
  Structures<I> matrices;
  Ins<T, 2> u, v;
  Outs<T, 1> out;

  JO_FN int64_t size() const { return out.count() * out.dim(0); }
  JO_FN T share(int64_t at, int lane, int lanes) const {
    const int64_t item = at / out.dim(0), e = at % out.dim(0);
    const auto a = matrices[item];
    if (e >= a.count()) return 0;
    const auto left = u[item].row(row_of(a, e)), right = v[item].row(a.indices[e]);
    return long_sum<T>(lane, left.size(), lanes, [&](int64_t j) { return left[j] * right[j]; });
  }
  JO_FN void store(int64_t at, T sum) const { out.data()[at] = sum; }
};

// The row of each entry of either format, and for padding the number of rows.
template <class I>
struct RowsOfEntries {
  Structures<I> matrices;
  Outs<I, 1> out;

  JO_FN int64_t size() const { return out.count() * out.dim(0); }
  JO_FN void operator()(int64_t at) const {
    const auto a = matrices[at / out.dim(0)];
    const int64_t e = at % out.dim(0), rows = a.compressed ? a.ends.size() - 1 : a.bound;
    out.data()[at] = I(e >= a.count() ? rows : a.compressed ? row_of(a, e) : a.indices[e]);
  }
};

// A step of updates.h on each element of the gradient's rows.
template <class Step, class C>
struct UpdatedElements {
  Step steps;
  Ins<C, 2> rows;
  Ins<int32_t, 1> indices;

  JO_FN int64_t size() const { return rows.count() * rows.item_size(); }
  JO_FN void operator()(int64_t at) const {
    const int64_t n = rows.dim(1), item = at / rows.item_size(), within = at % rows.item_size();
    const int64_t row = indices[item][within / n];
    if (row < 0 || row >= steps.table.dim(0)) return;
    steps.at(item)(row * n + within % n, rows[item][within]);
  }
};

}  // namespace sparse
