// Complex numbers whose parts are floats, doubles, Vecs or Syms.
//
// On Sym these formulas are also differentiated. So a special case is selected only where the
// general formula has failed, and never as a shortcut (say for im == 0), which would lose a slope.
// Functions of the parts are called unqualified, to find those that symbolic.h declares later.
#pragma once

#include "jax_ops/config.h"
#include "jax_ops/math.h"
#include "jax_ops/simd.h"

namespace jo {
namespace detail {

// std::complex, known by its members, since its header is slow and NVRTC has none.
template <class Z, class = void>
inline constexpr bool is_std_complex = false;
template <class Z>
inline constexpr bool is_std_complex<Z, decltype(void(typename Z::value_type(Z().imag())))> = true;

}  // namespace detail

template <class V>
struct Complex {
  using Scalar = Complex<typename detail::If<detail::is_float<V>, Vec<V, 1>, V>::Scalar>;
  using Mask = decltype(V() < V());
  static constexpr int size = detail::If<detail::is_float<V>, Vec<V, 1>, V>::size;

  V re, im;

  Complex() = default;
  JO_FN constexpr Complex(const V& real) : re(real), im(0) {}
  template <class S, detail::EnableIf<detail::is_scalar<S>> = 0>
  JO_FN constexpr Complex(S real) : re(V(real)), im(0) {}
  template <class A, class B>
  JO_FN constexpr Complex(const A& real, const B& imag) : re(V(real)), im(V(imag)) {}
  template <class S, detail::EnableIf<detail::is_float<S>> = 0>
  JO_FN constexpr Complex(const Complex<S>& z) : re(V(z.re)), im(V(z.im)) {}

  template <class Z, detail::EnableIf<detail::is_std_complex<Z>> = 0>
  constexpr Complex(const Z& z) : re(V(z.real())), im(V(z.imag())) {}
  template <class Z, detail::EnableIf<detail::is_same<typename Z::value_type, V> &&
                                      detail::is_std_complex<Z>> = 0>
  constexpr operator Z() const {
    return Z(re, im);
  }

  // Reads `size` consecutive numbers.
  static JO_FN Complex load(const Scalar* p) {
    if constexpr (detail::is_float<V>) {
      return *p;
    } else {
      const auto* parts = reinterpret_cast<const typename V::Scalar*>(p);
      Complex z;
      deinterleave(V::load(parts), V::load(parts + size), z.re, z.im);
      return z;
    }
  }

  JO_FN void store(Scalar* p) const {
    if constexpr (detail::is_float<V>) {
      *p = *this;
    } else {
      auto* parts = reinterpret_cast<typename V::Scalar*>(p);
      V low, high;
      interleave(re, im, low, high);
      low.store(parts);
      high.store(parts + size);
    }
  }

