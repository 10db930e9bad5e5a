// Packs bfloat16 factors for multiply_panel. A pair is two neighbours along the depth, in the bits
// of one float, and an odd depth ends in a zero.
#pragma once

#include <cstring>

#include "tile.h"

namespace products {

using Halves = Rows<const jo::bfloat16>;

// The pairs of rows p and p + 1, in their first `count` columns. The other lanes are zero.
template <int N>
JO_INLINE jo::Vec<float, N> load_pairs(Halves from, int64_t p, int64_t depth, int64_t count) {
  using V = jo::Vec<float, N>;
  auto bits = [&](int64_t row) {
    return jo::bit_cast<uint32_t>(count >= N ? V::load(from[row]) : V::load(from[row], count));
  };
  return jo::bit_cast<float>(p + 1 < depth ? bits(p) >> 16 | bits(p + 1) : bits(p) >> 16);
}

// For rows that run along the depth, and so hold their pairs already.
inline void copy_pairs(Halves from, Rows<float> to, int64_t height, int64_t depth) {
  for (int64_t i = 0; i < height; ++i) {
    if (depth % 2) to[i][depth / 2] = 0;
    std::memcpy(to[i], from[i], depth * sizeof(jo::bfloat16));
  }
}

}  // namespace products
