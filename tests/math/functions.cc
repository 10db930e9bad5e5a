// Applies each function of math.h to arrays, by vectors of REGISTERS registers or by scalars.
#include <jax_ops/math.h>

#include "harness.h"

#if !defined(REGISTERS)
#define REGISTERS 1
#endif

// clang-format off
#define UNARY(X)                                                                                   \
  X(abs) X(sign) X(floor) X(ceil) X(trunc) X(round) X(sqrt) X(rsqrt) X(cbrt) X(exp) X(exp2)        \
  X(expm1) X(log) X(log2) X(log10) X(log1p) X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(sinh)   \
  X(cosh) X(tanh) X(asinh) X(acosh) X(atanh) X(erf) X(erfc) X(erfinv) X(sigmoid) X(softplus)       \
  X(exp_nonpositive) X(lgamma) X(digamma) X(i0e) X(i1e)
#define PREDICATE(X) X(isnan) X(isinf) X(isfinite) X(signbit)
#define BINARY(X) X(min) X(max) X(copysign) X(hypot) X(pow) X(atan2) X(fmod) X(polygamma) X(zeta)
// clang-format on

template <class V>
V (*find(const char* name))(V, V) {
#define CASE(f, value) \
  if (!strcmp(name, #f)) return [](V a, [[maybe_unused]] V b) -> V { return value; };
#define CASE_UNARY(f) CASE(f, jo::f(a))
#define CASE_PREDICATE(f) CASE(f, jo::select(jo::f(a), 1, 0))
#define CASE_BINARY(f) CASE(f, jo::f(a, b))
  UNARY(CASE_UNARY);
  PREDICATE(CASE_PREDICATE);
  BINARY(CASE_BINARY);
  return nullptr;
}

template <class T>
bool apply(const Request& r) {
  auto a = (const T*)r.a, b = (const T*)r.b;
  auto out = (T*)r.out;
#if defined(SCALAR)
  auto f = find<T>(r.name);
  for (int i = 0; f && i < r.count; ++i) out[i] = f(a[i], b[i]);
#else
  using V = jo::Vec<T, REGISTERS * jo::lanes<T> >;
  auto f = find<V>(r.name);
  for (int i = 0; f && i < r.count; i += V::size) f(V::load(a + i), V::load(b + i)).store(out + i);
#endif
  return f;
}

bool serve(const Request& r) { return r.is("float32") ? apply<float>(r) : apply<double>(r); }
