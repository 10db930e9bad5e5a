// The exponential of a softmax.
#pragma once

#include <jax_ops/op.h>

namespace products {

// exp(x) for x <= 0, or NaN. It cannot overflow, and its error matters only beside exp(0), so it
// needs half the operations of jo::exp. The polynomial is within 1e-7 of 2^r on [-1/2, 1/2].
template <int N>
JO_INLINE jo::Vec<float, N> softmax_weight(jo::Vec<float, N> x) {
  constexpr float log2_e = 0x1.715476p+0f, rounder = 0x1.8p23f + 127;
  // At the bound the exponent's bits are zero, and so is the result.
  x = jo::select(x < -88.0f, -88.0f, x);
  const auto exponent = jo::fma(x, log2_e, rounder), r = jo::fma(x, log2_e, rounder - exponent);
  auto p = jo::fma(r, 0x1.5bba14p-10f, 0x1.3cea88p-7f);
  p = jo::fma(p, r, 0x1.c6b752p-5f);
  p = jo::fma(p, r, 0x1.ebf9bcp-3f);
  p = jo::fma(p, r, 0x1.62e42ap-1f);
  return jo::fma(p, r, 1.0f) * jo::bit_cast<float>(jo::bit_cast<uint32_t>(exponent) << 23);
}

template <int N>
JO_INLINE jo::Vec<double, N> softmax_weight(jo::Vec<double, N> x) {
  return jo::exp(x);
}

// A maximum that passes over NaN, which reaches the result through its weight instead.
template <class V>
JO_INLINE V larger(V value, V so_far) {
  return jo::select(value > so_far, value, so_far);
}

template <class C>
inline constexpr C kMinusInfinity = -__builtin_inf();

// What to subtract from scores whose maximum is `top`, so that -inf gets weight 0 and not NaN.
template <class C, class V>
JO_INLINE V shift_for(V top) {
  return jo::select(top == kMinusInfinity<C>, C(0), top);
}

}  // namespace products
