// Products with a right factor of 8-bit integers, which become floats only in registers.
#pragma once

#include "tile.h"

namespace products {

// Whatever the instruction set, such a factor lies in panels of kInt8Panel columns. After its rows
// of integers, a panel has kScaleRows more, whose bytes are a float for each column to multiply by.
inline constexpr int kInt8Panel = 64, kScaleRows = sizeof(float);
// Up to this many rows read the factor where it lies. More repay widening a block of it.
inline constexpr int kInt8Rows = 4;

JO_INLINE jo::Vec<float> load_widened(const int8_t* from) {
  return jo::convert<float>(jo::Vec<int8_t, jo::lanes<float>>::load(from));
}

JO_INLINE jo::Vec<float> load_scales(const int8_t* panel, int64_t depth, int64_t column) {
  return jo::Vec<float>::load(reinterpret_cast<const float*>(panel + depth * kInt8Panel) + column);
}

// The hardware's prefetcher stops at the end of a page, so this one stays a page ahead.
JO_INLINE void prefetch_next_page(const void* at) {
  __builtin_prefetch(static_cast<const char*>(at) + 4096);
}

// c = a b for `height` rows, up to Height, and one panel.
template <int Height = kInt8Rows>
void multiply_int8_panel(int64_t height, int64_t depth, Rows<const float> a, const int8_t* panel,
                         Rows<float> c) {
  if constexpr (Height > 1) {
    if (height < Height) return multiply_int8_panel<Height - 1>(height, depth, a, panel, c);
  }
  using V = jo::Vec<float>;
  // As many vectors in a pass as there are registers for their sums.
  constexpr int kWidth = V::size == 16 || Height == 2 ? 4 : Height == 1 ? 8 : 2;
  for (int first = 0; first < kInt8Panel; first += kWidth * V::size) {
    V sums[Height][kWidth];
#pragma GCC unroll 16
    for (int i = 0; i < Height * kWidth; ++i) sums[i / kWidth][i % kWidth] = 0;
    const int8_t* b = panel + first;
    for (int64_t p = 0; p < depth; ++p, b += kInt8Panel) {
      prefetch_next_page(b);
#pragma GCC unroll 8
      for (int j = 0; j < kWidth; ++j) {
        const V right = load_widened(b + j * V::size);
#pragma GCC unroll 4
        for (int i = 0; i < Height; ++i) sums[i][j] = jo::fma(V(a[i][p]), right, sums[i][j]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < Height * kWidth; ++i) {
      const int row = i / kWidth, column = first + i % kWidth * V::size;
      (sums[row][i % kWidth] * load_scales(panel, depth, column)).store(c[row] + column);
    }
  }
}

}  // namespace products
