// `.autodiff()` bodies whose branches hide a derivative, and others whose branches are harmless.
#include <jax_ops/op.h>

#include <algorithm>
#include <cmath>

using jo::In, jo::Out;

// The square root of a, from the guess `unit`. `how` is the test that stops or steers the steps.
template <class T>
T root(T a, double unit, std::string_view how) {
  using jo::abs;
  const double square = unit * unit;
  T x = how == "own guess" ? a / unit : T(unit), low = 0, high = 4 * unit;
  if (how == "own bound") high = 3 * a / unit;
  for (int i = 0; i < 40; ++i) {
    const T miss = x * x - a, next = (x + a / x) / 2;
    if (how == "bisection" || how == "own bound") {
      (miss > 0 ? high : low) = x;
      x = (low + high) / 2;
    } else if (how == "sign") {
      x -= jo::sign(miss) * std::ldexp(unit, -i);
    } else if (how == "copysign") {
      x -= jo::copysign(T(std::ldexp(unit, -i)), miss);
    } else if (((how == "absolute" || how == "own guess") && abs(miss) < 1e-5 * square) ||
               (how == "loose" && abs(miss) < 1e-3 * square) ||
               (how == "scaled" && abs(miss) / (1e-6 * square + 1e-5 * abs(a)) <= 1) ||
               (how == "step" && abs(next - x) <= 1e-6 * abs(x)) ||
               (how == "squares" && miss / square * (miss / square) < 1e-10) ||
               (how == "ratio" && x * x / a < 1.00001 && x * x / a > 0.99999) ||
               (how == "digits" && jo::log10(abs(miss) / square + 1e-30) < -5) ||
               (how == "margin" && abs(miss) - 1e-5 * square < 0) ||
               (how == "unchanged" && next == x)) {
      break;
    } else {
      x = next;
    }
  }
  return x;
}

// A multiple of the root of x[0], plus the other elements.
struct Root {
  template <class T>
  void operator()(In<T> gain, In<T, 1> x, double unit, std::string_view how, Out<T> y) const {
    *y = *gain * root(x[0], unit, how);
    for (int64_t i = 1; i < x.size(); ++i) *y += x[i];
  }
};

struct GuessedRoot {
  template <class T>
  void operator()(In<T, 1> x, In<T> guess, Out<T> y) const {
    *y = root(x[0], jo::value_of(*guess), "ratio");
  }
};

struct SparseDot {
  template <class T>
  void operator()(In<T, 1> a, In<T, 1> x, Out<T> y) const {
    *y = 0;
    for (int64_t i = 0; i < a.size(); ++i) {
      if (a[i] > 0 || a[i] < 0) *y += a[i] * x[i];
    }
  }
};

struct Harmless {
  template <class T>
  void operator()(In<T, 1> x, In<T> level, std::string_view how, Out<T> y,
                  jo::Scratch<T> sorted) const {
    const int64_t n = x.size();
    const T c = *level;
    T total = 0;
    for (int64_t i = 0; i < n; ++i) {
      const T v = sorted[i] = x[i], gap = v - c;
      if (how == "relu") total += gap > 0 ? gap : T(0);
      if (how == "max") total = i == 0 || v > total ? v : total;
      if (how == "peak") total = v > total ? v : c * total;
      if (how == "count") total += v > c;
      if (how == "mask") total += v > c ? v : T(0);
      if (how == "sign") total += jo::sign(gap) * v;
      if (how == "band") total += jo::abs(gap) < 0.01 ? c : v;
      if (how == "huber") total += jo::abs(gap) < 0.01 ? 50 * gap * gap : jo::abs(gap) - 0.005;
      if (how == "entropy") total += v < 1e-10 ? T(0) : v * jo::log(v);
      if (how == "inversions") {
        for (int64_t j = 0; j < i; ++j) total += x[j] > v;
      }
    }
    if (how == "ranks") {
      std::stable_sort(&sorted[0], &sorted[0] + n);
      for (int64_t i = 0; i < n; ++i) total += sorted[i] * i;
    }
    *y = total;
  }
};

JO_LIBRARY(m) {
  m.op("root(gain: T, x: T[n], *, unit: float, how: str) -> T")
      .each<float, double>(Root{})
      .autodiff();
  m.op("guessed_root(x: T[n], guess: T) -> T").each<float>(GuessedRoot{}).autodiff();
  m.op("sparse_dot(a: T[n], x: T[n]) -> T").each<float>(SparseDot{}).autodiff();
  m.op("harmless(x: T[n], level: T, *, how: str) -> T")
      .each<float, double>(Harmless{})
      .scratch("n")
      .autodiff();
}
