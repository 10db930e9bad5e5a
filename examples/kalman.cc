// The log-likelihood of a linear Gaussian state-space model, by the Kalman filter. There is no
// gradient code: `.autodiff()` derives it. kalman.py samples the model's parameters with NumPyro.
#include <jax_ops/op.h>

// x[t + 1] = a x[t] + noise of covariance q, and y[t] = c . x[t] + noise of variance r.
struct Kalman {
  template <class T>
  JO_FN void operator()(jo::In<T, 1> y, jo::In<T, 2> a, jo::In<T, 2> q, jo::In<T, 1> c, jo::In<T> r,
                        jo::Out<T> log_likelihood, jo::Scratch<T> vectors,
                        jo::Scratch<T> matrices) const {
    const int64_t n = c.size();
    T *mean = vectors.data(), *pc = mean + n, *updated = pc + n;
    T *p = matrices.data(), *ap = p + n * n;
    auto dot = [n](const T* u, const T* v) {
      T total = 0;
      for (int64_t k = 0; k < n; ++k) total += u[k] * v[k];
      return total;
    };
    for (int64_t i = 0; i < n; ++i) {
      mean[i] = 0;
      for (int64_t j = 0; j < n; ++j) p[i * n + j] = i == j;
    }

    T total = 0;
    for (T observed : y) {
      for (int64_t i = 0; i < n; ++i) pc[i] = dot(p + i * n, c.data());
      const T variance = dot(c.data(), pc) + *r, error = observed - dot(c.data(), mean);
      total += jo::log(6.283185307179586 * variance) + error * error / variance;
      for (int64_t i = 0; i < n; ++i) {
        const T gain = pc[i] / variance;
        updated[i] = mean[i] + gain * error;
        for (int64_t j = 0; j < n; ++j) p[i * n + j] -= gain * pc[j];
      }
      // p is symmetric, so its rows serve as its columns.
      for (int64_t i = 0; i < n; ++i) {
        mean[i] = dot(&a(i, 0), updated);
        for (int64_t j = 0; j < n; ++j) ap[i * n + j] = dot(&a(i, 0), p + j * n);
      }
      for (int64_t i = 0; i < n; ++i) {
        for (int64_t j = 0; j <= i; ++j) {
          p[i * n + j] = p[j * n + i] = dot(ap + i * n, &a(j, 0)) + (q(i, j) + q(j, i)) / 2;
        }
      }
    }
    *log_likelihood = -total / 2;
  }
};

JO_LIBRARY(m) {
  m.op("kalman(y: T[t], a: T[n, n], q: T[n, n], c: T[n], r: T) -> T")
      .each<float, double>(Kalman{})
      .scratch("3 * n")
      .scratch("2 * n * n")
      .autodiff();
}
