// Ops on sparse matrices. The storage of the argument picks among three kernels of one name.
#include <jax_ops/sparse.h>

#include <vector>

struct Dense {
  template <class T>
  JO_FN void operator()(jo::In<T, 2> a, jo::Out<T, 2> out) const {
    for (int64_t i = 0; i < a.dim(0); ++i) {
      for (int64_t j = 0; j < a.dim(1); ++j) out(j, i) = a(i, j);
    }
  }
};

// A counting sort by column.
struct Csr {
  template <class T>
  JO_FN void operator()(jo::CsrIn<T> a, jo::CsrOut<T> result) const {
    const auto out = result.reserve(a.count());
    for (int64_t e = 0; e < a.count(); ++e) ++out.indptr[a.indices[e] + 1];
    for (int32_t j = 0, start = 0; j < out.dim(0); ++j) {
      const int32_t count = out.indptr[j + 1];
      out.indptr[j + 1] = start;
      start += count;
    }
    for (int32_t i = 0; i < a.dim(0); ++i) {
      for (int64_t e = a.indptr[i]; e < a.indptr[i + 1]; ++e) {
        const int64_t at = out.indptr[a.indices[e] + 1]++;
        out.indices[at] = i;
        out.data[at] = a.data[e];
      }
    }
  }
};

// The cotangent of `a` has a's structure, so only its values are computed.
struct CsrGrad {
  template <class T>
  JO_FN void operator()(jo::CsrIn<T> a, jo::CsrIn<T> dout, jo::Scratch<int32_t> next,
                        jo::Acc<T, 1> da) const {
    for (int64_t j = 0; j < dout.dim(0); ++j) next[j] = dout.indptr[j];
    for (int64_t e = 0; e < a.count(); ++e) {
      const int32_t j = a.indices[e];
      JO_CHECK(next[j] < dout.indptr[j + 1], "dout must have the structure of a's transpose");
      da[e] += dout.data[next[j]++];
    }
  }
};

// Each column that is not all zero becomes a stored row.
struct Rows {
  template <class T>
  JO_FN void operator()(jo::RowsIn<T> a, jo::RowsOut<T> result) const {
    int64_t count = 0;
    for (int32_t j = 0; j < a.dim(1); ++j) count += is_used(a, j);
    const auto out = result.reserve(count);
    for (int32_t j = 0, slot = 0; j < a.dim(1); ++j) {
      if (!is_used(a, j)) continue;
      for (int64_t e = 0; e < a.count(); ++e) out.data(slot, a.indices[e]) += a.data(e, j);
      out.indices[slot++] = j;
    }
  }

  template <class T>
  JO_FN static bool is_used(const jo::RowsIn<T>& a, int64_t j) {
    for (int64_t e = 0; e < a.count(); ++e) {
      if (a.data(e, j) != 0) return true;
    }
    return false;
  }
};

// With state and an attribute: the transpose, whose row i is scaled by decay^i. The table of scales
// stands for a plan or a handle, which is made once for each compiled call.
template <class T>
struct Scales {
  Scales(int64_t rows, double decay) : of_row(rows, 1) {
    for (int64_t i = 1; i < rows; ++i) of_row[i] = of_row[i - 1] * decay;
  }
  std::vector<T> of_row;
};

struct DecayedCsr {
  template <class T>
  void operator()(const jo::Context& ctx, jo::CsrIn<T> a, double decay, jo::CsrOut<T> out) const {
    const auto& scales = ctx.state<Scales<T>>(a.dim(1), decay).of_row;
    T* scaled = ctx.workspace<T>(a.capacity());
    for (int64_t e = 0; e < a.count(); ++e) scaled[e] = a.data[e] * scales[a.indices[e]];
    a.data = {scaled, a.data};
    Csr{}(a, out);
  }
};

struct DecayedRows {
  template <class T>
  void operator()(const jo::Context& ctx, jo::RowsIn<T> a, double decay, jo::RowsOut<T> out) const {
    const auto& scales = ctx.state<Scales<T>>(a.dim(1), decay).of_row;
    T* scaled = ctx.workspace<T>(a.data.size());
    for (int64_t e = 0; e < a.count() * a.dim(1); ++e) scaled[e] = a.data[e] * scales[e % a.dim(1)];
    a.data = {scaled, a.data};
    Rows{}(a, out);
  }
};

JO_LIBRARY(m) {
  m.op("transpose(a: T[m, n]) -> T[n, m]").each(Dense{});
  m.op("transpose(a: csr T[m, n]) -> csr T[n, m]").each(Csr{}).vjp("transpose_grad");
  m.op("transpose(a: rows T[m, n]) -> rows T[n, m]").each(Rows{});
  m.op("transpose_grad(a: csr T[m, n], dout: csr T[n, m]) -> like a").each(CsrGrad{}).scratch("n");

  m.op("decayed_transpose(a: csr T[m, n], *, decay: float = 1.0) -> csr T[n, m]")
      .each(DecayedCsr{});
  m.op("decayed_transpose(a: rows T[m, n], *, decay: float = 1.0) -> rows T[n, m]")
      .each(DecayedRows{});
}
