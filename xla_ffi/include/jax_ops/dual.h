// Dual numbers: a value with its partial derivatives, so that running a generic body on them
// differentiates it. Ties and edge values follow jax.numpy. jax_ops/_core/recorded/slopes.py holds
// the same rules for higher orders: change both together.
//
// Functions of a value are called unqualified, since for a Hessian the value is itself a Dual.
#pragma once

#include "jax_ops/config.h"
#include "jax_ops/detail/comparisons.h"
#include "jax_ops/detail/tape.h"
#include "jax_ops/math.h"
#include "jax_ops/simd.h"

namespace jo {

template <class V, int K>
struct Dual;

namespace detail {

// As K, it asks for a number whose partials are on a tape.
inline constexpr int taped = 0;

template <class T>
inline constexpr bool is_dual = false;
template <class V, int K>
inline constexpr bool is_dual<Dual<V, K>> = true;

}  // namespace detail

// The number without its derivative. To differentiation it is a constant.
template <class X, detail::EnableIf<detail::is_scalar<X> || detail::is_vec<X>> = 0>
JO_FN X value_of(const X& x) {
  return x;
}
template <class V, int K>
JO_FN auto value_of(const Dual<V, K>& x) {
  if constexpr (detail::is_dual<V>) {
    return value_of(x.value);
  } else {
    return x.value;
  }
}

namespace detail {

// For the messages of JO_CHECK.
template <class V, int K>
struct Shown<Dual<V, K>> {
  static JO_FN auto of(const Dual<V, K>& x) { return value_of(x); }
};

// What all dual numbers D share. Each has a `value`, `live`, `chain`, `quotient` and `pick`.
template <class D, class V>
struct DualOperators {
  using Scalar = typename If<is_float<V>, Vec<If<is_float<V>, V, float>, 1>, V>::Scalar;
  using Mask = decltype(V() < V());
  static constexpr int size = If<is_float<V>, Vec<float, 1>, V>::size;

  friend JO_FN D operator+(const D& x) { return x; }
  friend JO_FN D operator-(const D& x) { return D::chain(-x.value, x, V(-1)); }
  friend JO_FN D operator+(const D& a, const D& b) {
    return D::chain(a.value + b.value, a, V(1), b, V(1));
  }
  friend JO_FN D operator-(const D& a, const D& b) {
    return D::chain(a.value - b.value, a, V(1), b, V(-1));
  }
  friend JO_FN D operator*(const D& a, const D& b) {
    return D::chain(a.value * b.value, a, b.value, b, a.value);
  }
  friend JO_FN D operator/(const D& a, const D& b) { return D::quotient(a, b); }
  friend JO_FN D& operator+=(D& a, const D& b) { return a = a + b; }
  friend JO_FN D& operator-=(D& a, const D& b) { return a = a - b; }
  friend JO_FN D& operator*=(D& a, const D& b) { return a = a * b; }
  friend JO_FN D& operator/=(D& a, const D& b) { return a = a / b; }

#define JO_DUAL_COMPARISON(op, of_equality)                      \
  friend JO_FN Mask operator op(const D& a, const D& b) {        \
    return noted(a, b, of_equality, value_of(a) op value_of(b)); \
  }
  JO_DUAL_COMPARISON(==, true)
  JO_DUAL_COMPARISON(!=, true)
  JO_DUAL_COMPARISON(<, false)
  JO_DUAL_COMPARISON(<=, false)
  JO_DUAL_COMPARISON(>, false)
  JO_DUAL_COMPARISON(>=, false)
#undef JO_DUAL_COMPARISON

  // An integer is piecewise constant, so unlike a cast to a float, this loses no derivative.
  template <class S, EnableIf<is_integer<S> && is_same<Mask, bool>> = 0>
  JO_FN explicit operator S() const {
    return S(value_of(static_cast<const D&>(*this)));
  }

  // Returns the outcome of a comparison. A body can branch on it, unless it is a vector.
  static JO_FN Mask noted([[maybe_unused]] const D& a, [[maybe_unused]] const D& b,
                          [[maybe_unused]] bool of_equality, Mask outcome) {
    if constexpr (is_same<Mask, bool>) {
      note_comparison(compared(a), compared(b), of_equality, outcome);
#if !defined(JO_SIMD_DEVICE)
      if constexpr (is_same<D, Dual<V, taped>>)
        write_node(a.value, b.value, a.live | JO_ARGUMENT_BIT, b.live | JO_ARGUMENT_BIT);
#endif
    }
    return outcome;
  }

