// RMS normalisation, written for one row, with a fused backward pass.
#include <jax_ops/op.h>

struct RmsNorm {
  template <class T>
  JO_FN void operator()(jo::In<T, 1> x, jo::In<T, 1> w, double eps, jo::Out<T, 1> y,
                        jo::Out<T> rstd) const {
    const int64_t d = x.size();
    const T r = jo::rsqrt(jo::sum<T>(d, [&](auto i) { return x[i] * x[i]; }) / d + T(eps));
    jo::for_lanes<T>(d, [&](auto i) { y[i] = x[i] * r * w[i]; });
    *rstd = r;
  }
};

// Each row adds its share to dw, and the library sums the rows without a copy for each.
struct RmsNormGrad {
  template <class T>
  JO_FN void operator()(jo::In<T, 1> x, jo::In<T, 1> w, jo::In<T> rstd, jo::In<T, 1> dy,
                        jo::Out<T, 1> dx, jo::Acc<T, 1> dw) const {
    const int64_t d = x.size();
    const T r = *rstd;
    const T pull = jo::sum<T>(d, [&](auto i) { return dy[i] * w[i] * x[i]; }) * r * r / d;
    jo::for_lanes<T>(d, [&](auto i) {
      dx[i] = (dy[i] * w[i] - x[i] * pull) * r;
      dw[i] += dy[i] * x[i] * r;
    });
  }
};

JO_LIBRARY(m) {
  m.op("rms_norm(x: T[d], w: T[d], *, eps: float = 1e-6) -> (y: T[d], rstd: saved compute[T])")
      .each(RmsNorm{})
      .vjp("rms_norm_grad");
  m.op("rms_norm_grad(x: T[d], w: T[d], rstd: compute[T], dy: T[d]) -> (dx: T[d], dw: like w)")
      .each(RmsNormGrad{});
}
