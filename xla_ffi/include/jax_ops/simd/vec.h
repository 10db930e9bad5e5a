// Vec and Mask, their operators, and select.
//
// A Vec is one of three things: a scalar (N = 1), a compiler vector of at most one register, or a
// pair of Vecs of half its size. GCC would lower comparisons on an oversized compiler vector lane
// by lane; pairs instead give independent instruction streams, interleaved. Device code has no
// compiler vectors, so there the pairs go all the way down to scalars.
#pragma once

#include "jax_ops/half.h"

namespace jo {

template <class T, int N = lanes<T>>
struct Vec;
template <class T, int N = lanes<T>>
struct Mask;

namespace detail {

template <class T>
inline constexpr bool is_scalar = is_number<T> || is_float16<T> || is_same<T, long double>;
template <class T>
inline constexpr bool is_vec = false;
template <class T, int N>
inline constexpr bool is_vec<Vec<T, N>> = true;
template <class T>
inline constexpr bool is_signed = T(-1) < T(1);
template <class T>
inline constexpr bool never = false;

template <class T>
using SignedOf =
    If<sizeof(T) == 8, int64_t, If<sizeof(T) == 4, int32_t, If<sizeof(T) == 2, int16_t, int8_t>>>;
template <class T>
using UnsignedOf = If<sizeof(T) == 8, uint64_t,
                      If<sizeof(T) == 4, uint32_t, If<sizeof(T) == 2, uint16_t, uint8_t>>>;

// Keeps a parameter out of template argument deduction, so that a scalar converts to it.
template <class T>
using Exactly = typename EnableIfImpl<true, T>::type;

template <class T, int N>
inline constexpr bool is_pair = N > 1 && (on_device || N * int(sizeof(T)) > register_bytes);
// Whether the vector fills a register of some width exactly, as an instruction needs.
template <class T, int N>
inline constexpr bool is_register = !is_pair<T, N> && N * sizeof(T) >= 16;

template <class T, int N, bool Pair = is_pair<T, N>>
struct Storage {
#if !defined(JO_SIMD_DEVICE)
  typedef T type __attribute__((vector_size(N * sizeof(T))));
  typedef T unaligned __attribute__((vector_size(N * sizeof(T)), aligned(1), may_alias));
#endif
};
template <class T>
struct Storage<T, 1, false> {
  using type = T;
};
template <class T, int N>
struct Storage<T, N, true> {
  struct type {
    Vec<T, N / 2> lo, hi;
  };
};
template <class T, int N>
using Raw = typename Storage<T, N>::type;

// The type in which + - * wrap. Narrow scalars would be promoted to int, which may not overflow.
template <class T, int N>
using Wrapping = Raw<If<is_float<T>, T, If<N == 1 && sizeof(T) < 4, uint32_t, UnsignedOf<T>>>, N>;

template <class U, class T, int N>
JO_FN Vec<U, N> cast(const Vec<T, N>& v);
template <class T, int N>
JO_FN bool any_set(const Vec<T, N>& v);

}  // namespace detail

// The lanes' bits, read as U.
template <class U, class T, int N>
JO_FN Vec<U, N> bit_cast(const Vec<T, N>& v) {
  static_assert(sizeof(U) == sizeof(T), "jo::bit_cast needs lane types of equal size");
  Vec<U, N> r;
  if constexpr (detail::is_pair<T, N>) {
    r.raw.lo = bit_cast<U>(v.raw.lo), r.raw.hi = bit_cast<U>(v.raw.hi);
  } else if constexpr (N == 1) {
    r.raw = detail::copy_bits<U>(v.raw);
  } else {
    r.raw = (detail::Raw<U, N>)v.raw;
  }
  return r;
}
template <class U, class T, detail::EnableIf<detail::is_scalar<T>> = 0>
JO_FN U bit_cast(T x) {
  return detail::copy_bits<U>(x);
}

// One truth value a lane, from comparing two Vec<T, N>.
template <class T, int N>
struct Mask {
  static constexpr int size = N;
  using Bits = Vec<detail::SignedOf<T>, N>;
  Bits bits;  // Each lane is 0 or -1.

  Mask() = default;
  template <class B, detail::EnableIf<detail::is_same<B, bool>> = 0>
  JO_FN Mask(B value) : bits(-int(value)) {}
  template <class U>
  JO_FN Mask(const Mask<U, N>& other) : bits(detail::cast<detail::SignedOf<T>>(other.bits)) {}
  JO_FN explicit Mask(const Bits& lanes) : bits(lanes) {}