 private:
  static JO_FN Compared<Scalar> compared(const D& x) {
    Scalar tangent = 0;
    if constexpr (is_same<D, Dual<Scalar, 1>>) tangent = x.partial[0];
    return {value_of(x), tangent, x.live};
  }
};

}  // namespace detail

// V is a Vec, a float or a double.
//
// Bit k of `live` is clear where partial k is zero by construction, as for a constant. Such a
// partial holds 0 and takes part in no product, so it cannot make 0 * inf. Inlining folds `live`
// away. Partials are walked by recursion, since compilers share no pragma that unrolls a loop.
template <class V, int K>
struct Dual : detail::DualOperators<Dual<V, K>, V> {
  static_assert(K >= 1 && K <= 32, "A Dual has 1 to 32 partials.");

  V value;
  V partial[K];
  // Mutable, since GCC keeps a `const` aggregate in memory unless it has such a member.
  mutable unsigned live;

  JO_FN Dual() : Dual(V(0)) {}
  JO_FN Dual(const V& constant) : value(constant), partial{}, live(0) {}
  template <class S, detail::EnableIf<detail::is_scalar<S>> = 0>
  JO_FN Dual(S constant) : Dual(V(constant)) {}

  // The variable that partial k differentiates by, at the value v.
  static JO_FN Dual variable(const V& v, int k) {
    Dual x(v);
    x.partial[k] = V(1);
    x.live = 1u << k;
    return x;
  }

  // The chain rule: a function of x with this value and slope.
  static JO_FN Dual chain(const V& value, const Dual& x, const V& slope) {
    Dual y(value);
    y.add_partials(x, slope);
    y.live |= x.live & labels;
    return y;
  }
  static JO_FN Dual chain(const V& value, const Dual& a, const V& slope_a, const Dual& b,
                          const V& slope_b) {
    Dual y = chain(value, a, slope_a);
    y.add_partials(b, slope_b);
    y.live |= b.live & labels;
    return y;
  }

  // What jo::select returns.
  template <class M>
  static JO_FN Dual pick(const M& mask, const Dual& a, const Dual& b) {
    if constexpr (labels != 0) {
      return mask ? a : b;
    } else {
      Dual y(select(mask, a.value, b.value));
      y.live = a.live | b.live;
      y.pick_partials(mask, a, b);
      return y;
    }
  }

  // The value is a true division, not a product with 1 / b: it must round as it does on V, or
  // floor(a / b) and comparisons would go another way than in the forward kernel.
  static JO_FN Dual quotient(const Dual& a, const Dual& b) {
    Dual y(a.value / b.value);
    y.live = (a.live | b.live) & (~0u >> (32 - K) | labels);
    y.divide_partials(a, b, V(1) / b.value);
    return y;
  }

 private:
  // The bits of `live` that say which arguments a number of `.autodiff()` comes from: see abi.h.
  static constexpr unsigned labels = detail::is_float<V> && K == 1 ? ~(JO_ARGUMENT_BIT | 1) : 0;

  JO_FN bool is_live(int k) const { return live >> k & 1; }

  template <int k = 0>
  JO_FN void add_partials(const Dual& x, const V& slope) {
    if (x.is_live(k)) {
      const V term = slope * x.partial[k];
      partial[k] = is_live(k) ? partial[k] + term : term;
      live |= 1u << k;
    }
    if constexpr (k + 1 < K) add_partials<k + 1>(x, slope);
  }

  template <int k = 0, class M>
  JO_FN void pick_partials(const M& mask, const Dual& a, const Dual& b) {
    if (is_live(k)) partial[k] = select(mask, a.partial[k], b.partial[k]);
    if constexpr (k + 1 < K) pick_partials<k + 1>(mask, a, b);
  }

