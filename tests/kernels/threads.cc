// Runs what each CUDA thread runs, one thread after another on the CPU.
#include <jax_ops/cuda/threads.h>
#include <jax_ops/op.h>

using namespace jo::detail;

struct Noisy {
  template <class X>
  JO_FN auto operator()(X x, jo::Random<X> random, X w, double shift) const {
    return jo::results(x * w + shift, x * random.uniform());
  }
};

struct Row {
  template <class T>
  JO_FN void operator()(jo::List<jo::In<T, 1>> xs, jo::Scratch<T> total, jo::Out<T, 1> y) const {
    for (int64_t i = 0; i < y.size(); ++i) total[i] = xs[0][i] + xs[1][i];
    for (int64_t i = 0; i < y.size(); ++i) y[i] = total[y.size() - 1 - i];
  }
};

constexpr int kThreads = 7;

template <template <class, class> class Form, class S>
struct Emulated : BodyBinder<typename Form<Noisy, Vector<S, 1>>::Code, S> {
  using Step = Form<Noisy, Vector<S, 1>>;
  static int run(const void*, const JoCall* call) {
    const ElementwiseThreads<Noisy, Step, S> threads(*call, StepArrays<Step>(*call),
                                                     Emulated::attributes({*call, false}));
    for (int thread = 0; thread < kThreads; ++thread) threads.run(Noisy{}, thread, kThreads);
    return 0;
  }
};

struct EmulatedRow : Each<Row, float> {
  static int run(const void*, const JoCall* call) {
    const EachThreads<Row, Each<Row, float>> threads{bind({*call, false}, kThreads),
                                                     Walk(*call, call->index_strides).size()};
    for (int thread = 0; thread < kThreads; ++thread) threads.run(Row{}, thread, kThreads);
    return 0;
  }
};

// Declares them as CUDA kernels, so that they get the calls that a GPU would.
struct Emulator : jo::OpBuilder {
  template <class S>
  void add_body() {
    add<Emulated<ValueStep, S>, S>(JO_PLATFORM_CUDA, JO_FORM_ELEMENTWISE, JO_PURPOSE_VALUE,
                                   nullptr);
    add<Emulated<DerivativeStep, S>, S>(JO_PLATFORM_CUDA, JO_FORM_ELEMENTWISE,
                                        JO_PURPOSE_DERIVATIVE, nullptr);
  }
  void add_row() {
    add<EmulatedRow, float>(JO_PLATFORM_CUDA, JO_FORM_EACH, JO_PURPOSE_VALUE, nullptr);
  }
};

JO_LIBRARY(m) {
  Emulator body{m.op("body(x: T, key: Key, w: T, *, shift: float = 1) -> (T, T)")
                    .elementwise<jo::half, float>(Noisy{})};
  body.add_body<jo::half>();
  body.add_body<float>();
  Emulator{m.op("row(xs: list[T[n]]) -> T[n]").each<float>(Row{}).scratch("n")}.add_row();
}