  JO_FN Mask operator&(const Mask& b) const { return Mask(bits & b.bits); }
  JO_FN Mask operator|(const Mask& b) const { return Mask(bits | b.bits); }
  JO_FN Mask operator^(const Mask& b) const { return Mask(bits ^ b.bits); }
  JO_FN Mask operator&&(const Mask& b) const { return Mask(bits & b.bits); }
  JO_FN Mask operator||(const Mask& b) const { return Mask(bits | b.bits); }
  JO_FN Mask operator!() const { return Mask(~bits); }
  JO_FN Mask operator~() const { return Mask(~bits); }
  JO_FN Mask& operator&=(const Mask& b) { return *this = *this & b; }
  JO_FN Mask& operator|=(const Mask& b) { return *this = *this | b; }
  JO_FN Mask& operator^=(const Mask& b) { return *this = *this ^ b; }

  JO_FN bool operator[](int i) const { return bits[i] != 0; }
  JO_FN bool any() const { return detail::any_set(bits); }
  JO_FN bool all() const { return !detail::any_set(~bits); }

  JO_FN explicit operator bool() const {
    static_assert(
        detail::never<T>,
        "a comparison of vectors has one answer a lane, so `if` and `?:` cannot use it: "
        "write jo::select(condition, a, b). A loop that runs until it converges needs its exact "
        "derivative: put it in jo::with_slopes, or in an .each kernel with a def_jvp rule");
    return false;
  }
};

#define JO_MASK_OPERATOR(op)                                                         \
  template <class B, class T, int N, detail::EnableIf<detail::is_same<B, bool>> = 0> \
  JO_FN Mask<T, N> operator op(B a, const Mask<T, N>& b) {                           \
    return b op Mask<T, N>(a);                                                       \
  }                                                                                  \
  template <class B, class T, int N, detail::EnableIf<detail::is_same<B, bool>> = 0> \
  JO_FN Mask<T, N> operator op(const Mask<T, N>& a, B b) {                           \
    return a op Mask<T, N>(b);                                                       \
  }
JO_MASK_OPERATOR(&)
JO_MASK_OPERATOR(|)
JO_MASK_OPERATOR(^)
JO_MASK_OPERATOR(&&)
JO_MASK_OPERATOR(||)
#undef JO_MASK_OPERATOR

template <class T, int N>
JO_FN bool any(const Mask<T, N>& m) {
  return m.any();
}
template <class T, int N>
JO_FN bool all(const Mask<T, N>& m) {
  return m.all();
}
JO_FN bool any(bool b) { return b; }
JO_FN bool all(bool b) { return b; }

namespace detail {

template <class T, int N>
JO_FN Vec<T, N> blend(const Vec<SignedOf<T>, N>& m, const Vec<T, N>& a, const Vec<T, N>& b) {
  Vec<T, N> r;
  if constexpr (is_pair<T, N>) {
    r.raw.lo = blend(m.raw.lo, a.raw.lo, b.raw.lo), r.raw.hi = blend(m.raw.hi, a.raw.hi, b.raw.hi);
  } else if constexpr (N == 1) {
    r.raw = m.raw ? a.raw : b.raw;
  } else if constexpr (register_bytes > 16 && is_register<T, N> && sizeof(T) > 1) {
    // Not for bytes: under AVX-512, GCC 12.2 drops a negation of their mask.
    r.raw = m.raw < 0 ? a.raw : b.raw;
  } else {
    using I = Raw<SignedOf<T>, N>;
    r.raw = (Raw<T, N>)((m.raw & (I)a.raw) | (~m.raw & (I)b.raw));
  }
  return r;
}

// The vector type that a binary function of A and B works in. No other pair of types has one.
template <class A, class B, class = int>
struct CommonVecImpl {};
template <class T, int N>
struct CommonVecImpl<Vec<T, N>, Vec<T, N>, int> {
  using type = Vec<T, N>;
};
template <class T, int N, class S>
struct CommonVecImpl<Vec<T, N>, S, EnableIf<is_scalar<S>>> {
  using type = Vec<T, N>;
};
template <class S, class T, int N>
struct CommonVecImpl<S, Vec<T, N>, EnableIf<is_scalar<S>>> {
  using type = Vec<T, N>;
};
template <class A, class B>
using CommonVec = typename CommonVecImpl<A, B>::type;

// The same for two plain scalars, by the rules of C++.
template <class A, class B, bool = is_scalar<A> && is_scalar<B>>
struct CommonScalarImpl {};
template <class A, class B>
struct CommonScalarImpl<A, B, true> {
  using type = If<is_same<A, B>, Compute<A>, decltype(Compute<A>() + Compute<B>())>;
};
template <class A, class B>
using CommonScalar = typename CommonScalarImpl<A, B>::type;

}  // namespace detail

// a where the mask holds, else b. Both are evaluated; a NaN in the one not chosen does no harm.
template <class T, int N, class A, class B, class V = detail::CommonVec<A, B>>
JO_FN V select(const Mask<T, N>& m, const A& a, const B& b) {
  return detail::blend<typename V::Scalar, N>(typename V::Mask(m).bits, a, b);
}
template <class T, int N, class A, class B,
          detail::EnableIf<detail::is_scalar<A> && detail::is_scalar<B>> = 0>
JO_FN Vec<T, N> select(const Mask<T, N>& m, A a, B b) {
  return detail::blend<T, N>(m.bits, a, b);
}
template <class A, class B>
JO_FN detail::CommonVec<A, B> select(bool condition, const A& a, const B& b) {
  return condition ? detail::CommonVec<A, B>(a) : detail::CommonVec<A, B>(b);
}
template <class A, class B>
JO_FN detail::CommonScalar<A, B> select(bool condition, A a, B b) {
  return condition ? detail::CommonScalar<A, B>(a) : detail::CommonScalar<A, B>(b);
}

template <class T, int N>
struct Vec {
  static_assert(detail::is_float<T> || detail::is_integer<T>,
                "a Vec holds float, double or an integer type; for half and bfloat16 use "
                "Vec<float>, whose load and store convert");
  static_assert(N > 0 && (N & (N - 1)) == 0, "the size of a Vec must be a power of two");

