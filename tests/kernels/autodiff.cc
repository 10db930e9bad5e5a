// `.autodiff()` ops for the tests.
#include <jax_ops/op.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <thread>

using jo::In, jo::Mut, jo::Out;

struct Everything {
  template <class T>
  void operator()(const jo::Context& ctx, Mut<T, 1> state, jo::List<In<T, 1>> terms,
                  jo::Optional<In<T>> gain, In<int32_t> times, double shift, Out<T> least,
                  Out<int32_t, 1> counts, jo::Scratch<T> old) const {
    const int64_t n = state.size();
    T* total = ctx.workspace<T>(n);
    jo::for_lanes<T>(n, [&](auto i) { old[i] = state[i]; });
    for (int64_t i = 0; i < n; ++i) total[i] = shift;
    for (auto term : terms) {
      ctx.parallel_for(n, 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) total[i] += jo::sin(term[i]) * old[n - 1 - i];
      });
    }
    const T squares = jo::sum<T>(n, [&](auto i) { return old[i] * old[i]; });
    *least = std::numeric_limits<T>::max();
    for (int64_t i = 0; i < n; ++i) {
      state[i] = total[i] * (gain ? **gain : T(1)) / squares * (counts[0] * *times);
      if (state[i] < *least) *least = state[i];
    }
    counts[1] = int(*least);
  }
};

struct Functions {
  template <class T>
  void operator()(In<T, 1> x, Out<T> y) const {
    using namespace jo;
    *y = lgamma(x[0]) * pow(x[1], x[2]) + max(x[0], x[1]) * hypot(x[1], x[2]) +
         select(x[2] > 5, sqrt(x[2] - 5), tanh(x[2])) / value_of(x[0]) + polygamma(1, x[1]);
  }
};

struct Noisy {
  template <class T>
  void operator()(jo::Key key, In<T, 1> x, Out<T, 1> y) const {
    jo::for_lanes<T>(x.size(), [&](auto i) { y[i] = x[i] * x[i] * key.at<T>(i).normal(); });
  }
};

template <class T>
JO_FN T newton(T mean, T e, double tolerance = 1e-13) {
  T anomaly = mean;
  for (int i = 0; i < 10; ++i) {
    const T miss = anomaly - e * jo::sin(anomaly) - mean;
    if (jo::all(jo::abs(miss) < tolerance)) break;
    anomaly -= miss / (1 - e * jo::cos(anomaly));
  }
  return anomaly;
}

template <class T>
JO_FN T newton_with_rule(T mean, T e) {
  auto slopes = [](auto anomaly, auto, auto e) {
    const auto by_mean = 1 / (1 - e * jo::cos(anomaly));
    return jo::results(by_mean, by_mean * jo::sin(anomaly));
  };
  return jo::with_slopes([](auto mean, auto e) { return newton(mean, e); }, slopes, mean, e);
}

template <class T>
JO_FN T bisection(T mean, T e, int steps = 45) {
  T low = mean - 1, high = mean + 1;
  for (int i = 0; i < steps; ++i) {
    const T middle = (low + high) / 2;
    const auto above = middle - e * jo::sin(middle) > mean;
    low = jo::select(above, low, middle), high = jo::select(above, middle, high);
  }
  return low;
}

// Kepler's equation, and other bodies with a doubtful branch. `x` is the mean anomaly, e, and 1.
struct Branching {
  template <class T>
  void operator()(In<T, 1> x, std::string_view how, Out<T> y) const {
    JO_CHECK(x[1] >= 0, "e is ", x[1]);
    if (how == "newton") *y = newton(x[0], x[1]);
    if (how == "loose") *y = newton(x[0], x[1], 1e-4);
    if (how == "coarse") *y = newton(x[0], x[1], 1e-2);
    if (how == "squares") *y = x[0] + (x[1] * x[1] < 1e-8 ? T(0) : x[1]);
    if (how == "huber") *y = jo::abs(x[1]) < 0.01 ? 50 * x[1] * x[1] : jo::abs(x[1]) - 0.005;
    if (how == "shrink") *y = jo::abs(x[1]) < 1e-4 ? T(0) : x[1] - jo::copysign(1e-4, x[1]);
    if (how == "vouched") *y = jo::abs(jo::value_of(x[1])) < 0.01 ? T(0) : x[1];
    if (how == "rule") *y = newton_with_rule(x[0], x[1]);
    if (how == "bisection") *y = bisection(x[0], x[1]);
    if (how == "short bisection") *y = bisection(x[0], x[1], 11);
    if (how == "indicator") *y = jo::abs(x[1]) < 0.01 ? 0 : 1;
    if (how == "shortcut") *y = x[1] == 0 ? T(0) : x[0] * x[1];
    if (how == "series")
      *y = jo::abs(x[1]) < 1e-4 ? x[0] + x[1] / 2 : x[0] + jo::expm1(x[1]) / x[1] - 1;
    if (how == "kink") *y = x[0] - 1 < 1e-6 ? T(1e-6) : x[0] - 1;
    if (how == "library") {
      *y = jo::with_slopes([](double v) { return j0(v); }, [](double, double v) { return -j1(v); },
                           x[0]);
    }
    if (how == "thread") std::thread([&] { *y = x[0] * x[1]; }).join();
    if (how == "endless") {
      *y = x[0];
      for (int i = 0; i < 50'000'000; ++i) *y *= x[2];
    }
    *y *= x[2];
  }
};

