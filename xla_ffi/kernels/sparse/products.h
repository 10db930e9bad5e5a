// The products of a CSR matrix with dense, row-major ones of k columns. None uses atomics, so a
// result depends only on the arguments and the number of threads.
#pragma once

#include <jax_ops/simd.h>

#include <type_traits>

#include "matrix.h"
#include "transpose.h"

namespace sparse {

// How many entries ahead the rows of a dense operand are fetched.
constexpr int64_t kAhead = 12;
// A result of more elements would not stay in a cache.
constexpr int64_t kCached = 1 << 23;

// The sum of n elements, after which 64 more bytes can be read. A short row takes no branch.
template <class T>
JO_INLINE T sum_of(const T* terms, int64_t n) {
  constexpr int N = 64 / sizeof(T);
  using V = jo::Vec<T, N>;
  using Bits = jo::detail::SignedOf<T>;
  static constexpr Bits ones_then_zeros[32] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                               -1, -1, -1, -1, -1, -1, -1, -1};
  auto first = [](const T* from, int64_t count) {
    const auto mask = jo::Vec<Bits, N>::load(ones_then_zeros + 16 - count);
    return jo::bit_cast<T>(jo::bit_cast<Bits>(V::load(from)) & mask);
  };
  if (__builtin_expect(n <= N, true)) return jo::reduce_sum(first(terms, n));
  V total = 0;
  for (; n > N; n -= N, terms += N) total += V::load(terms);
  return jo::reduce_sum(total + first(terms, n));
}

// A loop over each row's entries would mispredict its end, and stall the loads of x behind it. So
// one loop multiplies a block of entries whatever their rows, and another adds up each row.
template <class T, class I>
void times_vector(const Pattern<I> a, const T* __restrict data, const T* __restrict x,
                  T* __restrict y, int64_t row, int64_t end_row) {
  alignas(64) T terms[kBlock + 16] = {};
  const I *indices = a.indices, *ends = a.indptr + 1;
  double open = 0;  // The sum so far of a row that spans blocks.
  for (int64_t first = a.indptr[row]; row < end_row; first += kBlock) {
    const int64_t size = std::min<int64_t>(kBlock, a.indptr[end_row] - first);
    a.structure.check_indices(first, first + size);
    for (int64_t e = 0; e < size; ++e) terms[e] = data[first + e] * x[indices[first + e]];
    const int64_t open_row = row;
    int64_t done = 0;
    T carried = T(open);
    for (int64_t end; row < end_row && (end = ends[row] - first) <= size; ++row, done = end) {
      // This loop leaves the memory idle, so it fetches the next block.
      const int64_t ahead = std::min(first + end + kBlock, a.count);
      __builtin_prefetch(data + ahead), __builtin_prefetch(indices + ahead);
      y[row] = carried + sum_of(terms + done, end - done);
      carried = 0;
    }
    open = (row == open_row ? open : 0) + sum_of(terms + done, size - done);
  }
}

// Some columns of one row of the product: Registers vectors of them, or with 0 fewer than one.
template <int Registers, class T, class I>
JO_INLINE void times_strip(const Pattern<I>& a, const T* data, const T* x, int64_t k, T* y,
                           int64_t row, int64_t last_checked, int64_t width) {
  using V = jo::Vec<T, jo::lanes<T> * std::max(Registers, 1)>;
  if constexpr (Registers > 0) width = V::size;
  V total = 0;
  for (int64_t e = a.indptr[row], stop = a.indptr[row + 1]; e < stop; ++e) {
    prefetch(x + a.indices[std::min(e + kAhead, last_checked)] * k, width);
    total += V::load(x + a.indices[e] * k, width) * data[e];
  }
  y += row * k;
  if constexpr (Registers == 8) {
    // Fetching rows of x takes all that the memory can give, so it is spared reading y too.
    if (a.rows * k > kCached && uintptr_t(y) % 64 == 0) return jo::stream(total, y);
  }
  total.store(y, width);
}

