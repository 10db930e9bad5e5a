// Uses every part of the headers from code that is both host and device code. It is only compiled.
#include <jax_ops/math.h>

using jo::detail::is_same;

static_assert(sizeof(jo::half) == 2 && __is_trivially_copyable(jo::half));
static_assert(is_same<jo::Compute<jo::bfloat16>, float> && is_same<jo::Compute<int>, int>);
static_assert(is_same<decltype(0.1 * jo::Vec<float>()), jo::Vec<float>>);
static_assert(is_same<decltype(jo::select(jo::Vec<double>() > 0, 1, 0)), jo::Vec<double>>);
static_assert(is_same<decltype(jo::exp(jo::half())), float>);
static_assert(is_same<decltype(jo::sqrt(2)), double>);
static_assert(is_same<decltype(jo::max(1, 2)), int>);

// Overloads for other kinds of number must not meet a better or an equal match.
struct Other {};
namespace jo {
template <class A>
JO_HOST_DEVICE Other pow(A, Other);
}
static_assert(is_same<decltype(jo::pow(2.0, Other())), Other>);
static_assert(is_same<decltype(jo::pow(jo::Vec<float>(), Other())), Other>);

template <class X>
JO_FN X formula(X x) {
  x = jo::select(x > 0 && !jo::isnan(x), jo::fma(x, 2, 1), 0) + jo::clamp(x, 0, 1);
  return jo::sigmoid(x) + jo::softplus(x) + jo::pow(2, x) + jo::erfinv(x) + jo::sin(x) +
         jo::floor(x) + jo::round(x) + jo::fmod(x, 3) + jo::lgamma(x) + jo::polygamma(2, x) +
         jo::i0e(x) + jo::i1e(x);
}

JO_FN void everything(float* f, double* d, uint32_t* u, jo::half* h, jo::bfloat16* b, int n) {
  using F = jo::Vec<float>;
  F x = formula(F::load(h, n) + F::load(b)), y;
  jo::interleave(x, F::iota(), x, y), jo::deinterleave(x, y, x, y);
  x.store(h), y.store(b, n);
  formula(jo::Vec<double>::load(d)).store(d, n);
  *h += formula(*f) + jo::reduce_max(x) + jo::reduce_sum(jo::convert<double>(y));
  auto hi = jo::convert<uint32_t>(x), lo = jo::bit_cast<uint32_t>(y);
  jo::mul_wide(hi, 0xd2511f53, hi, lo);
  (hi / lo >> 3).store(u);
}

void on_host(float* f, double* d, uint32_t* u, jo::half* h, jo::bfloat16* b, int n) {
  everything(f, d, u, h, b, n);
}

#if defined(__CUDACC__)
__global__ void on_device(float* f, double* d, uint32_t* u, jo::half* h, jo::bfloat16* b, int n) {
  everything(f, d, u, h, b, n);
}
#endif
