// One pass over memory for a whole Adam step. `mut` arguments are updated where they lie.
#include <jax_ops/op.h>

// `rate` and `eps` have the bias corrections folded in. They change at every step, so they are
// arrays: as attributes they would compile the step again each time.
struct AdamUpdate {
  template <class X>
  JO_FN auto operator()(X m, X v, X g, X rate, X eps, double b1, double b2) const {
    m = b1 * m + (1 - b1) * g;
    v = b2 * v + (1 - b2) * g * g;
    return jo::results(m, v, -rate * m / (jo::sqrt(v) + eps));
  }
};

struct AdamStep {
  template <class X>
  JO_FN auto operator()(X p, X m, X v, X g, X rate, X eps, double b1, double b2) const {
    const auto [new_m, new_v, update] = AdamUpdate{}(m, v, g, rate, eps, b1, b2);
    return jo::results(p + update, new_m, new_v);
  }
};

JO_LIBRARY(m) {
  m.op("adam_step(p: mut T, m: mut T, v: mut T, g: T, rate: compute[T], eps: compute[T],"
       "          *, b1: float, b2: float)")
      .elementwise(AdamStep{});
  m.op("adam_update(m: mut T, v: mut T, g: T, rate: compute[T], eps: compute[T],"
       "            *, b1: float, b2: float) -> (update: T)")
      .elementwise(AdamUpdate{});
}