  template <class B>
  JO_FN Complex& operator+=(const B& b) {
    return *this = *this + b;
  }
  template <class B>
  JO_FN Complex& operator-=(const B& b) {
    return *this = *this - b;
  }
  template <class B>
  JO_FN Complex& operator*=(const B& b) {
    return *this = *this * b;
  }
  template <class B>
  JO_FN Complex& operator/=(const B& b) {
    return *this = *this / b;
  }
};

using complex64 = Complex<float>;
using complex128 = Complex<double>;

namespace detail {

template <class T>
inline constexpr bool is_complex = is_std_complex<T>;
template <class V>
inline constexpr bool is_complex<Complex<V>> = true;

// The type in which two operands meet, if either is complex. A Vec or Sym wins over a plain
// number, and a double over a float, as in C++.
template <class A, class B>
struct CommonComplex {};
template <class B, bool = is_std_complex<B>>
struct PartOf {
  using type = B;
};
template <class Z>
struct PartOf<Z, true> {
  using type = typename Z::value_type;
};
template <class V, class Other>
struct CommonComplex<Complex<V>, Other> {
  using B = typename PartOf<Other>::type;
  using type = Complex<If<is_float<V> && (is_same<B, double> || !is_scalar<B>), B, V>>;
};
template <class A, class V>
struct CommonComplex<A, Complex<V>> : CommonComplex<Complex<V>, A> {};
template <class V, class W>
struct CommonComplex<Complex<V>, Complex<W>> {
  using type = Complex<If<is_float<V> && !is_same<W, float>, W, V>>;
};
template <class A, class B>
using ComplexOf = typename CommonComplex<A, B>::type;

// The product, but 0 for an overflowed size times a sine or cosine that is exactly 0.
template <class V>
JO_FN V scale_wave(const V& size, const V& wave) {
  return select(isinf(size) && wave == V(0), wave, size * wave);
}

}  // namespace detail

template <class V>
JO_FN V real(const Complex<V>& z) {
  return z.re;
}
template <class V>
JO_FN V imag(const Complex<V>& z) {
  return z.im;
}
template <class V>
JO_FN Complex<V> conj(const Complex<V>& z) {
  return {z.re, -z.im};
}
template <class V>
JO_FN V abs(const Complex<V>& z) {
  return hypot(z.re, z.im);
}
template <class V>
JO_FN V arg(const Complex<V>& z) {
  return atan2(z.im, z.re);
}

template <class V>
JO_FN Complex<V> operator+(const Complex<V>& z) {
  return z;
}
template <class V>
JO_FN Complex<V> operator-(const Complex<V>& z) {
  return {-z.re, -z.im};
}

template <class A, class B>
JO_FN detail::ComplexOf<A, B> operator+(const A& first, const B& second) {
  const detail::ComplexOf<A, B> a = first, b = second;
  return {a.re + b.re, a.im + b.im};
}

template <class A, class B>
JO_FN detail::ComplexOf<A, B> operator-(const A& first, const B& second) {
  const detail::ComplexOf<A, B> a = first, b = second;
  return {a.re - b.re, a.im - b.im};
}

template <class A, class B>
JO_FN detail::ComplexOf<A, B> operator*(const A& first, const B& second) {
  const detail::ComplexOf<A, B> a = first, b = second;
  if constexpr (!detail::is_complex<A>) {
    return {a.re * b.re, a.re * b.im};
  } else if constexpr (!detail::is_complex<B>) {
    return {a.re * b.re, a.im * b.re};
  } else {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
}

// Smith's method: both numbers are divided by the larger part of b, so |b|^2 is never formed.
template <class A, class B>
JO_FN detail::ComplexOf<A, B> operator/(const A& first, const B& second) {
  const detail::ComplexOf<A, B> a = first, b = second;
  if constexpr (!detail::is_complex<B>) {
    return {a.re / b.re, a.im / b.re};
  } else {
    using V = decltype(real(a));
    const auto wide = abs(b.re) >= abs(b.im);
    const V large = select(wide, b.re, b.im), small = select(wide, b.im, b.re);
    const V ratio = select(large == V(0), V(0), small / large);
    // Halving keeps the sums below finite, and is left out where it could underflow.
    const V scale = select(abs(large) > V(0.25), V(0.5), V(1));
    const V u = select(wide, a.re, a.im) * scale, v = select(wide, a.im, a.re) * scale;
    const V divisor = large * scale + small * scale * ratio;
    return {(u + v * ratio) / divisor, select(wide, v - u * ratio, u * ratio - v) / divisor};
  }
}

template <class A, class B>
JO_FN typename detail::ComplexOf<A, B>::Mask operator==(const A& first, const B& second) {
  const detail::ComplexOf<A, B> a = first, b = second;
  return a.re == b.re && a.im == b.im;
}

template <class A, class B>
JO_FN typename detail::ComplexOf<A, B>::Mask operator!=(const A& a, const B& b) {
  return !(a == b);
}

// The parts take their type from the mask too, so both choices may be complex scalars.
template <class M, class A, class B, class C = detail::ComplexOf<A, B>>
JO_FN auto select(const M& mask, const A& first, const B& second) {
  const C a = first, b = second;
  const auto re = select(mask, a.re, b.re);
  return Complex<decltype(+re)>(re, select(mask, a.im, b.im));
}

template <class V>
JO_FN Complex<V> exp(const Complex<V>& z) {
  const V size = exp(z.re);
  return {size * cos(z.im), detail::scale_wave(size, sin(z.im))};
}

template <class V>
JO_FN Complex<V> log(const Complex<V>& z) {
  // Near the unit circle, rounding |z| would lose all of its logarithm.
  const auto wide = abs(z.re) >= abs(z.im);
  const V large = select(wide, z.re, z.im), small = select(wide, z.im, z.re), size = abs(z);
  const V near = V(0.5) * log1p((large - 1) * (large + 1) + small * small);
  return {select(size > V(0.75) && size < V(1.5), near, log(size)), arg(z)};
}

template <class V>
JO_FN Complex<V> expm1(const Complex<V>& z) {
  // cos y - 1 = -2 sin(y / 2)^2
  const V half_sine = sin(V(0.5) * z.im);
  return {expm1(z.re) * cos(z.im) - 2 * half_sine * half_sine,
          detail::scale_wave(exp(z.re), sin(z.im))};
}

template <class V>
JO_FN Complex<V> log1p(const Complex<V>& z) {
  const Complex<V> far = log(Complex<V>(1 + z.re, z.im));
  const V near = V(0.5) * log1p(z.re * (2 + z.re) + z.im * z.im);
  return {select(abs(z.re) < V(0.5) && abs(z.im) < V(1), near, far.re), far.im};
}

template <class V>
JO_FN Complex<V> sqrt(const Complex<V>& z) {
  // The larger part of the root is sqrt((|re| + |z|) / 2). Scaling keeps that sum in range.
  const auto big = abs(z.re) > V(1) || abs(z.im) > V(1);
  const V scale = select(big, V(0.125), V(2)), x = z.re * scale, y = z.im * scale;
  const V root = sqrt(abs(x) + hypot(x, y)) * select(big, V(2), V(0.5));
  const auto right = z.re >= V(0);
  const V large = select(right, root, copysign(root, z.im));
  const V small = select(root == V(0), z.im, V(0.5) * z.im / large);
  const Complex<V> result(select(right, large, small), select(right, small, large));
  return select(isinf(z.im), Complex<V>(abs(z.im), z.im), result);
}

// A real scalar exponent that is a small whole number is done by multiplying, which is more
// accurate and has the right derivatives at 0.
template <class A, class B>
JO_FN detail::ComplexOf<A, B> pow(const A& base, const B& exponent) {
  using C = detail::ComplexOf<A, B>;
  const C z = base, w = exponent;
  if constexpr (detail::is_scalar<B>) {
    const double power = double(exponent), size = power < 0 ? -power : power;
    if (size <= 100 && size == int(size)) {
      C result = 1, square = z;
      for (int n = int(size); n; n >>= 1, square *= square) {
        if (n & 1) result *= square;
      }
      return power < 0 ? 1 / result : result;
    }
  }
  const auto at_zero = z == 0;
  const C general = exp(log(z) * exponent);
  return select(at_zero && w == 0, 1, select(at_zero && w.re > 0, select(w == 1, z, 0), general));
}

template <class V>
JO_FN Complex<V> sinh(const Complex<V>& z) {
  return {sinh(z.re) * cos(z.im), detail::scale_wave(cosh(z.re), sin(z.im))};
}

template <class V>
JO_FN Complex<V> cosh(const Complex<V>& z) {
  return {cosh(z.re) * cos(z.im), detail::scale_wave(sinh(z.re), sin(z.im))};
}

// (tanh x + i tan y) / (1 + i tanh x tan y), which stays finite where sinh and cosh do not.
template <class V>
JO_FN Complex<V> tanh(const Complex<V>& z) {
  const V a = tanh(z.re), b = tan(z.im), sech = 1 / cosh(z.re), divisor = 1 + a * a * b * b;
  return {a * (1 + b * b) / divisor, b * sech * sech / divisor};
}

template <class V>
JO_FN Complex<V> sin(const Complex<V>& z) {
  const Complex<V> w = sinh(Complex<V>(z.im, z.re));
  return {w.im, w.re};
}

template <class V>
JO_FN Complex<V> cos(const Complex<V>& z) {
  return cosh(Complex<V>(-z.im, z.re));
}

template <class V>
JO_FN Complex<V> tan(const Complex<V>& z) {
  const Complex<V> w = tanh(Complex<V>(z.im, z.re));
  return {w.im, w.re};
}

}  // namespace jo
