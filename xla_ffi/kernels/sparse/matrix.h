// One CSR matrix as the CPU kernels see it, and how its rows are shared among threads.
#pragma once

#include <jax_ops/detail/long_sum.h>
#include <jax_ops/simd.h>
#include <jax_ops/sparse/structure.h>

#include <algorithm>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace sparse {

// How many entries a kernel takes at a time, whatever their rows, and how far ahead it fetches.
constexpr int64_t kBlock = 1024;
// A plain loop adds up so many terms. Where they are all equal, that loses 1e-5 in float32.
constexpr int64_t kMostPlainTerms = 1024;

// Its indptr is sound. Each kernel checks the indices as it reaches them, while they are in cache.
template <class I>
struct Pattern {
  explicit Pattern(const jo::detail::Structure<I>& checked)
      : structure(checked),
        indices(checked.indices.data()),
        indptr(checked.ends.data()),
        rows(checked.ends.size() - 1),
        columns(checked.bound),
        count(checked.count()) {}

  void check_rows(int64_t begin, int64_t end) const {
    structure.check_indices(indptr[begin], indptr[end]);
  }

  // A row costs one unit of work, and one more for each entry.
  int64_t units() const { return rows + count; }

  // The first row that starts at this unit or after it.
  int64_t row_at(int64_t unit) const {
    const I* found = std::partition_point(
        indptr, indptr + rows, [&](const I& start) { return start + (&start - indptr) < unit; });
    return found - indptr;
  }

  int64_t first_row_of(int64_t part, int64_t parts) const {
    return part == parts ? rows : row_at(units() / parts * part);
  }

  // Calls body(begin, end) on ranges of rows of equal work, where a unit has `width` elements.
  template <class F>
  void for_rows(const jo::Context& ctx, int64_t width, F body) const {
    ctx.parallel_for(units(), 1 + 100000 / (width + 4),
                     [&](int64_t begin, int64_t end) { body(row_at(begin), row_at(end)); });
  }

  // Calls body(first, size, values) on blocks of the checked entries of some rows, where values[e]
  // is of_row(i) for the row i of entry first + e. The body so has one long loop, where a loop for
  // each row would mispredict its end. `data` is fetched ahead for it.
  template <class OfRow, class Body, class T>
  JO_INLINE void for_blocks(int64_t row, int64_t end_row, const T* data, OfRow of_row,
                            Body body) const {
    using Value = decltype(of_row(row));
    using V = jo::Vec<Value, 64 / sizeof(Value)>;
    alignas(64) Value values[kBlock + V::size];
    for (int64_t first = indptr[row], stop = indptr[end_row]; first < stop; first += kBlock) {
      const int64_t size = std::min(kBlock, stop - first);
      for (int64_t done = 0;; ++row) {
        const int64_t end = indptr[row + 1] - first, ahead = std::min(first + done + kBlock, count);
        __builtin_prefetch(data + ahead), __builtin_prefetch(indices + ahead);
        V value = of_row(row);
        do value.store(values + done);
        while ((done += V::size) < std::min(end, size));
        if ((done = end) >= size) break;
      }
      structure.check_indices(first, first + size);
      body(first, size, values);
    }
  }

  jo::detail::Structure<I> structure;
  const I *indices, *indptr;
  int64_t rows, columns, count;
};

// Calls body(item, pattern) for each matrix of a call.
template <class I, class F>
void for_matrices(const jo::Context& ctx, const jo::Batch<jo::In<I, 1>>& indices,
                  const jo::Batch<jo::In<I, 1>>& indptr, int64_t columns, F body) {
  const jo::detail::Structures<I> all{indices, indptr, true, columns};
  const int64_t grain = 1 + 20000 / (indices.dim(0) + indptr.dim(0));
  ctx.parallel_for(indices.count(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      all[item].check_ends();
      // Workspace lasts as long as the range that asks for it, so each item gets a range.
      ctx.parallel_for(1, 1, [&](int64_t, int64_t) { body(item, Pattern<I>(all[item])); });
    }
  });
}

// It may be fresh memory, whose faults of 4 KiB each would cost more than the kernel does.
template <class T>
T* large_workspace(const jo::Context& ctx, int64_t count) {
  T* data = ctx.workspace<T>(count);
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t huge = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + huge - 1) / huge * huge;
  const uintptr_t end = uintptr_t(data + count) / huge * huge;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return data;
}

// Sets `sum` to the sum over many e in [begin, end) of scale(e) times the `width` elements at
// row(e).
template <class T, class Row, class Scale>
__attribute__((noinline)) void add_many_rows(int64_t begin, int64_t end, int64_t width, Row row,
                                             Scale scale, T* sum) {
  using V = jo::Vec<T, 4 * jo::lanes<T>>;
  for (int64_t j = 0; j < width; j += V::size) {
    auto term = [&](int64_t e) { return V::load(row(e) + j, width - j) * scale(e); };
    jo::detail::long_sum<V>(begin, end, 1, term).store(sum + j, width - j);
  }
}

// Asks for the cache lines of `count` elements.
template <class T>
JO_INLINE void prefetch(const T* data, int64_t count) {
#pragma GCC unroll 4
  for (int64_t j = 0; j < count; j += 64 / sizeof(T)) __builtin_prefetch(data + j);
}

}  // namespace sparse