  // With q = a / b, dq = (da - q db) / b. In x / (1 + exp(-x)) at x = -100, b and db overflow and
  // q is 0, so q db would be NaN although dq is about 0. The term is therefore dropped where q
  // vanishes and db is not finite. The test is not q == 0, since db can overflow before b does.
  template <int k = 0>
  JO_FN void divide_partials(const Dual& a, const Dual& b, const V& reciprocal) {
    if (is_live(k)) {
      V top = a.partial[k];
      if (b.is_live(k)) {
        const auto keep = abs(value) >= V(0x1p-64) || isfinite(b.partial[k]);
        top = top - select(keep, value * b.partial[k], V(0));
      }
      partial[k] = K == 1 ? top / b.value : top * reciprocal;
    }
    if constexpr (k + 1 < K) divide_partials<k + 1>(a, b, reciprocal);
  }
};

#if !defined(__CUDACC_RTC__)
// The number of reverse mode. V is a float or a double, or for a Hessian a Dual of one. `live` is
// the number's id on the thread's tape, and 0 for a constant.
template <class V>
struct Dual<V, detail::taped> : detail::DualOperators<Dual<V, detail::taped>, V> {
  V value;
  mutable uint32_t live;

  JO_FN Dual() : Dual(V(0)) {}
  JO_FN Dual(const V& constant) : value(constant), live(0) {}
  template <class S, detail::EnableIf<detail::is_scalar<S>> = 0>
  JO_FN Dual(S constant) : Dual(V(constant)) {}

