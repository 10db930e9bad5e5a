// Random ops. The backward pass draws the same bits again, so neither noise nor mask is stored.
#include <jax_ops/op.h>

struct NoisyRelu {
  template <class X>
  JO_FN X operator()(X x, jo::Random<X> random) const {
    return jo::max(x + random.normal(), 0);
  }
};

struct Dropout {
  template <class X>
  JO_FN X operator()(X x, jo::Random<X> random, double rate) const {
    return jo::select(random.uniform() < rate, 0, x * (1 / (1 - rate)));
  }
};

JO_LIBRARY(m) {
  m.op("noisy_relu(x: T, key: Key) -> T").elementwise(NoisyRelu{});
  // Dropout is linear and its own transpose, so the backward pass needs only the key.
  m.op("dropout(x: T, key: Key, *, rate: float = 0.5) -> T")
      .elementwise(Dropout{})
      .transpose("x", "dropout_grad")
      .shape([](jo::Shapes& s) {
        const double rate = s.attr<double>("rate");
        JO_CHECK(rate >= 0 && rate <= 1, "rate must lie in [0, 1], but is ", rate);
      });
  m.op("dropout_grad(dout: T, key: Key, *, rate: float) -> T").elementwise(Dropout{});
}
