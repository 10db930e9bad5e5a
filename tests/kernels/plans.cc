// States whose constructors and destructors count how many of them run at once, in a counter that
// two builds of this file can share.
#include <jax_ops/op.h>

#include <atomic>
#include <chrono>
#include <thread>

using jo::Batch, jo::Context, jo::In, jo::Out;

namespace {

struct Counter {
  std::atomic<int32_t> inside, overlaps, visits;

  void visit() {
    if (++inside > 1) ++overlaps;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    --inside, ++visits;
  }
};

template <int Kind>
struct Plan {
  Counter* counter;
  bool alive = true;

  Plan(int64_t address, int64_t) : counter(reinterpret_cast<Counter*>(address)) {
    counter->visit();
  }
  ~Plan() { counter->visit(), alive = false; }
};

// Asks for further states, from its own thread and from others.
struct Outer {
  const Plan<0>& first;

  Outer(const Context& ctx, int64_t address) : first(ctx.state<Plan<0>>(address, 0)) {
    ctx.parallel_for(4, 1, [&](int64_t begin, int64_t end) {
      for (int64_t k = begin; k < end; ++k) ctx.state<Plan<1>>(address, k);
    });
  }
  ~Outer() { first.counter->overlaps += !first.alive; }
};

void plan(Context& ctx, Batch<In<int32_t>> x, int64_t counter, Batch<Out<int32_t>> y) {
  ctx.state<Plan<2>>(counter, 0);
  ctx.state<Outer>(ctx, counter);
  *y[0] = *x[0];
}

}  // namespace

JO_LIBRARY(m) { m.op("plan(x: int32, *, counter: int) -> int32").cpu(plan); }
