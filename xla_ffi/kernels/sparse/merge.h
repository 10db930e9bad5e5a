// Adds up the stored rows of a row-sparse matrix that share an index. XLA would do it by a sort
// that calls its comparison through a pointer, which takes longer than the rest of an update.
#pragma once

#include <jax_ops/context.h>
#include <jax_ops/views.h>

#include <algorithm>
#include <utility>

#include "matrix.h"

namespace sparse {

struct StoredRow {
  int64_t index, slot;
};

// A stable radix sort by index, a byte at a time. Returns whichever array holds the result.
inline StoredRow* sort_rows(StoredRow* rows, StoredRow* spare, int64_t count, int64_t bound) {
  for (int shift = 0; shift < 64 && (bound - 1) >> shift > 0; shift += 8) {
    int64_t next[256] = {}, total = 0;
    for (int64_t e = 0; e < count; ++e) ++next[rows[e].index >> shift & 255];
    for (int64_t& start : next) total += std::exchange(start, total);
    for (int64_t e = 0; e < count; ++e) spare[next[rows[e].index >> shift & 255]++] = rows[e];
    std::swap(rows, spare);
  }
  return rows;
}

// Writes the distinct indices in [0, m) in order, and the sum of each one's rows. Returns how many.
template <class T, class I>
int64_t merge_rows(const jo::Context& ctx, jo::In<T, 2> data, jo::In<I, 1> indices, int64_t m,
                   T* sums, I* distinct) {
  const int64_t capacity = indices.size(), n = data.dim(1);
  StoredRow* rows = ctx.workspace<StoredRow>(2 * capacity);
  int64_t stored = 0, count = 0;
  for (int64_t e = 0; e < capacity; ++e) {
    if (indices[e] >= 0 && indices[e] < m) rows[stored++] = {indices[e], e};
  }
  rows = sort_rows(rows, rows + capacity, stored, m);

  int64_t* starts = ctx.workspace<int64_t>(stored + 1);
  for (int64_t e = 0; e < stored; ++e) {
    if (e > 0 && rows[e].index == rows[e - 1].index) continue;
    distinct[count] = I(rows[e].index);
    starts[count++] = e;
  }
  starts[count] = stored;

  ctx.parallel_for(count, 1 + 100000 / (n + 16), [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* __restrict sum = sums + row * n;
      auto stored_row = [=](int64_t e) { return data.data() + rows[e].slot * n; };
      if (starts[row + 1] - starts[row] > kMostPlainTerms) {
        add_many_rows(
            starts[row], starts[row + 1], n, stored_row, [](int64_t) { return T(1); }, sum);
        continue;
      }
      std::copy_n(stored_row(starts[row]), n, sum);
      for (int64_t e = starts[row] + 1; e < starts[row + 1]; ++e) {
        const T* term = stored_row(e);
        for (int64_t j = 0; j < n; ++j) sum[j] += term[j];
      }
    }
  });
  return count;
}

}  // namespace sparse
