// Elementwise ops for the tests.
#include <jax_ops/op.h>

struct Axpy {
  template <class X>
  JO_FN X operator()(X a, X x, X y) const {
    return a * x + y;
  }
};
struct Polar {
  template <class X>
  JO_FN auto operator()(X r, X angle) const {
    return jo::results(r * jo::exp(angle), r * angle);
  }
};
struct Wave {
  template <class X>
  JO_FN auto operator()(X r, X angle) const {
    return jo::results(r * jo::Complex<X>(r, angle * angle), r + angle);
  }
};
struct GuardedRoot {
  template <class X>
  JO_FN X operator()(X x) const {
    return jo::select(x > 0, jo::sqrt(x), 0);
  }
};
struct Tenth {
  template <class X>
  JO_FN X operator()(X x) const {
    return 0.1 * x;
  }
};
struct Power {
  template <class X>
  JO_FN X operator()(X x, X y) const {
    return jo::pow(x, y);
  }
};
struct Divide {
  template <class X>
  JO_FN X operator()(X a, X b) const {
    return a / b;
  }
};
struct Greater {
  template <class X>
  JO_FN auto operator()(X a, X b) const {
    return a > b;
  }
};
struct Product {
  template <class X>
  JO_FN X operator()(X a, X b) const {
    return a * b;
  }
};
struct Step {
  template <class X>
  JO_FN auto operator()(X p, X g, double rate) const {
    return jo::results(p - rate * g * p, g * g);
  }
};
struct Horner {
  template <class X>
  JO_FN X operator()(X x, jo::List<double> coefficients) const {
    X total = 0;
    for (double c : coefficients) total = total * x + c;
    return total;
  }
};
struct Draws {
  template <class X>
  JO_FN auto operator()(X x, jo::Random<X>& random) const {
    X uniform = random.uniform(), normal = random.normal();
    return jo::results(x + uniform, x * x * normal, x + random.integers(-3, 7));
  }
};
struct Bits {
  template <class X>
  JO_FN X operator()(jo::Random<X> random, X x) const {
    return x + random.bits();
  }
};

JO_LIBRARY(m) {
  m.op("axpy(a: T, x: T, y: T) -> T").elementwise(Axpy{});
  m.op("polar(r: T, angle: T) -> (u: T, v: T)").elementwise<float, double>(Polar{});
  m.op("wave(r: T, angle: T) -> (complex[T], T)").elementwise<jo::bfloat16, float>(Wave{});
  m.op("guarded_root(x: T) -> T").elementwise<float>(GuardedRoot{});
  m.op("tenth(x: T) -> T").elementwise<float, double, jo::complex64>(Tenth{});
  m.op("power(x: T, y: T) -> T").elementwise<float>(Power{});
  m.op("divide(a: T, b: T) -> T").elementwise<int8_t, int32_t, jo::complex64>(Divide{});
  m.op("greater(a: T, b: T) -> bool").elementwise<float>(Greater{});
  m.op("times(x: T, n: int32) -> T").elementwise<jo::bfloat16, float>(Product{});
  m.op("weigh(x: T, w: T) -> like w").elementwise(Product{});
  m.op("product(a: T, b: T) -> T").elementwise<float, double>(Product{}, jo::no_autodiff);
  m.op("step(p: mut T, g: T, *, rate: float = 0.5) -> (square: T)").elementwise<float>(Step{});
  m.op("horner(x: T, *, coefficients: list[float]) -> T").elementwise<float>(Horner{});
  m.op("draws(x: T, key: Key) -> (uniform: T, normal: T, integer: T)")
      .elementwise<float, double>(Draws{});
  m.op("bits(key: Key, x: T) -> T").elementwise<uint32_t>(Bits{});
  m.op("twice(x: T) -> T").elementwise<float>([](auto x) { return x + x; });
}
