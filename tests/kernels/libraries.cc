// What wrapping a library needs, with no library.
#include <jax_ops/cache.h>
#include <jax_ops/op.h>

#include <atomic>
#include <chrono>
#include <thread>

using jo::Batch, jo::ColumnMajor, jo::Consumed, jo::In, jo::Out;

namespace {

void by_columns(ColumnMajor<In<float, 2>> a, Out<float, 1> stored, ColumnMajor<Out<float, 2>> b) {
  for (int64_t k = 0; k < a.size(); ++k) stored[k] = a.data()[k];
  for (int64_t i = 0; i < a.dim(0); ++i) {
    for (int64_t j = 0; j < a.dim(1); ++j) b(i, j) = a(i, j) + i;
  }
}

struct Spend {
  template <class T>
  void operator()(Consumed<T, 1> x, jo::Mut<int32_t> calls, In<T> scale, Out<T> total) const {
    *total = 0, ++*calls;
    for (T& value : x) *total += value * *scale, value = -1;
  }
};

void repeats(Batch<In<float>> x, Batch<In<float>>, Batch<Out<int32_t>> y) {
  for (int64_t i = 0; i < y.count(); ++i) *y[i] = x.repeats();
}

std::atomic<int32_t> made, alive;

struct Factors {
  float total = 0;
  std::atomic<bool> held{false};

  explicit Factors(In<float, 1> a) {
    for (float value : a) total += value;
    JO_CHECK(total != 0, "it is singular");
    ++made, ++alive;
  }
  ~Factors() { --alive; }
  int64_t bytes() const { return 1000; }
};

void solve(In<float, 1> a, In<float> b, Out<float> x) {
  static jo::Cache<Factors> cache(3500);
  const auto factors = cache.get(a);
  JO_CHECK(!factors->held.exchange(true), "two threads hold one object");
  std::this_thread::sleep_for(std::chrono::microseconds(100));
  *x = *b / factors->total;
  factors->held = false;
}

void census(Out<int32_t, 1> counts) { counts[0] = made, counts[1] = alive; }

}  // namespace

JO_LIBRARY(m) {
  m.op("by_columns(a: float32[m, n]) -> (stored: float32[m * n], b: float32[m, n])")
      .each(by_columns);
  m.op("spend(x: T[n], calls: mut int32, scale: T) -> (total: T)").each<jo::half, float>(Spend{});
  m.op("repeats(x: float32, other: float32) -> int32").cpu(repeats);
  m.op("solve(a: float32[n], b: float32) -> float32").each(solve);
  m.op("census() -> int32[2]").each(census);
}
