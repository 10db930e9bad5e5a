// What the examples leave out of the ways to reach a GPU.
#include <jax_ops/op.h>

struct Noisy {
  template <class X>
  JO_FN X operator()(X x, jo::Random<X> random, X w, jo::List<int> terms) const {
    return jo::tanh(x * w) * random.normal() + terms[1];
  }
};

struct Bits {
  template <class X>
  JO_FN X operator()(X x, jo::Random<X> random) const {
    return x + random.bits();
  }
};

struct Rotate {
  template <class X>
  JO_FN X operator()(X z) const {
    return jo::exp(z);
  }
};

struct GatherUp {
  JO_FN void operator()(jo::Mut<float, 1> x, jo::List<jo::In<float, 1>> more,
                        jo::Scratch<float> copy, jo::Out<int32_t, 1> marks) const {
    for (int64_t i = 0; i < x.size(); ++i) copy[i] = x[i] + more[0][i] * more[1][i];
    for (int64_t i = 0; i < x.size(); ++i) x[i] = copy[x.size() - 1 - i];
    marks[1] = 1;
  }
};

struct Length {
  template <class T>
  JO_FN void operator()(jo::In<T, 1> x, jo::Out<T> y) const {
    *y = jo::sqrt(jo::sum<T>(x.size(), [&](auto i) { return x[i] * x[i]; }));
  }
};

struct Weigh {
  template <class T>
  JO_FN void operator()(jo::In<T, 1> x, jo::Key key, jo::In<T, 1> w, jo::Out<T, 1> y,
                        jo::Acc<T, 1> total) const {
    for (int64_t i = 0; i < x.size(); ++i) {
      y[i] = w[i] * key.at<float>(i).uniform();
      total[i] += x[i];
    }
  }
};

struct Tally {
  JO_FN void operator()(jo::In<int32_t> bin, jo::In<float> x, jo::In<float, 1>,
                        jo::Acc<float, 1> sums) const {
    sums[*bin] += *x;
  }
};

struct Host {
  void operator()(jo::In<float> x, jo::Out<float> y) const { *y = std::stof(std::to_string(*x)); }
};

__global__ void copy_first(const float* from, float* to) {
  if (threadIdx.x == 0) *to = *from;
}

void through_workspace(jo::Context& ctx, jo::Batch<jo::In<float>> x, int block,
                       jo::Batch<jo::Out<float>> y) {
  float* between = ctx.workspace<float>(1);
  copy_first<<<1, block, 0, ctx.stream()>>>(x.data(), between);
  copy_first<<<1, block, 0, ctx.stream()>>>(between, y.data());
}

JO_LIBRARY(m) {
  m.op("noisy(x: T, key: Key, w: T, *, terms: list[int]) -> T")
      .elementwise<jo::bfloat16, float>(Noisy{});
  m.op("bits(x: T, key: Key) -> T").elementwise<uint32_t>(Bits{});
  m.op("rotate(z: T) -> T").elementwise<jo::complex64>(Rotate{});
  m.op("gather_up(x: mut T[n], more: list[T[n]]) -> int32[2] = -1").each(GatherUp{}).scratch("n");
  m.op("length(x: T[n]) -> T").each<float>(Length{}).autodiff();
  m.op("weigh(x: T[n], key: Key, w: T[n]) -> (y: T[n], total: like w)")
      .each<jo::bfloat16, float>(Weigh{});
  m.op("tally(bin: int32, x: float32, table: float32[n]) -> like table").each(Tally{});
  m.op("greedy(x: T, *, block: int) -> T").cuda(through_workspace, jo::only_launches);
  m.op("host(x: T) -> T").each(Host{}, jo::cpu_only);
  m.op("lambda_(x: T) -> T").elementwise<float>([](auto x) { return x; });
  m.op("device(x: T, *, block: int) -> T").cuda(through_workspace);
}
