// A matrix product that takes the whole call and splits it over XLA's threads itself. It is linear
// in each argument, so two transposes give both modes of its derivative.
#include <jax_ops/op.h>

// c = a b, where either factor may be read transposed.
template <bool FlipA, bool FlipB>
struct Gemm {
  template <class T>
  void operator()(jo::Context& ctx, jo::Batch<jo::In<T, 2>> a, jo::Batch<jo::In<T, 2>> b,
                  jo::Batch<jo::Out<T, 2>> c) const {
    const int64_t m = c.dim(0), n = c.dim(1), k = a.dim(FlipA ? 0 : 1);
    ctx.parallel_for(c.count() * m, 1 + 50000 / (1 + n * k), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const auto left = a[row / m], right = b[row / m];
        const auto out = c[row / m].row(row % m);
        for (int64_t j = 0; j < n; ++j) out[j] = 0;
        for (int64_t p = 0; p < k; ++p) {
          const T scale = FlipA ? left(p, row % m) : left(row % m, p);
          for (int64_t j = 0; j < n; ++j) out[j] += scale * (FlipB ? right(j, p) : right(p, j));
        }
      }
    });
  }
};

JO_LIBRARY(m) {
  m.op("gemm(a: T[m, k], b: T[k, n]) -> (c: T[m, n])")
      .cpu<float, double>(Gemm<false, false>{})
      .transpose("a", "gemm_da")
      .transpose("b", "gemm_db");
  m.op("gemm_da(dc: T[m, n], b: T[k, n]) -> T[m, k]").cpu<float, double>(Gemm<false, true>{});
  m.op("gemm_db(a: T[m, k], dc: T[m, n]) -> T[k, n]").cpu<float, double>(Gemm<true, false>{});
}
