// Moves blocks between arrays and the buffers that tiles read, converting half types on the way.
#pragma once

#include "tile.h"

namespace products {

// Sets the first `count` elements of `to`, and zeroes the rest up to `padded`.
template <class From, class To>
__attribute__((noinline)) void copy_row(const From* from, To* to, int64_t count,
                                        int64_t padded = 0) {
  using V = jo::Vec<jo::Compute<From>>;
  int64_t j = 0;
#pragma GCC unroll 4
  for (; j + V::size <= count; j += V::size) V::load(from + j).store(to + j);
  if (j < count) V::load(from + j, count - j).store(to + j, count - j);
  if (count < padded) std::fill(to + count, to + padded, To(0.0f));
}

// A scale that leaves every bit as it is, which a product with 1 does not.
struct Unscaled {
  template <class V>
  friend JO_INLINE V operator*(V x, Unscaled) {
    return x;
  }
};

// to[j][i] = from[i][j] * scale for i < height and j < width. Either side is anything that gives a
// row's address. Blocks of 4 by 4 need no shuffle across 128 bits, which is slow on x86.
template <class C, class From, class To, class Scale = Unscaled>
__attribute__((noinline)) void transpose(From from, To to, int64_t height, int64_t width,
                                         Scale scale = {}) {
  using V = jo::Vec<C, 4>;
  int64_t i = 0;
  for (; i + 4 <= height; i += 4) {
    const auto *r0 = from[i], *r1 = from[i + 1], *r2 = from[i + 2], *r3 = from[i + 3];
    int64_t j = 0;
    for (; j + 4 <= width; j += 4) {
      V a, b, c, d, first, second;
      jo::interleave(V::load(r0 + j) * scale, V::load(r2 + j) * scale, a, b);
      jo::interleave(V::load(r1 + j) * scale, V::load(r3 + j) * scale, c, d);
      jo::interleave(a, c, first, second);
      first.store(to[j] + i), second.store(to[j + 1] + i);
      jo::interleave(b, d, first, second);
      first.store(to[j + 2] + i), second.store(to[j + 3] + i);
    }
    for (; j < width; ++j) {
      for (int64_t r = i; r < i + 4; ++r) to[j][r] = C(from[r][j]) * scale;
    }
  }
  for (; i < height; ++i) {
    for (int64_t j = 0; j < width; ++j) to[j][i] = C(from[i][j]) * scale;
  }
}

}  // namespace products