  static JO_FN Dual chain(const V& value, const Dual& x, const V& slope) {
    return chain(value, x, slope, Dual(), V(0));
  }
  static JO_FN Dual chain(const V& value, const Dual& a, const V& slope_a, const Dual& b,
                          const V& slope_b) {
    Dual y(value);
#if !defined(JO_SIMD_DEVICE)
    y.live = detail::write_node(slope_a, slope_b, a.live, b.live);
#endif
    return y;
  }
  static JO_FN Dual quotient(const Dual& a, const Dual& b) {
    const V value = a.value / b.value, reciprocal = 1 / b.value;
    return chain(value, a, reciprocal, b, -value * reciprocal);
  }
  static JO_FN Dual pick(bool mask, const Dual& a, const Dual& b) { return mask ? a : b; }
};
#endif

namespace detail {

// The first Dual among the types. With none, an overload that names it drops out.
template <class... Ts>
struct FirstDual {};
template <class T, class... Ts>
struct FirstDual<T, Ts...> : FirstDual<Ts...> {};
template <class V, int K, class... Ts>
struct FirstDual<Dual<V, K>, Ts...> {
  using type = Dual<V, K>;
};
template <class... Ts>
using DualOf = typename FirstDual<Ts...>::type;

// 1 or -1, and 1 at both zeros: the slope that JAX gives abs.
template <class V>
JO_FN V unit_sign(const V& x) {
  return V(select(value_of(x) >= 0, 1, -1));
}

template <class V>
JO_FN V one_if_zero(const V& x) {
  return select(value_of(x) == 0, V(1), x);
}

// A result that a solver may go on to test against its tolerance.
template <class D>
JO_FN D as_size(const D& x, uint32_t of = 0) {
  note_size(value_of(x), of);
  return x;
}

// A sign can steer a solver as a comparison with 0 does. A GPU would refuse too much for that.
template <class D>
JO_FN void note_sign([[maybe_unused]] const D& x) {
#if !defined(JO_SIMD_DEVICE)
  D::noted(x, D(), false, value_of(x) > 0);
#endif
}

template <class S>
JO_FN void require_plain_order() {
  static_assert(is_scalar<S>,
                "jo::polygamma and jo::zeta have no derivative by their first argument: make it a "
                "constant or an attribute, or turn automatic derivatives off and write a rule");
}

// The partials of a or b, whichever wins; their mean at a tie; 0 if either is NaN.
template <class V, int K, class M>
JO_FN Dual<V, K> extremum(const V& value, const M& a_wins, const Dual<V, K>& a, const M& b_wins,
                          const Dual<V, K>& b) {
  using D = Dual<V, K>;
  const M tie = value_of(a) == value_of(b);
  D y;
  if constexpr (is_same<M, bool>) {
    y = D::pick(a_wins, a, b);
    if (__builtin_expect(!(a_wins | b_wins), 0)) y = tie ? D::chain(value, a, 0.5, b, 0.5) : D();
  } else {
    y = D::pick(a_wins, a, D::pick(b_wins, b, D::pick(tie, (a + b) * 0.5, D())));
  }
  y.value = value;
  return y;
}

}  // namespace detail

template <class V, int K>
JO_FN Dual<V, K> abs(const Dual<V, K>& x) {
  return detail::as_size(x.chain(abs(x.value), x, detail::unit_sign(x.value)), x.live);
}

template <class V, int K>
JO_FN Dual<V, K> sqrt(const Dual<V, K>& x) {
  const V y = sqrt(x.value);
  return detail::as_size(x.chain(y, x, V(0.5) / y));
}

// `slope` is written in terms of the argument x and the result y.
#define JO_DUAL_UNARY(name, slope)                \
  template <class V, int K>                       \
  JO_FN Dual<V, K> name(const Dual<V, K>& dual) { \
    const V x = dual.value, y = name(x);          \
    return Dual<V, K>::chain(y, dual, slope);     \
  }

// clang-format off
JO_DUAL_UNARY(rsqrt, V(-0.5) * y * y * y)
JO_DUAL_UNARY(cbrt, V(1.0 / 3) / (y * y))
JO_DUAL_UNARY(exp, y)
JO_DUAL_UNARY(exp_nonpositive, y)
JO_DUAL_UNARY(exp2, V(0.6931471805599453) * y)
JO_DUAL_UNARY(expm1, y + 1)
JO_DUAL_UNARY(log, 1 / x)
JO_DUAL_UNARY(log2, V(1.4426950408889634) / x)
JO_DUAL_UNARY(log10, V(0.4342944819032518) / x)
JO_DUAL_UNARY(log1p, 1 / (1 + x))
JO_DUAL_UNARY(sin, cos(x))
JO_DUAL_UNARY(cos, -sin(x))
JO_DUAL_UNARY(tan, 1 + y * y)
JO_DUAL_UNARY(asin, rsqrt((1 - x) * (1 + x)))
JO_DUAL_UNARY(acos, -rsqrt((1 - x) * (1 + x)))
JO_DUAL_UNARY(atan, 1 / (1 + x * x))
JO_DUAL_UNARY(sinh, cosh(x))
JO_DUAL_UNARY(cosh, sinh(x))
JO_DUAL_UNARY(tanh, (1 - y) * (1 + y))
JO_DUAL_UNARY(asinh, 1 / hypot(x, V(1)))
JO_DUAL_UNARY(acosh, rsqrt(x - 1) * rsqrt(x + 1))
JO_DUAL_UNARY(atanh, 1 / ((1 - x) * (1 + x)))
JO_DUAL_UNARY(erf, V(1.1283791670955126) * exp(-x * x))
JO_DUAL_UNARY(erfc, V(-1.1283791670955126) * exp(-x * x))
JO_DUAL_UNARY(erfinv, V(0.886226925452758) * exp(y * y))
JO_DUAL_UNARY(lgamma, digamma(x))
JO_DUAL_UNARY(digamma, zeta(2, x))
JO_DUAL_UNARY(i0e, i1e(x) - sign(x) * y)
JO_DUAL_UNARY(i1e, select(abs(value_of(x)) < 0x1p-60, V(0.5), i0e(x) - y * sign(x) - y / x))
JO_DUAL_UNARY(sigmoid, y * (1 - y))
JO_DUAL_UNARY(softplus, sigmoid(x))
// clang-format on
#undef JO_DUAL_UNARY

// Functions that look at the value alone.
#define JO_DUAL_FLAT(name, ...)                 \
  template <class V, int K>                     \
  JO_FN __VA_ARGS__ name(const Dual<V, K>& x) { \
    return name(x.value);                       \
  }
JO_DUAL_FLAT(floor, Dual<V, K>)
JO_DUAL_FLAT(ceil, Dual<V, K>)
JO_DUAL_FLAT(trunc, Dual<V, K>)
JO_DUAL_FLAT(round, Dual<V, K>)
JO_DUAL_FLAT(isnan, typename Dual<V, K>::Mask)
JO_DUAL_FLAT(isinf, typename Dual<V, K>::Mask)
JO_DUAL_FLAT(isfinite, typename Dual<V, K>::Mask)
#undef JO_DUAL_FLAT

template <class V, int K>
JO_FN Dual<V, K> sign(const Dual<V, K>& x) {
  detail::note_sign(x);
  return sign(x.value);
}

template <class V, int K>
JO_FN typename Dual<V, K>::Mask signbit(const Dual<V, K>& x) {
  detail::note_sign(x);
  return signbit(value_of(x));
}

template <class M, class A, class B>
JO_FN detail::DualOf<A, B> select(const M& mask, const A& a, const B& b) {
  return detail::DualOf<A, B>::pick(mask, a, b);
}

template <class A, class B>
JO_FN detail::DualOf<A, B> min(const A& first, const B& second) {
  const detail::DualOf<A, B> a = first, b = second;
  return detail::extremum(min(a.value, b.value), value_of(a) < value_of(b), a,
                          value_of(b) < value_of(a), b);
}

template <class A, class B>
JO_FN detail::DualOf<A, B> max(const A& first, const B& second) {
  const detail::DualOf<A, B> a = first, b = second;
  return detail::as_size(detail::extremum(max(a.value, b.value), value_of(a) > value_of(b), a,
                                          value_of(b) > value_of(a), b));
}

template <class A, class B, class C>
JO_FN detail::DualOf<A, B, C> clamp(const A& x, const B& low, const C& high) {
  return min(max(detail::DualOf<A, B, C>(x), low), high);
}

template <class A, class B, class C>
JO_FN detail::DualOf<A, B, C> fma(const A& first, const B& second, const C& third) {
  const detail::DualOf<A, B, C> a = first, b = second, c = third;
  auto y = a * b + c;
  y.value = fma(a.value, b.value, c.value);
  return y;
}

template <class A, class B>
JO_FN detail::DualOf<A, B> copysign(const A& first, const B& second) {
  const detail::DualOf<A, B> a = first, b = second;
  const auto sign = detail::unit_sign(a.value);
  detail::note_sign(b);
  return a.chain(copysign(a.value, b.value), a, select(signbit(b.value), -sign, sign));
}

// Both slopes are 0 at the origin, as for the absolute value of a complex zero in JAX.
template <class A, class B>
JO_FN detail::DualOf<A, B> hypot(const A& first, const B& second) {
  const detail::DualOf<A, B> a = first, b = second;
  const auto y = hypot(a.value, b.value), divisor = detail::one_if_zero(y);
  return detail::as_size(a.chain(y, a, a.value / divisor, b, b.value / divisor));
}

template <class A, class B>
JO_FN detail::DualOf<A, B> atan2(const A& first, const B& second) {
  const detail::DualOf<A, B> a = first, b = second;
  const auto r = 1 / hypot(a.value, b.value);  // a * a + b * b could overflow or vanish.
  return a.chain(atan2(a.value, b.value), a, b.value * r * r, b, -a.value * r * r);
}

template <class A, class B>
JO_FN detail::DualOf<A, B> pow(const A& first, const B& second) {
  const detail::DualOf<A, B> a = first, b = second;
  using V = decltype(+a.value);
  const V y = pow(a.value, b.value);
  // A call into libm may set errno, so the compiler would keep it even for a dead argument.
  V by_a = V(0), by_b = V(0);
  if (a.live)
    by_a = select(value_of(a) == 0 && value_of(b) == 0, V(0), b.value * pow(a.value, b.value - 1));
  if (b.live) by_b = y * log(detail::one_if_zero(a.value));
  return a.chain(y, a, by_a, b, by_b);
}

template <class A, class B>
JO_FN detail::DualOf<A, B> fmod(const A& first, const B& second) {
  const detail::DualOf<A, B> a = first, b = second;
  const auto y = fmod(a.value, b.value);
  return a.chain(y, a, 1, b, round((y - a.value) / b.value));
}

template <class S, class X>
JO_FN detail::DualOf<S, X> polygamma(const S& n, const X& x) {
  detail::require_plain_order<S>();
  return x.chain(polygamma(n, x.value), x, polygamma(n + 1, x.value));
}

template <class S, class X>
JO_FN detail::DualOf<S, X> zeta(const S& s, const X& q) {
  detail::require_plain_order<S>();
  return q.chain(zeta(s, q.value), q, -double(s) * zeta(s + 1, q.value));
}

}  // namespace jo

#if !defined(__CUDACC_RTC__)
#include <limits>

// Without this, a body that starts a search from numeric_limits<T>::max() would start it from 0.
template <class V, int K>
struct std::numeric_limits<jo::Dual<V, K>> : std::numeric_limits<typename jo::Dual<V, K>::Scalar> {
#define JO_LIMIT(name)                                        \
  static JO_FN jo::Dual<V, K> name() { return name##_value; } \
  static constexpr auto name##_value = std::numeric_limits<typename jo::Dual<V, K>::Scalar>::name();
  JO_LIMIT(min)
  JO_LIMIT(max)
  JO_LIMIT(lowest)
  JO_LIMIT(epsilon)
  JO_LIMIT(round_error)
  JO_LIMIT(infinity)
  JO_LIMIT(quiet_NaN)
  JO_LIMIT(denorm_min)
#undef JO_LIMIT
};
#endif
