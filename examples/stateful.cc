// Ops with state: an object that is made at a compiled call's first run, and kept for later ones.
#include <jax_ops/op.h>

#include <cmath>
#include <numeric>
#include <vector>

// The least that state can be: something worked out once from an attribute.
struct LeakyRelu {
  struct Slope {
    double value;
    explicit Slope(double degrees) : value(std::tan(degrees * M_PI / 180)) {}
  };

  template <class T>
  void operator()(const jo::Context& ctx, jo::In<T> x, double degrees, jo::Out<T> y) const {
    *y = *x > 0 ? *x : *x * ctx.state<Slope>(degrees).value;
  }
};

// State that a kernel writes to. One call holds it at a time, so it needs no lock.
struct ScaledGemm {
  template <class T>
  struct Plan {
    T alpha;
    std::vector<T> column;
    Plan(double alpha, int64_t k) : alpha(alpha), column(k) {}
  };

  template <class T>
  void operator()(jo::Context& ctx, jo::Batch<jo::In<T, 2>> a, jo::Batch<jo::In<T, 2>> b,
                  double alpha, jo::Batch<jo::Out<T, 2>> c) const {
    const int64_t k = a.dim(1);
    Plan<T>& plan = ctx.state<Plan<T>>(alpha, k);
    for (int64_t item = 0; item < c.count(); ++item) {
      for (int64_t j = 0; j < c.dim(1); ++j) {
        for (int64_t p = 0; p < k; ++p) plan.column[p] = plan.alpha * b[item](p, j);
        for (int64_t i = 0; i < c.dim(0); ++i) {
          c[item](i, j) =
              std::inner_product(plan.column.begin(), plan.column.end(), &a[item](i, 0), T(0));
        }
      }
    }
  }
};

// State that pays: a plan holds the n sines and cosines that every transform of that length needs.
struct Fft {
  template <class C>
  struct Plan {
    std::vector<C> twiddles;
    std::vector<int64_t> reversed;
    explicit Plan(int64_t n) : twiddles(n), reversed(n) {
      for (int64_t i = 1; i < n; ++i) {
        twiddles[i] = C(std::cos(2 * M_PI * i / n), -std::sin(2 * M_PI * i / n));
        reversed[i] = reversed[i / 2] / 2 + i % 2 * (n / 2);
      }
      twiddles[0] = 1;
    }
  };

  template <class C>
  void operator()(const jo::Context& ctx, jo::In<C, 1> x, jo::Out<C, 1> y) const {
    const int64_t n = x.size();
    const Plan<C>& plan = ctx.state<Plan<C>>(n);
    for (int64_t i = 0; i < n; ++i) y[i] = x[plan.reversed[i]];
    for (int64_t half = 1, step = n / 2; half < n; half *= 2, step /= 2) {
      for (int64_t start = 0; start < n; start += 2 * half) {
        for (int64_t i = 0; i < half; ++i) {
          const C even = y[start + i], odd = y[start + half + i] * plan.twiddles[i * step];
          y[start + i] = even + odd;
          y[start + half + i] = even - odd;
        }
      }
    }
  }
};

// What changes from call to call is no state of this kind, but a `mut` array.
struct Tick {
  template <class X>
  JO_FN X operator()(X count) const {
    return count + 1;
  }
};

JO_LIBRARY(m) {
  m.op("leaky_relu(x: T, *, degrees: float = 0.0) -> T").each(LeakyRelu{});
  m.op("scaled_gemm(a: T[m, k], b: T[k, n], *, alpha: float = 1.0) -> T[m, n]")
      .cpu<float, double>(ScaledGemm{});
  m.op("fft(x: T[n]) -> T[n]").each<jo::complex64, jo::complex128>(Fft{}).shape([](jo::Shapes& s) {
    const int64_t n = s.size("n");
    JO_CHECK(n > 0 && (n & (n - 1)) == 0, "n must be a power of two, but is ", n);
  });
  m.op("tick(count: mut int32)").elementwise<int32_t>(Tick{});
}
