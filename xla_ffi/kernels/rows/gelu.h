// GELU is x P(x), where P is the normal distribution function or an approximation of it.
#pragma once

#include <jax_ops/op.h>

namespace rows {

// (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel for a negative x.
inline constexpr double kLinear = 1.5957691216057308;  // 2 sqrt(2 / pi)
inline constexpr double kCubic = 0.044715 * kLinear;

struct GeluTanh {
  template <class X>
  JO_FN X operator()(X x) const {
    return x * jo::sigmoid(x * jo::fma(x * x, kCubic, kLinear));
  }
};

struct GeluTanhGrad {
  template <class X>
  JO_FN X operator()(X x, X dy) const {
    // The slope is 0 or 1 long before the bound, which keeps the cubic from overflowing.
    const X square = jo::min(x * x, 1000), p = jo::sigmoid(x * jo::fma(square, kCubic, kLinear));
    return dy * jo::fma(x * jo::fma(-p, p, p), jo::fma(square, 3 * kCubic, kLinear), p);
  }
};

template <class X>
JO_FN X normal_distribution(X x) {
  return 0.5 * jo::erfc(x * -0.7071067811865476);
}

struct GeluErf {
  template <class X>
  JO_FN X operator()(X x) const {
    return x * normal_distribution(x);
  }
};

struct GeluErfGrad {
  template <class X>
  JO_FN X operator()(X x, X dy) const {
    const X density = 0.3989422804014327 * jo::exp_nonpositive(-0.5 * x * x);
    return dy * jo::fma(x, density, normal_distribution(x));
  }
};

}  // namespace rows
