// The register tile that every product here is made of: kRows numbers of the left factor, each
// broadcast, times a panel's worth of vectors of the right one.
#pragma once

#include <jax_ops/op.h>

#include <algorithm>

namespace products {

template <class T, int Rank>
using In = jo::Batch<jo::In<T, Rank>>;
template <class T, int Rank>
using Out = jo::Batch<jo::Out<T, Rank>>;
template <class T, int Rank>
using Acc = jo::Batch<jo::Acc<T, Rank>>;

// A tile needs enough sums to hide the latency of an FMA, and must leave registers for its factors.
#if defined(__aarch64__)
inline constexpr int kRows = 4, kVectors = 4;
#else
inline constexpr int kRows = jo::lanes<float> == 16 ? 8 : 6, kVectors = 2;
#endif

// The columns of a tile.
template <class C>
inline constexpr int kPanel = kVectors * jo::lanes<C>;
template <class C>
inline constexpr int kLine = 64 / sizeof(C);

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Runs f, and frees the workspace that it asked for.
template <class F>
void with_own_workspace(const jo::Context& ctx, F f) {
  ctx.parallel_for(1, 1, [&](int64_t, int64_t) { f(); });
}

// The left factor is read one number at a time, so any strides will do.
template <class C>
struct Left {
  const C* data;
  int64_t row_step, depth_step;
};

// Rows whose elements are adjacent.
template <class T>
struct Rows {
  T* data;
  int64_t step;

  T* operator[](int64_t row) const { return data + row * step; }
  Rows from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, step}; }
  operator Rows<const T>() const { return {data, step}; }
};

// AVX512-BF16 multiplies a pair of bfloat16 in each float's lane, which doubles the rate of AMD's
// cores. It has been timed on no others, and may lose to two FMAs there.
#if defined(__AVX512F__)
inline constexpr bool kMayHavePairs = true;
inline bool has_fast_pairs() {
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
}
#else
inline constexpr bool kMayHavePairs = false;
inline bool has_fast_pairs() { return false; }
#endif

// c = a b, or c += a b, where `b` and `c` are one panel wide. A sum starts from zero in either
// case, which keeps its rounding error small. With InPairs, the factors are those of pairs.h.
template <class C, bool InPairs = false>
void multiply_panel(int64_t height, int64_t depth, const Left<C>& a, Rows<const C> b,
                    const Rows<C>& c, bool add);

}  // namespace products
