// `.each` ops for the tests.
#include <jax_ops/op.h>

using jo::Acc, jo::In, jo::Mut, jo::Out;

struct Total {
  template <class T>
  JO_FN void operator()(In<T, 1> x, Out<T> total) const {
    *total = jo::sum<T>(x.size(), [&](auto i) { return x[i]; });
  }
};
struct Affine {
  template <class T>
  JO_FN void operator()(In<T, 1> x, In<T, 1> w, jo::Optional<In<T, 1>> b, Out<T, 1> y) const {
    for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * w[i] + (b ? b[i] : T(0));
  }
};
struct AffineGrad {
  template <class T>
  JO_FN void operator()(In<T, 1> x, In<T, 1> w, jo::Optional<In<T, 1>>, In<T, 1> dy, Acc<T, 1> dx,
                        Acc<T, 1> dw, jo::Optional<Acc<T, 1>> db) const {
    for (int64_t i = 0; i < x.size(); ++i) {
      dx[i] += dy[i] * w[i];
      dw[i] += dy[i] * x[i];
      if (db) db[i] += dy[i];
    }
  }
};
struct Running {
  template <class T>
  JO_FN void operator()(jo::List<In<T, 1>> xs, jo::List<Out<T, 1>> sums) const {
    int64_t k = 0;
    for (auto x : xs) {
      for (int64_t i = 0; i < x.size(); ++i) sums[k][i] = x[i] + (k ? sums[k - 1][i] : 0);
      ++k;
    }
  }
};
struct Positive {
  template <class T>
  JO_FN void operator()(In<T, 1> x, Out<int32_t, 1> keep, Out<int32_t> count) const {
    *count = 0;
    for (int32_t i = 0; i < x.size(); ++i) {
      if (x[i] > 0) keep[(*count)++] = i;
    }
  }
};
struct Take {
  template <class T, class I>
  JO_FN void operator()(In<T, 1> table, In<I> index, Out<T> y) const {
    JO_CHECK(*index >= 0 && *index < table.size(), "index is out of range", ": ", *index);
    *y = table[*index];
  }
};
struct Reverse {
  template <class T>
  JO_FN void operator()(Mut<T, 1> x, jo::Scratch<T> copy) const {
    for (int64_t i = 0; i < x.size(); ++i) copy[2 * i] = x[i];
    for (int64_t i = 0; i < x.size(); ++i) x[i] = copy[copy.size() - 2 - 2 * i];
  }
};
struct AddReversed {
  template <class T>
  JO_FN void operator()(Mut<T, 1> total, In<T, 1> x) const {
    for (int64_t i = 0; i < x.size(); ++i) total[i] += x[x.size() - 1 - i];
  }
};
struct Norm {
  template <class T>
  JO_FN void operator()(In<T, 1> x, In<T> p, Out<T> norm) const {
    T total = 0;
    for (T value : x) {
      if (value != 0) total += jo::pow(jo::abs(value), *p);
    }
    *norm = jo::pow(total, 1 / *p);
  }
};
struct Cube {
  template <class T>
  JO_FN void operator()(In<T> x, Out<T> y, Out<T> slope) const {
    *y = *x * *x * *x;
    *slope = 3 * *x * *x;
  }
};
struct Square {
  template <class T>
  JO_FN void operator()(In<T> x, Out<T> y) const {
    *y = *x * *x;
  }
};
struct SquareDot {
  template <class T>
  JO_FN void operator()(In<T> x, In<T> dot, Out<T> y) const {
    *y = 2 * *x * *dot;
  }
};
struct Triple {
  template <class T>
  JO_FN void operator()(In<T> a, In<T> b, In<T> c, Out<T> y) const {
    *y = *a * *b * *c;
  }
};
struct TripleGrad {
  template <class T>
  JO_FN void operator()(In<T> a, In<T> b, In<T> c, In<T> dy, Out<T> da, Out<T> dc) const {
    *da = *dy * *b * *c;
    *dc = *dy * *a * *b;
  }
};
struct Cumsum {
  bool backward;
  template <class T>
  JO_FN void operator()(In<T, 1> x, Out<T, 1> y) const {
    T total = 0;
    for (int64_t k = 0, n = x.size(); k < n; ++k) {
      const int64_t i = backward ? n - 1 - k : k;
      y[i] = total += x[i];
    }
  }
};
struct Heads {
  template <class T>
  JO_FN void operator()(In<T, 2> x, In<T, 1> w, Out<T, 2> y) const {
    for (int64_t h = 0; h < x.dim(0); ++h) {
      for (int64_t i = 0; i < x.dim(1); ++i) y(h, i) = x(h, i) * w[i] + x(h, 0);
    }
  }
};
struct HeadsGrad {
  template <class T>
  JO_FN void operator()(In<T, 2> x, In<T, 1> w, In<T, 2> dy, Out<T, 2> dx, Acc<T, 1> dw) const {
    for (int64_t h = 0; h < x.dim(0); ++h) {
      for (int64_t i = 0; i < x.dim(1); ++i) {
        dx(h, i) = dy(h, i) * w[i];
        dx(h, 0) += dy(h, i);
        dw[i] += dy(h, i) * x(h, i);
      }
    }
  }
};
struct NoiseRow {
  template <class T>
  JO_FN void operator()(jo::Key key, In<T, 1> x, Out<T, 1> y) const {
    jo::for_lanes<T>(x.size(), [&](auto i) { y[i] = x[i] * key.at<T>(i).normal(); });
  }
};
struct Scaled {
  template <class T>
  JO_FN void operator()(In<T> x, In<float> scale, Out<T> y) const {
    *y = *x * *x * *scale;
  }
};
struct Count {
  JO_FN void operator()(In<float>, In<float> w, Acc<float> total) const { *total += *w; }
};
struct Paint {
  JO_FN void operator()(In<float, 1>, In<int32_t> cell, In<float> ink, Acc<float, 1> out) const {
    out[*cell] += *ink;
  }
};
struct Copy {
  JO_FN void operator()(In<float> x, Out<float> y) const { *y = *x; }
};
struct NoiseItem {
  JO_FN void operator()(jo::Key key, In<float>, Out<float> y) const {
    auto random = key.at<float>();
    random.uniform();
    *y = random.normal();
  }
};
struct Words {
  JO_FN void operator()(jo::Key key, In<float>, int, int, Out<uint32_t, 2> words) const {
    for (int64_t j = 0; j < words.dim(0); ++j) {
      auto random = key.at<float>(j);
      for (int64_t w = 0; w < words.dim(1); ++w) words(j, w) = random.bits();
    }
  }
};

