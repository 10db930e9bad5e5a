#include "tile.h"

namespace products {
namespace {

template <bool InPairs, class V>
JO_INLINE V multiply_add(V left, V right, V sum) {
#if defined(__AVX512F__)  // Clang checks the constraints even where the branch is discarded.
  if constexpr (InPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(left.raw), "v"(right.raw));
    return sum;
  }
#endif
  return jo::fma(left, right, sum);
}

template <int Height, bool InPairs, class C>
JO_INLINE void multiply_tile(int64_t depth, Left<C> a, Rows<const C> b, Rows<C> c, bool add) {
  using V = jo::Vec<C>;
  V sums[Height][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) sums[i][j] = 0;
  }
#pragma GCC unroll 4
  for (int64_t p = 0; p < depth; ++p, a.data += a.depth_step, b.data += b.step) {
    V right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = V::load(b.data + j * V::size);
#pragma GCC unroll 8
    for (int i = 0; i < Height; ++i) {
      const V left = a.data[i * a.row_step];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] = multiply_add<InPairs>(left, right[j], sums[i][j]);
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

template <int Height, bool InPairs, class C>
JO_INLINE void multiply_short_tile(int64_t height, int64_t depth, Left<C> a, Rows<const C> b,
                                   Rows<C> c, bool add) {
  if constexpr (Height > 0) {
    if (height == Height) return multiply_tile<Height, InPairs>(depth, a, b, c, add);
    multiply_short_tile<Height - 1, InPairs>(height, depth, a, b, c, add);
  }
}

}  // namespace

template <class C, bool InPairs>
void multiply_panel(int64_t height, int64_t depth, const Left<C>& left, Rows<const C> b,
                    const Rows<C>& result, bool add) {
  Left<C> a = left;
  Rows<C> c = result;
  auto whole_tiles = [&](int64_t row_step, int64_t depth_step,
                         int64_t right_step) __attribute__((always_inline)) {
    for (; height >= kRows; height -= kRows, a.data += kRows * row_step, c = c.from(kRows)) {
      multiply_tile<kRows, InPairs, C>(depth, {a.data, row_step, depth_step}, {b.data, right_step},
                                       c, add);
    }
  };
  // Known steps become offsets in the loads, which leaves the loop little but loads and FMAs.
  if (b.step == kPanel<C> && a.depth_step == 1) {
    whole_tiles(a.row_step, 1, kPanel<C>);
  } else if (b.step == kPanel<C> && a.row_step == 1) {
    whole_tiles(1, a.depth_step, kPanel<C>);
  } else {
    whole_tiles(a.row_step, a.depth_step, b.step);
  }
  multiply_short_tile<kRows - 1, InPairs>(height, depth, a, b, c, add);
}

template void multiply_panel(int64_t, int64_t, const Left<float>&, Rows<const float>,
                             const Rows<float>&, bool);
template void multiply_panel(int64_t, int64_t, const Left<double>&, Rows<const double>,
                             const Rows<double>&, bool);
#if defined(__AVX512F__)
template void multiply_panel<float, true>(int64_t, int64_t, const Left<float>&, Rows<const float>,
                                          const Rows<float>&, bool);
#endif

}  // namespace products
