// Mathematical functions of vectors and of plain scalars. docs/math.md gives their error bounds.
//
// The headers under math/ define each function on vectors. This one adds the overloads for scalars,
// which run the same code on one lane.
#pragma once

#include "jax_ops/math/basic.h"
#include "jax_ops/math/bessel.h"
#include "jax_ops/math/gamma.h"

#if defined(JO_SIMD_DEVICE)
#include "jax_ops/math/cuda.h"
#else
#include "jax_ops/math/erf.h"
#include "jax_ops/math/exp.h"
#include "jax_ops/math/hyperbolic.h"
#include "jax_ops/math/log.h"
#include "jax_ops/math/power.h"
#include "jax_ops/math/rounding.h"
#include "jax_ops/math/trig.h"
#endif

namespace jo {

// log(1 + exp(x))
template <class T, int N>
JO_FN Vec<T, N> softplus(const Vec<T, N>& x) {
  return detail::at_least(x, 0) + log1p(exp(-abs(x)));
}

namespace detail::math {
// As in <cmath>, an integer argument counts as a double.
template <class S>
using Real = EnableIf<is_scalar<S>, If<is_same<Compute<S>, float>, float, double>>;
template <class S>
using Same = CommonScalar<S, S>;
}  // namespace detail::math

#define JO_UNARY(name, Type)                           \
  template <class S>                                   \
  JO_FN detail::math::Type<S> name(S x) {              \
    return name(Vec<detail::math::Type<S>, 1>(x)).raw; \
  }
#define JO_PREDICATE(name)                            \
  template <class S, class T = detail::math::Real<S>> \
  JO_FN bool name(S x) {                              \
    return name(Vec<T, 1>(x))[0];                     \
  }
#define JO_BINARY(name, Type)                                                           \
  template <class T, int N, class S, detail::EnableIf<detail::is_scalar<S>> = 0>        \
  JO_FN Vec<T, N> name(const Vec<T, N>& a, S b) {                                       \
    return name(a, Vec<T, N>(b));                                                       \
  }                                                                                     \
  template <class S, class T, int N, detail::EnableIf<detail::is_scalar<S>> = 0>        \
  JO_FN Vec<T, N> name(S a, const Vec<T, N>& b) {                                       \
    return name(Vec<T, N>(a), b);                                                       \
  }                                                                                     \
  template <class A, class B, class T = detail::math::Type<detail::CommonScalar<A, B>>> \
  JO_FN T name(A a, B b) {                                                              \
    return name(Vec<T, 1>(a), Vec<T, 1>(b)).raw;                                        \
  }

JO_UNARY(abs, Same)
JO_UNARY(sign, Same)
JO_UNARY(floor, Real)
JO_UNARY(ceil, Real)
JO_UNARY(trunc, Real)
JO_UNARY(round, Real)
JO_UNARY(sqrt, Real)
JO_UNARY(rsqrt, Real)
JO_UNARY(cbrt, Real)
JO_UNARY(exp, Real)
JO_UNARY(exp_nonpositive, Real)
JO_UNARY(exp2, Real)
JO_UNARY(expm1, Real)
JO_UNARY(log, Real)
JO_UNARY(log2, Real)
JO_UNARY(log10, Real)
JO_UNARY(log1p, Real)
JO_UNARY(sin, Real)
JO_UNARY(cos, Real)
JO_UNARY(tan, Real)
JO_UNARY(asin, Real)
JO_UNARY(acos, Real)
JO_UNARY(atan, Real)
JO_UNARY(sinh, Real)
JO_UNARY(cosh, Real)
JO_UNARY(tanh, Real)
JO_UNARY(asinh, Real)
JO_UNARY(acosh, Real)
JO_UNARY(atanh, Real)
JO_UNARY(erf, Real)
JO_UNARY(erfc, Real)
JO_UNARY(erfinv, Real)
JO_UNARY(lgamma, Real)
JO_UNARY(digamma, Real)
JO_UNARY(i0e, Real)
JO_UNARY(i1e, Real)
JO_UNARY(sigmoid, Real)
JO_UNARY(softplus, Real)
JO_PREDICATE(isnan)
JO_PREDICATE(isinf)
JO_PREDICATE(isfinite)
JO_PREDICATE(signbit)
JO_BINARY(min, Same)
JO_BINARY(max, Same)
JO_BINARY(copysign, Real)
JO_BINARY(hypot, Real)
JO_BINARY(pow, Real)
JO_BINARY(atan2, Real)
JO_BINARY(fmod, Real)
JO_BINARY(polygamma, Real)
JO_BINARY(zeta, Real)
#undef JO_UNARY
#undef JO_PREDICATE
#undef JO_BINARY

// min(max(x, low), high), as jnp.clip.
template <class X, class L, class H>
JO_FN detail::CommonVec<detail::CommonVec<X, L>, H> clamp(const X& x, const L& low, const H& high) {
  return min(max(x, low), high);
}
template <class X, class L, class T, int N, class = detail::CommonScalar<X, L>>
JO_FN Vec<T, N> clamp(X x, L low, const Vec<T, N>& high) {
  return min(max(x, low), high);
}
template <class X, class L, class H>
JO_FN detail::CommonScalar<detail::CommonScalar<X, L>, H> clamp(X x, L low, H high) {
  return min(max(x, low), high);
}

}  // namespace jo