JO_LIBRARY(m) {
  m.op("total(x: T[n]) -> T")
      .each<jo::half, jo::bfloat16, float, double, int32_t, jo::complex64>(Total{});
  m.op("affine(x: T[d], w: T[d], b: T[d] | None = None) -> (y: T[d])")
      .each(Affine{})
      .vjp("affine_grad");
  m.op("affine_grad(x: T[d], w: T[d], b: T[d] | None, dy: T[d]) -> (dx: like x, dw: like w, db: "
       "like b)")
      .each(AffineGrad{});
  m.op("running(xs: list[T[d]]) -> list[T[d]]").each<float>(Running{}).shape([](jo::Shapes& s) {
    JO_CHECK(s.count("xs") > 0, "xs is empty");
    s.set_count("out", s.count("xs"));
  });
  m.op("positive(x: T[n]) -> (keep: int32[n] = -1, count: int32)").each<float>(Positive{});
  m.op("take(table: T[n], index: I) -> T")
      .each<jo::With<float, int32_t>, jo::With<double, int8_t>>(Take{});
  m.op("reverse(x: mut T[n])").each(Reverse{}).scratch("2 * n");
  m.op("add_reversed(total: mut T[n], x: T[n])").each<float>(AddReversed{});
  m.op("norm(x: T[n], p: T) -> T").each(Norm{}).autodiff();
  m.op("cube(x: T) -> (y: T, slope: saved T)").each<float>(Cube{});
  m.op("square(x: T) -> T").each<float>(Square{});
  m.op("square_dot(x: T, dx: T) -> T").each<float>(SquareDot{});
  m.op("square_with_jvp(x: T) -> T").each<float>(Square{}).jvp("square_dot");
  m.op("triple(a: T, b: T, c: T) -> T").each<float>(Triple{}).vjp("triple_grad");
  m.op("triple_grad(a: T, b: T, c: T, dout: T) -> (da: T, dc: T)").each<float>(TripleGrad{});
  m.op("cumsum(x: T[n]) -> T[n]").each<float>(Cumsum{false}).transpose("x", "cumsum_back");
  m.op("cumsum_back(dout: T[n]) -> T[n]").each<float>(Cumsum{true});
  m.op("heads(x: T[h, d], w: T[d]) -> (y: T[h, d])")
      .each<float>(Heads{})
      .parallel("h")
      .vjp("heads_grad");
  m.op("heads_grad(x: T[h, d], w: T[d], dy: T[h, d]) -> (dx: T[h, d], dw: like w)")
      .each<float>(HeadsGrad{})
      .parallel("h");
  m.op("noise_row(key: Key, x: T[d]) -> T[d]").each<float>(NoiseRow{}).vjp("noise_row_grad");
  m.op("noise_row_grad(key: Key, dout: T[d]) -> (dx: T[d])").each<float>(NoiseRow{});
  m.op("scaled(x: T, scale: float32) -> T").each<float>(Scaled{}).autodiff();
  m.op("count(x: T, w: T) -> like w").each(Count{}).vjp("count_grad");
  m.op("paint(grid: float32[n], cell: int32, ink: float32) -> like grid").each(Paint{});
  m.op("count_grad(dout: T) -> (dw: T)").each(Copy{});
  m.op("noise_item(key: Key, shape: T) -> T").each(NoiseItem{});
  m.op("words(key: Key, shape: float32, *, n: int, w: int) -> uint32[n, w]").each(Words{});
}