template <class T, class I>
void times_matrix(const Pattern<I> a, const T* data, const T* x, int64_t k, T* y, int64_t begin,
                  int64_t end) {
  constexpr int64_t N = jo::lanes<T>;
  a.check_rows(begin, end);
  const int64_t last = a.indptr[end] - 1;
  for (int64_t row = begin; row < end; ++row) {
    if (a.indptr[row + 1] - a.indptr[row] > kMostPlainTerms) {
      auto row_of_x = [=](int64_t e) {
        prefetch(x + a.indices[std::min(e + kAhead, last)] * k, std::min<int64_t>(k, 128));
        return x + a.indices[e] * k;
      };
      add_many_rows(
          a.indptr[row], a.indptr[row + 1], k, row_of_x, [=](int64_t e) { return data[e]; },
          y + row * k);
      continue;
    }
    int64_t j = 0;
    for (; j + 8 * N <= k; j += 8 * N) times_strip<8>(a, data, x + j, k, y + j, row, last, 0);
    if (k & 4 * N) times_strip<4>(a, data, x + j, k, y + j, row, last, 0), j += 4 * N;
    if (k & 2 * N) times_strip<2>(a, data, x + j, k, y + j, row, last, 0), j += 2 * N;
    if (k & N) times_strip<1>(a, data, x + j, k, y + j, row, last, 0), j += N;
    if (j < k) times_strip<0>(a, data, x + j, k, y + j, row, last, k - j);
  }
  jo::finish_streams();
}

// y = a x
template <class T, class I>
void times(const jo::Context& ctx, const Pattern<I>& a, const T* data, const T* x, int64_t k,
           T* y) {
  a.for_rows(ctx, k, [&](int64_t begin, int64_t end) {
    k == 1 ? times_vector(a, data, x, y, begin, end) : times_matrix(a, data, x, k, y, begin, end);
  });
}

template <class T, class I, class Sum>
void scatter_rows(const Pattern<I> a, const T* data, const T* x, int64_t k, Sum* y, int64_t begin,
                  int64_t end) {
  if (k == 1) {
    auto add = [=](int64_t first, int64_t size, const T* scales) {
      for (int64_t e = 0; e < size; ++e) y[a.indices[first + e]] += data[first + e] * scales[e];
    };
    return a.for_blocks(begin, end, data, [=](int64_t row) { return x[row]; }, add);
  }
  a.check_rows(begin, end);
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t e = a.indptr[row], stop = a.indptr[row + 1]; e < stop; ++e) {
      for (int64_t j = 0; j < k; ++j) y[a.indices[e] * k + j] += data[e] * x[row * k + j];
    }
  }
}

// Whether some column has several times kMostPlainTerms entries, as a regression's intercept has.
// Such a column recurs in a sample, whose places follow no period that the rows might have.
template <class I>
bool has_long_column(const jo::Context& ctx, const Pattern<I>& a) {
  constexpr int64_t kRepeats = 4;
  const int64_t size = a.count / kMostPlainTerms;
  I* sample = ctx.workspace<I>(size);
  for (int64_t i = 0; i < size; ++i) {
    sample[i] = a.indices[i * kMostPlainTerms + (i * 0x9E3779B97F4A7C15u >> 32) % kMostPlainTerms];
  }
  std::sort(sample, sample + size);
  for (int64_t i = 0; i + kRepeats <= size; ++i) {
    if (sample[i] == sample[i + kRepeats - 1]) return true;
  }
  return false;
}

