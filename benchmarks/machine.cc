// Multiplies and adds in registers, as fast as the processor can.
#include <jax_ops/op.h>

struct MultiplyAdd {
  void operator()(jo::In<float> seed, int64_t steps, jo::Out<float> flops,
                  jo::Out<float> sink) const {
    using V = jo::Vec<float>;
    // Enough independent chains to fill the pipelines, and few enough to stay in 16 registers.
    constexpr int chains = 12;
    V sums[chains];
    for (int k = 0; k < chains; ++k) sums[k] = *seed + k;
    const V factor = *seed, term = *seed / 2;
    for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll chains
      for (V& sum : sums) sum = jo::fma(sum, factor, term);
    }
    V total = 0;
#pragma GCC unroll chains
    for (const V& sum : sums) total += sum;
    *sink = jo::reduce_sum(total);
    *flops = 2.0f * chains * V::size * steps;
  }
};

JO_LIBRARY(m) {
  m.op("multiply_add(seed: float32, *, steps: int) -> (flops: float32, sink: float32)")
      .each(MultiplyAdd{}, jo::cpu_only);
}
