// Ops with one fault each. They are named for it.
#include <jax_ops/op.h>

#include <atomic>

using In = jo::In<float, 1>;
using Out = jo::Out<float, 1>;

// Copies x[begin + shift, end + shift) to y[begin, end), where the ends are relative to the size.
template <int Begin, int End, int Shift = 0>
struct Copy {
  void operator()(In x, Out y) const {
    for (int64_t i = Begin; i < x.size() + End; ++i) y.data()[i] = x.data()[i + Shift];
  }
};

struct WholeVectors {
  void operator()(In x, Out y) const {
    for (int64_t i = 0; i < (x.size() > 8 ? (x.size() + 7) / 8 * 8 : x.size()); ++i)
      y.data()[i] = 1;
  }
};

struct First {
  void operator()(In x, Out y, jo::Out<float> size) const {
    *size = x.size();
    y.data()[0] = 1;
    for (int64_t i = 1; i < x.size(); ++i) y[i] = 1;
  }
};

struct Update {
  void operator()(jo::Mut<float, 1> p, In g) const {
    for (int64_t i = 0; i <= g.size(); ++i) p.data()[i] += g.data()[i];
  }
};

struct Accumulate {
  void operator()(In x, jo::Out<float> y) const {
    for (int64_t i = 0; i < x.size(); ++i) *y += x[i];
  }
};

struct Scribble {
  void operator()(In x, Out y) const {
    for (int64_t i = 0; i < x.size(); ++i) y[i] = const_cast<float*>(x.data())[i] *= 2;
  }
};

struct Count {
  void operator()(jo::In<float> x, jo::Out<float> y) const {
    static std::atomic<int> calls;
    *y = *x + 1e-6f * (++calls % 7);
  }
};

struct Center {
  void operator()(In x, Out y) const {
    for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] - x[0];
  }
};

struct SharedWeight {
  void operator()(jo::Context&, jo::Batch<jo::In<float>> x, jo::Batch<jo::In<float>> w,
                  jo::Batch<jo::Out<float>> y) const {
    for (int64_t i = 0; i < y.count(); ++i) *y[i] = *x[i] * *w[0];
  }
};

struct Assign {
  void operator()(In x, In, jo::Acc<float, 1> dw) const {
    for (int64_t i = 0; i < x.size(); ++i) dw.data()[i] = x[i];
  }
};

struct BySize {
  template <class T>
  void operator()(jo::In<T> x, jo::Out<T> y) const {
    *y = *x * sizeof(T);
  }
};

JO_LIBRARY(m) {
  m.op("writes_before(x: float32[n]) -> float32[n]").each(Copy<-1, 0>{});
  m.op("writes_whole_vectors(x: float32[n]) -> float32[n]").each(WholeVectors{});
  m.op("writes_when_empty(x: float32[n]) -> (y: float32[n], size: float32)").each(First{});
  m.op("updates_past_end(p: mut float32[n], g: float32[n])").each(Update{});
  m.op("reads_past_end(x: float32[n]) -> float32[n]").each(Copy<0, 0, 1>{});
  m.op("skips_last(x: float32[n]) -> float32[n]").each(Copy<0, -1>{});
  m.op("never_zeroes(x: float32[n]) -> float32").each(Accumulate{});
  m.op("overwrites_input(x: float32[n]) -> float32[n]").each(Scribble{});
  m.op("counts_calls(x: float32) -> float32").each(Count{});
  m.op("admits_counting(x: float32) -> float32").each(Count{}).nondeterministic();
  m.op("not_parallel(x: float32[n]) -> float32[n]").each(Center{}).parallel("n");
  m.op("ignores_batched_weight(x: float32, w: float32) -> float32").cpu(SharedWeight{});
  m.op("assigns_share(x: float32[n], w: float32[n]) -> (dw: like w)").each(Assign{});
  m.op("differs_by_dtype(x: T) -> T").each<float, double>(BySize{});
}