// y = a^T x, added up in the type Sum.
template <class Sum, class T, class I>
void scatter(const jo::Context& ctx, const Pattern<I>& a, const T* data, const T* x, int64_t k,
             T* y) {
  // Each part adds into a y of its own, and together those hold less than twice the entries.
  const int64_t size = a.columns * k;
  const int64_t parts =
      std::clamp<int64_t>(2 * a.count / std::max<int64_t>(size, 32768), 1, ctx.num_threads());
  constexpr bool kInPlace = std::is_same_v<Sum, T>;
  Sum* first = kInPlace ? reinterpret_cast<Sum*>(y) : ctx.workspace<Sum>(size);
  Sum* others = ctx.workspace<Sum>((parts - 1) * size);
  ctx.parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      Sum* sum = part == 0 ? first : others + (part - 1) * size;
      std::fill_n(sum, size, Sum(0));
      scatter_rows(a, data, x, k, sum, a.first_row_of(part, parts),
                   a.first_row_of(part + 1, parts));
    }
  });
  if (parts == 1 && kInPlace) return;
  ctx.parallel_for(size, 32768, [&](int64_t begin, int64_t end) {
    for (const Sum* sum = others; sum < others + (parts - 1) * size; sum += size) {
      for (int64_t j = begin; j < end; ++j) first[j] += sum[j];
    }
    if (!kInPlace) std::copy(first + begin, first + end, y + begin);
  });
}

// y = a^T x
template <class T, class I>
void times_transposed(const jo::Context& ctx, const Pattern<I>& a, const T* data, const T* x,
                      int64_t k, T* y) {
  if (k >= 4) {
    // Wide rows repay a transposition, after which each is written once.
    const int64_t sizes[] = {a.count, a.columns + 1};
    T* values = large_workspace<T>(ctx, a.count);
    I *indices = large_workspace<I>(ctx, a.count), *indptr = ctx.workspace<I>(a.columns + 1);
    transpose<WordOf<T>>(ctx, a, data, values, indices, indptr);
    const Pattern<I> flipped({{indices, {sizes, 1}}, {indptr, {sizes + 1, 1}}, true, a.rows, 0});
    return times(ctx, flipped, values, x, k, y);
  }
  // Sums in float64 take twice the cache, so they are kept for the matrices that need them.
  if (std::is_same_v<T, float> && has_long_column(ctx, a))
    return scatter<double>(ctx, a, data, x, k, y);
  scatter<T>(ctx, a, data, x, k, y);
}

template <class T>
JO_INLINE T dot(const T* u, const T* v, int64_t k) {
  using Pair = jo::Vec<T, 2 * jo::lanes<T>>;
  Pair total = 0;
  int64_t j = 0;
  for (; j + Pair::size <= k; j += Pair::size) total += Pair::load(u + j) * Pair::load(v + j);
  if (j < k) total += Pair::load(u + j, k - j) * Pair::load(v + j, k - j);
  return jo::reduce_sum(total);
}

template <class T>
__attribute__((noinline)) T long_dot(const T* u, const T* v, int64_t k) {
  return jo::detail::long_sum<T>(0, k, kMostPlainTerms, [=](int64_t j) {
    return dot(u + j, v + j, std::min(kMostPlainTerms, k - j));
  });
}

template <class T, class I>
void sample_rows(const Pattern<I> a, const T* u, const T* v, int64_t k, T* out, int64_t begin,
                 int64_t end) {
  if (k == 1) {
    auto multiply = [=](int64_t first, int64_t size, const T* scales) {
      for (int64_t e = 0; e < size; ++e) out[first + e] = scales[e] * v[a.indices[first + e]];
    };
    return a.for_blocks(begin, end, out, [=](int64_t row) { return u[row]; }, multiply);
  }
  a.check_rows(begin, end);
  const int64_t last = a.indptr[end] - 1;
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t e = a.indptr[row], stop = a.indptr[row + 1]; e < stop; ++e) {
      prefetch(v + a.indices[std::min(e + kAhead, last)] * k, std::min<int64_t>(k, 128));
      const T *left = u + row * k, *right = v + a.indices[e] * k;
      out[e] = k > kMostPlainTerms ? long_dot(left, right, k) : dot(left, right, k);
    }
  }
}

// The elements of u v^T at the places of a's entries.
template <class T, class I>
void sample(const jo::Context& ctx, const Pattern<I>& a, const T* u, const T* v, int64_t k,
            T* out) {
  a.for_rows(ctx, k, [&](int64_t begin, int64_t end) { sample_rows(a, u, v, k, out, begin, end); });
}

}  // namespace sparse
