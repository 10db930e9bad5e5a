// GELU is x P(x), where P is the normal distribution function or an approximation of it.
//
// The arithmetic is the limit, so each form has a short approximation of its own, good for float.
#pragma once

#include <jax_ops/op.h>

namespace rows {

// Coefficients come highest order first.
template <class X, class... Rest>
JO_FN X polynomial(X x, float first, Rest... rest) {
  X sum = first;
  ((sum = jo::fma(sum, x, rest)), ...);
  return sum;
}

// 1 + 2^t, which is infinite from t = 127.5 on.
template <class X>
JO_FN X one_plus_exp2(X t) {
  // The sum's low bits hold the nearest integer as a biased exponent.
  constexpr float rounder = 0x1.8p23f + 127;
  X bounded = jo::at_most(jo::at_least(t, -64), 128), sum = bounded + rounder;
  // A minimax fit of 2^r on [-0.5, 0.5], with a relative error of 9e-8.
  X fraction = polynomial(bounded - (sum - rounder), 0.0013264727f, 0.009671513f, 0.055507336f,
                          0.24022242f, 0.693147f, 1.0f);
  return jo::fma(fraction, jo::bit_cast<float>(jo::bit_cast<uint32_t>(sum) << 23), 1);
}

// (1 + tanh(u)) / 2 is 1 / (1 + exp(-2 u)), which is cheaper and does not cancel for a negative x.
inline constexpr double kLinear = 1.5957691216057308;  // 2 sqrt(2 / pi)
inline constexpr double kCubic = 0.044715 * kLinear, kLog2E = 1.4426950408889634;

template <class X>
JO_FN X inverse_of_approximation(X x, X square) {
  return one_plus_exp2(x * jo::fma(square, -kLog2E * kCubic, -kLog2E * kLinear));
}

struct GeluTanh {
  template <class X>
  JO_FN X operator()(X x) const {
    return x / inverse_of_approximation(x, x * x);
  }
};

struct GeluTanhGrad {
  template <class X>
  JO_FN X operator()(X x, X dy) const {
    // The slope is 0 or 1 long before the bound, which keeps the cubic from overflowing.
    X square = jo::at_most(x * x, 1000), p = 1 / inverse_of_approximation(x, square);
    return dy * jo::fma(x * jo::fma(-p, p, p), jo::fma(square, 3 * kCubic, X(kLinear)), p);
  }
};

// P(-a) for a in [0, 40], given exp(-a^2 / 2).
template <class X>
JO_FN X normal_tail(X a, X bell) {
  // A minimax fit of their ratio on [0, 14], with a relative error of 3e-8. Beyond, bell is 0.
  return polynomial(a, 0.0040474515f, 0.04018376f, 0.18192302f, 0.4365568f, 0.5f) /
         polynomial(a, 0.010145324f, 0.1007327f, 0.46600023f, 1.1971061f, 1.6709983f, 1.0f) * bell;
}

// P(x) is 1 - P(-x), so the function is max(x, 0) less a term that is even in x.
struct GeluErf {
  template <class X>
  JO_FN X operator()(X x) const {
    X a = jo::at_most(jo::abs(x), 40);
    return jo::fma(-a, normal_tail(a, jo::exp_nonpositive(-0.5 * a * a)), jo::at_least(x, 0));
  }
};

struct GeluErfGrad {
  template <class X>
  JO_FN X operator()(X x, X dy) const {
    X a = jo::at_most(jo::abs(x), 40), bell = jo::exp_nonpositive(-0.5 * a * a);
    X slope_below = jo::fma(a * -0.3989422804014327, bell, normal_tail(a, bell));
    return dy * jo::select(x < 0, slope_below, 1 - slope_below);
  }
};

}  // namespace rows
