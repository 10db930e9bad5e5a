// Applies the operations of simd.h to arrays. test_vectors.py lists the results in the same order.
#include <jax_ops/math.h>
#include <sys/mman.h>

#include "harness.h"

using jo::detail::is_float;
using jo::detail::is_same;

// Appends whole vectors to the answer.
template <class T>
struct Writer {
  T* next;
  template <int N>
  void operator()(jo::Vec<T, N> v) {
    v.store(next), next += N;
  }
  template <int N>
  void operator()(jo::Mask<T, N> m) {
    (*this)(jo::select(m, 1, 0));
  }
};

template <class T, int N>
void operators(jo::Vec<T, N> a, jo::Vec<T, N> b, Writer<T>& put) {
  using V = jo::Vec<T, N>;
  put(a + b), put(a - b), put(a * b), put(a / b), put(-a), put(V(a) += 3);
  put(a < b), put(a <= b), put(a == b), put((a > 0 && !(b >= 1)) ^ (a != b || false));
  put(jo::select(a > b, a, 7)), put(jo::min(a, b)), put(jo::max(a, b)), put(jo::abs(a));
  put(jo::sign(a)), put(jo::clamp(a, 2, 9));
  put(V(jo::reduce_max(a))), put(V(jo::reduce_min(a))), put(V(jo::reduce_sum(V::iota() + 1)));
  put(V((a == b).any())), put(V((a != b).all())), put(V(a[N - 1])), put(V::iota());
  V lo, hi;
  jo::interleave(a, b, lo, hi), put(lo), put(hi);
  jo::deinterleave(a, b, lo, hi), put(lo), put(hi);
  if constexpr (is_float<T>) {
    put(0.1 * a), put(V(-0.0)), put(jo::fma(a, 0.5, b));
  } else {
    put(a % b), put(a & b), put(a | b), put(a ^ b), put(~a);
    put(a << b), put(a >> b), put(a << 3), put(a >> 3), put(a << 64), put(a >> 64);
  }
  if constexpr (is_same<T, uint32_t>) jo::mul_wide(a, b, hi, lo), put(hi), put(lo);
}

// Memory after this address cannot be read or written.
char* fence() {
  constexpr int page = 1 << 16;
  static auto p = (char*)mmap(0, 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mprotect(p, page, PROT_READ | PROT_WRITE)) abort();
  return p + page;
}

// For each n from -1 to N + 1: n elements loaded, and then the same stored back, plus one.
template <class V, class S>
void partial(const Request& r) {
  auto out = (typename V::Scalar*)r.out;
  for (int n = -1; n <= V::size + 1; ++n, out += 2 * V::size) {
    int size = n < 0 ? 0 : n > V::size ? V::size : n;
    S* p = (S*)memcpy(fence() - size * sizeof(S), r.a, size * sizeof(S));
    V v = V::load(p, n, 99);
    v.store(out), (v + 1).store(p, n);
    for (int i = 0; i < size; ++i) out[V::size + i] = p[i];
  }
}

template <class U, class T, int N>
bool convert(const Request& r) {
  for (int i = 0; i < r.count; i += N) {
    jo::convert<U>(jo::Vec<T, N>::load((T*)r.a + i)).store((U*)r.out + i);
  }
  return true;
}

template <class T, int N>
bool serve_lanes(const Request& r) {
  using V = jo::Vec<T, N>;
  if (r.asks("operators")) {
    Writer<T> put{(T*)r.out};
    for (int i = 0; i < r.count; i += N) operators(V::load((T*)r.a + i), V::load((T*)r.b + i), put);
    return true;
  }
  if (r.asks("partial")) return partial<V, T>(r), true;
  if (r.asks("to float32")) return convert<float, T, N>(r);
  if (r.asks("to float64")) return convert<double, T, N>(r);
  if constexpr (is_float<T>) {
    if (r.asks("to int32")) return convert<int32_t, T, N>(r);
    if (r.asks("to uint64")) return convert<uint64_t, T, N>(r);
  }
  return false;
}

template <class S, int N>
bool serve_float16(const Request& r) {
  using V = jo::Vec<float, N>;
  if (r.asks("partial")) return partial<V, S>(r), true;
  for (int i = 0; i < r.count; i += N) {
    if (r.is("float32")) {
      V::load((float*)r.a + i).store((S*)r.out + i);
    } else {
      V::load((S*)r.a + i).store((float*)r.out + i);
    }
  }
  return true;
}

template <int N>
bool serve_float16(const Request& r) {
  bool half = r.is("float16") || r.asks("to float16");
  return half ? serve_float16<jo::half, N>(r) : serve_float16<jo::bfloat16, N>(r);
}

// Every type at every width would take too long to compile. These cover scalars, parts of a
// register, whole registers and pairs.
bool serve(const Request& r) {
  if (r.is("float16") || r.is("bfloat16") || r.asks("to float16") || r.asks("to bfloat16")) {
    if (r.lanes == 1) return serve_float16<1>(r);
    return r.lanes == 4 ? serve_float16<4>(r) : serve_float16<16>(r);
  }
#define CASE(dtype, T, N) \
  if (r.is(dtype) && r.lanes == N) return serve_lanes<T, N>(r)
  CASE("float32", float, 1);
  CASE("float32", float, 2);
  CASE("float32", float, 16);
  CASE("float64", double, 4);
  CASE("int8", int8_t, 8);
  CASE("uint8", uint8_t, 4);
  CASE("int16", int16_t, 8);
  CASE("uint16", uint16_t, 1);
  CASE("int32", int32_t, 8);
  CASE("uint32", uint32_t, 1);
  CASE("uint32", uint32_t, 16);
  CASE("int64", int64_t, 2);
  CASE("uint64", uint64_t, 2);
  return false;
}