  static constexpr int size = N;
  using Scalar = T;
  using Mask = jo::Mask<T, N>;

  detail::Raw<T, N> raw;

  Vec() = default;
  template <class S, detail::EnableIf<detail::is_scalar<S>> = 0>
  JO_FN Vec(S s) {
    if constexpr (pair) {
      raw.lo = s, raw.hi = s;
    } else if constexpr (N == 1) {
      raw = T(s);
    } else {
      raw = T(s) - Raw{};  // Adding zero would lose the sign of -0.
    }
  }

  // 0, 1, ..., N - 1.
  JO_FN static Vec iota();

  // S is T or, for float, half or bfloat16. No alignment is needed. The forms with n touch the
  // first n elements alone; n may be anything.
  template <class S>
  JO_FN static Vec load(const S* p);
  template <class S>
  JO_FN static Vec load(const S* p, int64_t n, T fill = 0);
  template <class S>
  JO_FN void store(S* p) const;
  template <class S>
  JO_FN void store(S* p, int64_t n) const;

  JO_FN T operator[](int i) const {
    if constexpr (pair) {
      return i < N / 2 ? raw.lo[i] : raw.hi[i - N / 2];
    } else if constexpr (N == 1) {
      return raw;
    } else {
      return raw[i];
    }
  }

#define JO_LANEWISE(op, check, ...)                                     \
  friend JO_FN Vec operator op(const Vec& a, const Vec& b) {            \
    static_assert(check, "operator" #op " needs a Vec of integers");    \
    Vec r;                                                              \
    if constexpr (pair) {                                               \
      r.raw.lo = a.raw.lo op b.raw.lo, r.raw.hi = a.raw.hi op b.raw.hi; \
    } else {                                                            \
      __VA_ARGS__;                                                      \
    }                                                                   \
    return r;                                                           \
  }                                                                     \
  JO_FN Vec& operator op## = (const Vec& b) { return *this = *this op b; }
#define JO_WRAPPING(op, check) \
  JO_LANEWISE(op, check, using W = detail::Wrapping<T, N>; r.raw = (Raw)((W)a.raw op(W) b.raw))

  JO_WRAPPING(+, true)
  JO_WRAPPING(-, true)
  JO_WRAPPING(*, true)
  JO_WRAPPING(&, integer)
  JO_WRAPPING(|, integer)
  JO_WRAPPING(^, integer)

  // Integer division and shifts are total, with XLA's results.
  JO_LANEWISE(
      /, true,
      if constexpr (integer) {
        r.raw = a.raw / safe_divisor(a, b).raw;
        r = select(b == 0, -1, r);
      } else { r.raw = a.raw / b.raw; })
  JO_LANEWISE(%, integer, r.raw = a.raw % safe_divisor(a, b).raw; r = select(b == 0, a, r))
  JO_LANEWISE(<<, integer, using W = detail::Wrapping<T, N>;
              r.raw = (Raw)((W)a.raw << (W)(b & (width - 1)).raw);
              r = select((b & -width) == 0, r, 0))
  JO_LANEWISE(>>, integer, r.raw = a.raw >> (b & (width - 1)).raw;
              r = select((b & -width) == 0, r, a >> width))
#undef JO_WRAPPING
#undef JO_LANEWISE

  friend JO_FN Vec operator<<(const Vec& a, int64_t n) {
    static_assert(integer, "operator<< needs a Vec of integers");
    Vec r;
    if constexpr (pair) {
      r.raw.lo = a.raw.lo << n, r.raw.hi = a.raw.hi << n;
    } else {
      r.raw = uint64_t(n) < width ? (Raw)((detail::Wrapping<T, N>)a.raw << int(n)) : Raw{};
    }
    return r;
  }
  friend JO_FN Vec operator>>(const Vec& a, int64_t n) {
    static_assert(integer, "operator>> needs a Vec of integers");
    Vec r;
    if constexpr (pair) {
      r.raw.lo = a.raw.lo >> n, r.raw.hi = a.raw.hi >> n;
    } else if constexpr (detail::is_signed<T>) {
      r.raw = a.raw >> (uint64_t(n) < width ? int(n) : width - 1);
    } else {
      r.raw = uint64_t(n) < width ? (Raw)(a.raw >> int(n)) : Raw{};
    }
    return r;
  }
  JO_FN Vec& operator<<=(int64_t n) { return *this = *this << n; }
  JO_FN Vec& operator>>=(int64_t n) { return *this = *this >> n; }

  JO_FN Vec operator+() const { return *this; }
  JO_FN Vec operator~() const { return *this ^ Vec(-1); }
  JO_FN Vec operator-() const {
    Vec r;
    if constexpr (pair) {
      r.raw.lo = -raw.lo, r.raw.hi = -raw.hi;
    } else {
      r.raw = (Raw)(-(detail::Wrapping<T, N>)raw);
    }
    return r;
  }

#define JO_COMPARISON(op)                                                                       \
  friend JO_FN Mask operator op(const Vec& a, const Vec& b) {                                   \
    Mask m;                                                                                     \
    if constexpr (pair) {                                                                       \
      m.bits.raw.lo = (a.raw.lo op b.raw.lo).bits, m.bits.raw.hi = (a.raw.hi op b.raw.hi).bits; \
    } else if constexpr (N == 1) {                                                              \
      m.bits.raw = a.raw op b.raw ? -1 : 0;                                                     \
    } else {                                                                                    \
      m.bits.raw = (detail::Raw<detail::SignedOf<T>, N>)(a.raw op b.raw);                       \
    }                                                                                           \
    return m;                                                                                   \
  }
  JO_COMPARISON(==)
  JO_COMPARISON(!=)
  JO_COMPARISON(<)
  JO_COMPARISON(<=)
  JO_COMPARISON(>)
  JO_COMPARISON(>=)
#undef JO_COMPARISON

 private:
  using Raw = detail::Raw<T, N>;
  static constexpr bool pair = detail::is_pair<T, N>;
  static constexpr bool integer = detail::is_integer<T>;
  static constexpr int width = 8 * sizeof(T);

  // 1 in the lanes that would trap, which makes MIN / -1 = MIN and MIN % -1 = 0.
  JO_FN static Vec safe_divisor(const Vec& a, const Vec& b) {
    Mask traps = b == 0;
    if constexpr (detail::is_signed<T>) traps |= (a == (uint64_t(1) << (width - 1))) & (b == -1);
    return select(traps, 1, b);
  }
};

namespace detail {
// Its result is deduced, so that the assertion comes before any other error.
template <class T>
JO_FN auto refuse_mixed_lanes() {
  static_assert(never<T>,
                "these vectors have different lane types, and none converts by itself: write "
                "jo::convert<float>(v), with the type to compute in");
}
}  // namespace detail

#define JO_MIXED_LANES(op)                                                                \
  template <class T, int N, class U, int M, detail::EnableIf<!detail::is_same<T, U>> = 0> \
  JO_FN auto operator op(const Vec<T, N>& a, const Vec<U, M>&) {                          \
    return detail::refuse_mixed_lanes<T>(), a;                                            \
  }
JO_MIXED_LANES(+)
JO_MIXED_LANES(-)
JO_MIXED_LANES(*)
JO_MIXED_LANES(/)
JO_MIXED_LANES(+=)
JO_MIXED_LANES(-=)
JO_MIXED_LANES(*=)
JO_MIXED_LANES(/=)
#undef JO_MIXED_LANES

}  // namespace jo
