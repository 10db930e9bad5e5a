// Bodies whose gradients autodiff.py measures, beside examples/kalman.cc.
#include <jax_ops/op.h>

struct EditDistance {
  template <class T>
  void operator()(jo::In<T, 1> a, jo::In<T, 1> b, jo::In<T> gap, jo::Out<T> distance,
                  jo::Scratch<T> row) const {
    for (int64_t j = 0; j <= b.size(); ++j) row[j] = *gap * j;
    for (T letter : a) {
      T diagonal = row[0];
      row[0] += *gap;
      for (int64_t j = 1; j <= b.size(); ++j) {
        const T difference = letter - b[j - 1], changed = diagonal + difference * difference;
        T best = row[j] < row[j - 1] ? row[j] + *gap : row[j - 1] + *gap;
        if (changed < best) best = changed;
        diagonal = row[j], row[j] = best;
      }
    }
    *distance = row[b.size()];
  }
};

struct Recurrence {
  template <class T>
  void operator()(jo::In<T, 2> x, jo::In<T, 1> a, jo::Out<T, 2> h) const {
    for (int64_t t = 0; t < x.dim(0); ++t) {
      for (int64_t i = 0; i < a.size(); ++i) h(t, i) = x(t, i) + (t ? a[i] * h(t - 1, i) : 0);
    }
  }
};

JO_LIBRARY(m) {
  m.op("edit_distance(a: T[m], b: T[n], gap: T) -> T")
      .each<float>(EditDistance{})
      .scratch("n + 1")
      .autodiff();
  m.op("recurrence(x: T[t, c], a: T[c]) -> T[t, c]").each<float>(Recurrence{}).autodiff();
}
