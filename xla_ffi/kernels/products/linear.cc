// y = activation(x w + b), and the three parts of its gradient.
#include "copy.h"
#include "gemm.h"
#include "int8.h"
#include "stacks.h"

namespace products {
namespace {

// An activation returns its value and sets its slope.
struct Identity {
  template <class V>
  JO_INLINE V operator()(V z, V& slope) const {
    slope = 1;
    return z;
  }
};

struct Relu {
  template <class V>
  JO_INLINE V operator()(V z, V& slope) const {
    slope = jo::select(z > 0, V(1), V(0));
    return jo::select(z < 0, 0, z);
  }
};

struct Silu {
  template <class V>
  JO_INLINE V operator()(V z, V& slope) const {
    const V gate = jo::sigmoid(z), y = z * gate;
    slope = jo::fma(y, 1 - gate, gate);
    return y;
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u).
struct Gelu {
  template <class V>
  JO_INLINE V operator()(V z, V& slope) const {
    constexpr double first = 1.5957691216057308, third = first * 0.044715;
    const V square = z * z, gate = jo::sigmoid(z * jo::fma(square, third, first)), y = z * gate;
    slope = jo::fma(y * (1 - gate), jo::fma(square, 3 * third, first), gate);
    return y;
  }
};

struct GeluExact {
  template <class V>
  JO_INLINE V operator()(V z, V& slope) const {
    const V gate = 0.5 * jo::erfc(z * -0.7071067811865476);
    slope = jo::fma(z * 0.3989422804014327, jo::exp(-0.5 * z * z), gate);
    return z * gate;
  }
};

// Works in place, on whole pairs of vectors. `slopes` may be null.
template <class Activation, class C>
void activate(C* values, C* slopes, int64_t count) {
  using V = jo::Vec<C, 2 * jo::lanes<C>>;
  V slope;
  for (int64_t j = 0; j < count && !slopes; j += V::size) {
    Activation()(V::load(values + j), slope).store(values + j);
  }
  for (int64_t j = 0; j < count && slopes; j += V::size) {
    Activation()(V::load(values + j), slope).store(values + j);
    slope.store(slopes + j);
  }
}

template <class C>
auto find_activation(std::string_view name) -> void (*)(C*, C*, int64_t) {
  if (name == "relu") return activate<Relu, C>;
  if (name == "silu") return activate<Silu, C>;
  if (name == "gelu") return activate<Gelu, C>;
  if (name == "gelu_exact") return activate<GeluExact, C>;
  JO_CHECK(name == "none", "there is no such activation");
  return activate<Identity, C>;
}

// Adds the bias to a piece of the product, and stores its activation. `b` and `slope` may be null.
template <class T>
Sink<jo::Compute<T>> finish_layer(std::string_view activation, Rows<const T> b, Rows<T> y,
                                  Rows<T> slope) {
  using C = jo::Compute<T>;
  const auto apply = activation == "none" && !slope.data ? nullptr : find_activation<C>(activation);
  return {y, [=](const Piece<C>& piece) {
            for (int64_t done = 0; done < piece.count; done += kBlockColumns) {
              const int64_t count = std::min(kBlockColumns, piece.count - done);
              const int64_t column = piece.column + done;
              C *values = piece.values + done, slopes[kBlockColumns];
              if (b.data) {
                const T* bias = b[piece.row] + column;
                jo::for_lanes<C>(count,
                                 [&](auto j) { j.store(values, j.load(values) + j.load(bias)); });
              }
              if (apply) apply(values, slope.data ? slopes : nullptr, count);
              copy_row(values, y[piece.row] + column, count);
              if (slope.data) copy_row(slopes, slope[piece.row] + column, count);
            }
          }};
}

struct Linear {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 1> x, In<T, 2> w, jo::Optional<In<T, 1>> b,
                  std::string_view activation, bool, Out<T, 1> y,
                  jo::Optional<Out<T, 1>> slope) const {
    const Stacks stacks(w);
    stacks.for_each(ctx, [&](int64_t first) {
      const auto xs = stacks.rows(x, first);
      multiply(ctx, {stacks.height(), w.dim(1), w.dim(0)}, {xs.data, xs.step},
               {w[first].data(), w.dim(1)},
               finish_layer(activation, stacks.rows(b, first), stacks.rows(y, first),
                            stacks.rows(slope, first)));
    });
  }
};

// A panel's width depends on the instruction set, and an exported program may have another's.
struct Pack {
  void operator()(jo::Context& ctx, In<float, 2> w, Out<float, 3> packed) const {
    const int64_t depth = w.dim(0), n = w.dim(1), width = packed.dim(2);
    for (int64_t i = 0; i < w.count(); ++i) {
      if (width == kPanel<float>) {
        pack(ctx, depth, n, {w[i].data(), n}, packed[i].data());
        continue;
      }
      for (int64_t j = 0; j < n; j += width) {
        for (int64_t p = 0; p < depth; ++p) {
          copy_row(w[i].data() + p * n + j, packed[i].data() + j * depth + p * width,
                   std::min(width, n - j), width);
        }
      }
    }
  }
};

Matrix unpacked(const jo::Context& ctx, jo::In<float, 3> packed) {
  const int64_t depth = packed.dim(1), width = packed.dim(2), step = packed.dim(0) * width;
  float* w = ctx.workspace<float>(depth * step);
  for (int64_t j = 0; j < step; j += width) {
    for (int64_t p = 0; p < depth; ++p) {
      copy_row(packed.data() + j * depth + p * width, w + p * step + j, width);
    }
  }
  return {w, step};
}

struct PackedLinear {
  void operator()(jo::Context& ctx, In<float, 1> x, In<float, 3> packed,
                  jo::Optional<In<float, 1>> b, int64_t n, std::string_view activation,
                  Out<float, 1> y) const {
    JO_CHECK(packed.dim(2) > 0 && packed.dim(0) == divide_up(n, packed.dim(2)),
             "n is not the width of the weights that were packed");
    const Stacks stacks(packed);
    stacks.for_each(ctx, [&](int64_t first) {
      const auto xs = stacks.rows(x, first);
      Matrix w(packed[first].data(), x.dim(0));
      w.packed = true;
      if (packed.dim(2) != kPanel<float>) w = unpacked(ctx, packed[first]);
      multiply(ctx, {stacks.height(), n, x.dim(0)}, {xs.data, xs.step}, w,
               finish_layer<float>(activation, stacks.rows(b, first), stacks.rows(y, first), {}));
    });
  }
};

struct Int8Linear {
  void operator()(jo::Context& ctx, In<float, 1> x, In<int8_t, 3> w, jo::Optional<In<float, 1>> b,
                  int64_t n, std::string_view activation, Out<float, 1> y) const {
    const int64_t depth = x.dim(0);
    JO_CHECK(w.dim(0) == divide_up(n, kInt8Panel) && w.dim(1) == depth + kScaleRows,
             "w is not the panels of a matrix of shape (k, n)");
    const Stacks stacks(w);
    stacks.for_each(ctx, [&](int64_t first) {
      const auto xs = stacks.rows(x, first);
      multiply(ctx, {stacks.height(), n, depth}, {xs.data, xs.step}, {w[first].data(), depth},
               finish_layer<float>(activation, stacks.rows(b, first), stacks.rows(y, first), {}));
    });
  }
};

struct InputGrad {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 1> dz, In<T, 2> w, Out<T, 1> dx) const {
    const Stacks stacks(w);
    stacks.for_each(ctx, [&](int64_t first) {
      const auto dzs = stacks.rows(dz, first);
      multiply(ctx, {stacks.height(), w.dim(0), w.dim(1)}, {dzs.data, dzs.step},
               Matrix(w[first].data(), w.dim(1)).transposed(), store_in(stacks.rows(dx, first)));
    });
  }
};

// Gives x' dz of item i to sink_for(i).
template <class T, class F>
void multiply_items(const jo::Context& ctx, const In<T, 2>& x, const In<T, 2>& dz, bool in_turn,
                    F sink_for) {
  const Sizes sizes{x.dim(1), dz.dim(1), x.dim(0)};
  const int64_t cost = (sizes.depth + 8) * (sizes.rows * sizes.columns + 64);
  ctx.parallel_for(x.count(), in_turn ? x.count() : 1 + (1 << 19) / cost,
                   [&](int64_t begin, int64_t end) {
                     for (int64_t i = begin; i < end; ++i) {
                       multiply(ctx, sizes, Matrix(x[i].data(), sizes.rows).transposed(),
                                {dz[i].data(), sizes.columns}, sink_for(i));
                     }
                   });
}

struct WeightGrad {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 2> x, In<T, 2> dz, Out<T, 2> dw) const {
    multiply_items(ctx, x, dz, false,
                   [&](int64_t i) { return store_in(Rows<T>{dw[i].data(), dw.dim(1)}); });
  }
};

