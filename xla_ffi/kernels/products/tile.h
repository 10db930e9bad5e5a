// The register tile that every product here is made of: kRows numbers of the left factor, each
// broadcast, times a panel's worth of vectors of the right one.
#pragma once

#include <jax_ops/op.h>

#include <algorithm>

namespace products {

// A tile needs enough sums to hide the latency of an FMA, and must leave registers for its factors.
#if defined(__aarch64__)
inline constexpr int kRows = 6, kVectors = 4;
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

// c = a b, or c += a b. A sum starts from zero in either case, which keeps its rounding error
// small.
template <int Height, class C>
JO_INLINE void multiply_tile(int64_t depth, Left<C> a, Rows<const C> b, Rows<C> c, bool add) {
  using V = jo::Vec<C>;
  V sums[Height][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] = 0;
  }
#pragma GCC unroll 2
  for (int64_t p = 0; p < depth; ++p, a.data += a.depth_step, b.data += b.step) {
    V right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = V::load(b.data + j * V::size);
#pragma GCC unroll 8
    for (int i = 0; i < Height; ++i) {
      const V left = a.data[i * a.row_step];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = jo::fma(left, right[j], sums[i][j]);
    }
  }
  if (add) {
#pragma GCC unroll 8
    for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] += V::load(c[i] + j * V::size);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j].store(c[i] + j * V::size);
  }
}

template <int Height, class C>
JO_INLINE void multiply_short_tile(int64_t height, int64_t depth, Left<C> a, Rows<const C> b,
                                   Rows<C> c, bool add) {
  if constexpr (Height > 0) {
    if (height == Height) return multiply_tile<Height>(depth, a, b, c, add);
    multiply_short_tile<Height - 1>(height, depth, a, b, c, add);
  }
}

// The same for any number of rows. `b` and `c` are one panel wide.
template <class C>
__attribute__((noinline)) void multiply_panel(int64_t height, int64_t depth, const Left<C>& left,
                                              Rows<const C> b, const Rows<C>& result, bool add) {
  Left<C> a = left;
  Rows<C> c = result;
  for (; height >= kRows; height -= kRows, a.data += kRows * a.row_step, c = c.from(kRows)) {
    multiply_tile<kRows>(depth, a, b, c, add);
  }
  multiply_short_tile<kRows - 1>(height, depth, a, b, c, add);
}

}  // namespace products
