// Transposes a CSR matrix by a stable sort of its entries by column, in two levels.
//
// A plain counting sort writes each entry to a cache line of its own, and threads would need a
// counter for each column apiece. So the entries are first dealt into a few hundred buckets of
// neighbouring columns, which is sequential writing, and then each bucket is sorted within cache.
#pragma once

#include <utility>

#include "matrix.h"

namespace sparse {

// The values are only moved, so they are taken as words W of their size.
template <class W, class I>
void transpose(const jo::Context& ctx, const Pattern<I>& a, const void* values, void* out_values,
               I* out_indices, I* out_indptr) {
  using Word __attribute__((may_alias)) = W;
  struct Pair {
    I row;
    W value;
  };
  struct Entry {
    I column;
    Pair pair;
  };
  const Word* data = static_cast<const Word*>(values);
  Word* out_data = static_cast<Word*>(out_values);

  const int64_t most_buckets = std::clamp<int64_t>(a.count / 4096, 1, 512);
  int shift = 0;
  while ((a.columns - 1) >> shift >= most_buckets) ++shift;
  const int64_t buckets = ((a.columns - 1) >> shift) + 1;
  const int64_t parts = std::clamp<int64_t>(a.units() / 32768, 1, 4 * ctx.num_threads());
  auto for_parts = [&](auto body) {
    ctx.parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        body(part, a.first_row_of(part, parts), a.first_row_of(part + 1, parts));
      }
    });
  };

  // cursors[part * buckets + bucket] is first a count, and then where those entries go.
  int64_t* cursors = ctx.workspace<int64_t>(parts * buckets);
  for_parts([&](int64_t part, int64_t begin, int64_t end) {
    // Neighbouring entries often share a bucket, so they take turns among four counters.
    int64_t counts[4][512] = {};
    for (int64_t first = a.indptr[begin], stop = a.indptr[end]; first < stop; first += 4096) {
      const int64_t last = std::min(first + 4096, stop);
      a.structure.check_indices(first, last);
      for (int64_t e = first; e < last; ++e) ++counts[e & 3][int64_t(a.indices[e]) >> shift];
    }
    for (int64_t b = 0; b < buckets; ++b) {
      cursors[part * buckets + b] = counts[0][b] + counts[1][b] + counts[2][b] + counts[3][b];
    }
  });
  int64_t starts[513], total = 0;
  for (int64_t b = 0; b < buckets; ++b) {
    starts[b] = total;
    for (int64_t part = 0; part < parts; ++part) {
      total += std::exchange(cursors[part * buckets + b], total);
    }
  }
  starts[buckets] = total;

  Entry* dealt = large_workspace<Entry>(ctx, a.count + 16);
  for_parts([&, shift](int64_t part, int64_t begin, int64_t end) {
    Entry* next[512];
    for (int64_t b = 0; b < buckets; ++b) next[b] = dealt + cursors[part * buckets + b];
    auto deal = [&next, shift, data, indices = a.indices](int64_t first, int64_t size,
                                                          const I* rows) {
      for (int64_t e = 0; e < size; ++e) {
        const I column = indices[first + e];
        Entry* at = next[int64_t(column) >> shift]++;
        __builtin_prefetch(at + 8, 1);
        *at = {column, {rows[e], data[first + e]}};
      }
    };
    a.for_blocks(begin, end, data, [](int64_t row) { return I(row); }, deal);
  });

  out_indptr[0] = 0;
  ctx.parallel_for(buckets, 1, [=, &ctx, &starts](int64_t begin, int64_t end) {
    int64_t largest = 0;
    for (int64_t b = begin; b < end; ++b) largest = std::max(largest, starts[b + 1] - starts[b]);
    Pair* sorted = ctx.workspace<Pair>(largest);
    // A column's slot of indptr holds its count, then its start, and in the end its end.
    I* ends = out_indptr + 1;
    for (int64_t b = begin; b < end; ++b) {
      const int64_t low = b << shift, high = std::min((b + 1) << shift, a.columns);
      const Entry *first = dealt + starts[b], *last = dealt + starts[b + 1];
      std::fill(ends + low, ends + high, 0);
      for (const Entry* entry = first; entry < last; ++entry) ++ends[entry->column];
      I start = I(starts[b]);
      for (int64_t j = low; j < high; ++j) start += std::exchange(ends[j], start);
      // Scattering pairs touches half the cache lines that scattering to both results would.
      const int64_t base = starts[b];
      for (const Entry* entry = first; entry < last; ++entry) {
        sorted[ends[entry->column]++ - base] = entry->pair;
      }
      for (int64_t e = base, stop = starts[b + 1]; e < stop; ++e) {
        out_indices[e] = sorted[e - base].row;
        out_data[e] = sorted[e - base].value;
      }
    }
  });
}

template <class T>
using WordOf = jo::detail::UnsignedOf<T>;

}  // namespace sparse