struct Threshold {
  template <class T>
  void operator()(In<T> x, Out<T> y) const {
    *y = jo::abs(*x) < 0.01 ? T(0) : *x;
  }
};

struct Interpolate {
  template <class T>
  void operator()(In<T, 1> knots, In<T, 1> values, In<T> x, Out<T> y) const {
    const T at = *x * 1;
    const int64_t j = std::upper_bound(knots.begin() + 1, knots.end() - 1, at) - knots.begin();
    *y = values[j - 1] +
         (at - knots[j - 1]) / (knots[j] - knots[j - 1]) * (values[j] - values[j - 1]);
  }
};

struct Square {
  template <class T>
  void operator()(In<T> z, Out<T> y) const {
    *y = *z * *z;
  }
};

enum class Way { newton, rule, held, bisection, endless, checked };

template <Way How>
struct Kepler {
  template <class X>
  JO_FN X operator()(X mean, X e) const {
    if constexpr (How == Way::newton) return newton(mean, e);
    if constexpr (How == Way::rule) return newton_with_rule(mean, e);
    if constexpr (How == Way::bisection) return bisection(mean, e);
    JO_CHECK(How != Way::checked || (e >= 0).all(), "e is negative");
    X anomaly = mean;
    for (int i = 0; i < 8 || How == Way::endless; ++i) {
      const X miss = anomaly - e * jo::sin(anomaly) - mean,
              next = anomaly - miss / (1 - e * jo::cos(anomaly));
      const auto done = jo::abs(miss) < 1e-13;
      if (How == Way::endless && done.all()) break;
      anomaly = How == Way::held ? jo::select(done, anomaly, next) : next;
    }
    return anomaly;
  }
};

// Other ways to stop or steer a solver, and then loops of choices that are no solvers.
struct Steered {
  template <class X>
  X operator()(X mean, X e, X bound, std::string_view how) const {
    using jo::select;
    X x = mean;
    for (double width = 0.5; width > 1e-4; width /= 2) {
      const X miss = x - e * jo::sin(x) - mean, next = x - miss / (1 - e * jo::cos(x));
      if (how == "argument") x = select(jo::abs(miss) < bound, x, next);
      if (how == "both sides") x = select((miss < 1e-12) & (miss > -1e-12), x, next);
      if (how == "equal") x = select(next == x, x, next);
      if (how == "copysign") x -= jo::copysign(X(width), miss);
      if (how == "sign") x -= width * jo::sign(miss);
      if (how == "either way") x = select(miss > 0, x - width, x + width);
      if (how == "one way") x = select(miss < 0, x + width, x);
      if (how == "remainder") x = select(x > width, x - width, x);
      if (how == "shrink")
        x = select(jo::abs(x * 1.5) < bound, 0, x * 1.5 - jo::copysign(bound, x));
      if (how == "raise") x = select(x < 7, x + 1, x);
    }
    return x;
  }
};

JO_LIBRARY(m) {
  m.op("steered(mean: T, e: T, bound: T, *, how: str) -> T")
      .elementwise<double>(Steered{}, jo::cpu_only);
  m.op("everything(state: mut T[n], terms: list[T[n]], gain: T | None, times: int32, *, "
       "shift: float = 0.5) -> (least: T, counts: int32[2] = 3)")
      .each<jo::bfloat16, float>(Everything{})
      .scratch("n")
      .autodiff();
  m.op("functions(x: T[n]) -> T").each<double>(Functions{}).autodiff();
  m.op("noisy(key: Key, x: T[n]) -> T[n]").each<float>(Noisy{}).autodiff();
  m.op("branching(x: T[n], *, how: str) -> T").each<double>(Branching{}).autodiff();
  m.op("threshold(x: T) -> T").each<float>(Threshold{}).autodiff();
  m.op("interpolate(knots: T[n], values: T[n], x: T) -> T").each<float>(Interpolate{}).autodiff();
  m.op("square(z: T) -> T").each<float, jo::complex64>(Square{}).autodiff();
  m.op("newton(mean: T, e: T) -> T").elementwise<double>(Kepler<Way::newton>{});
  m.op("rule(mean: T, e: T) -> T").elementwise<double>(Kepler<Way::rule>{});
  m.op("held(mean: T, e: T) -> T").elementwise<double>(Kepler<Way::held>{});
  m.op("bisection(mean: T, e: T) -> T").elementwise<double>(Kepler<Way::bisection>{});
  m.op("endless(mean: T, e: T) -> T").elementwise<double>(Kepler<Way::endless>{});
  m.op("checked(mean: T, e: T) -> T").elementwise<double>(Kepler<Way::checked>{});
}