// The same as a `like` result, so that the rows may be sharded. That is zeroed and then added to,
// which with few rows takes longer than the product.
struct WeightGradSum {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 2> x, In<T, 2> dz, In<T, 2>, Acc<T, 2> dw) const {
    multiply_items(ctx, x, dz, !dw.contiguous(), [&](int64_t i) {
      return add_to(Rows<jo::Compute<T>>{dw[i].data(), dw.dim(1)});
    });
  }
};

// XLA's sum over rows is several times slower on a CPU.
struct BiasGrad {
  template <class T>
  void operator()(jo::In<T, 1> dz, jo::In<T, 1>, jo::Acc<T, 1> db) const {
    jo::for_lanes<T>(dz.size(), [&](auto j) { db[j] += dz[j]; });
  }
};

struct ActivationGrad {
  template <class T>
  void operator()(jo::In<T, 1> dy, jo::In<T, 1> slope, jo::In<T, 1>, jo::Out<T, 1> dz,
                  jo::Acc<T, 1> db) const {
    jo::for_lanes<T>(dy.size(), [&](auto j) {
      const auto pulled = dy[j] * slope[j];
      dz[j] = pulled;
      db[j] += pulled;
    });
  }
};

}  // namespace

JO_LIBRARY(m) {
  m.op("linear(x: T[k], w: T[k, n], b: T[n] | None, *, activation: str, keep_slope: bool)"
       " -> (y: T[n], slope: saved T[n] | None)")
      .cpu(Linear{})
      .parallel("n");
  m.op("linear_pack(w: float32[k, n]) -> float32[panels, k, width]")
      .cpu(Pack{})
      .shape([](jo::Shapes& shapes) {
        shapes.set_size("panels", divide_up(shapes.size("n"), kPanel<float>));
        shapes.set_size("width", kPanel<float>);
      });
  m.op("linear_packed(x: float32[k], packed: float32[panels, k, width], b: float32[n] | None, *,"
       " n: int, activation: str) -> float32[n]")
      .cpu(PackedLinear{});
  m.op("linear_int8(x: float32[k], w: int8[panels, rows, 64], b: float32[n] | None, *,"
       " n: int, activation: str) -> float32[n]")
      .cpu(Int8Linear{});
  m.op("linear_input_grad(dz: T[n], w: T[k, n]) -> T[k]").cpu(InputGrad{});
  m.op("linear_weight_grad(x: T[m, k], dz: T[m, n]) -> T[k, n]").cpu(WeightGrad{});
  m.op("linear_weight_grad_sum(x: T[m, k], dz: T[m, n], w: T[k, n]) -> (dw: like w)")
      .cpu(WeightGradSum{})
      .parallel("m");
  m.op("linear_bias_grad(dz: T[n], b: T[n]) -> (db: like b)").each(BiasGrad{});
  m.op("linear_activation_grad(dy: T[n], slope: T[n], b: T[n]) -> (dz: T[n], db: like b)")
      .each(ActivationGrad{});
}

}  // namespace products
