// The kernels of jax_ops.sparse. They take the parts of a matrix as dense arrays, so that each can
// check the indices within its own pass. cuda/sparse.cu has their CUDA side.
#include <jax_ops/sparse.h>

#include "merge.h"
#include "products.h"
#include "updates.h"

namespace sparse {
namespace {

template <class T, int Rank>
using Ins = jo::Batch<jo::In<T, Rank>>;
template <class T, int Rank>
using Outs = jo::Batch<jo::Out<T, Rank>>;

template <class T>
void pad(jo::Out<T, 1> array, int64_t count, T value = 0) {
  std::fill(array.begin() + count, array.end(), value);
}

struct Matmul {
  template <class T, class I>
  void operator()(jo::Context& ctx, Ins<T, 1> data, Ins<I, 1> indices, Ins<I, 1> indptr,
                  Ins<T, 2> x, Outs<T, 2> y) const {
    for_matrices(ctx, indices, indptr, x.dim(0), [&](int64_t item, const Pattern<I>& a) {
      times(ctx, a, data[item].data(), x[item].data(), x.dim(1), y[item].data());
    });
  }
};

struct MatmulTransposed {
  template <class T, class I>
  void operator()(jo::Context& ctx, Ins<T, 1> data, Ins<I, 1> indices, Ins<I, 1> indptr,
                  Ins<T, 2> x, int64_t n, Outs<T, 2> y) const {
    for_matrices(ctx, indices, indptr, n, [&](int64_t item, const Pattern<I>& a) {
      times_transposed(ctx, a, data[item].data(), x[item].data(), x.dim(1), y[item].data());
    });
  }
};

struct SampledMatmul {
  template <class T, class I>
  void operator()(jo::Context& ctx, Ins<T, 2> u, Ins<I, 1> indices, Ins<I, 1> indptr, Ins<T, 2> v,
                  Outs<T, 1> out) const {
    for_matrices(ctx, indices, indptr, v.dim(0), [&](int64_t item, const Pattern<I>& a) {
      sample(ctx, a, u[item].data(), v[item].data(), u.dim(1), out[item].data());
      pad(out[item], a.count);
    });
  }
};

struct Transpose {
  template <class T, class I>
  void operator()(jo::Context& ctx, Ins<T, 1> data, Ins<I, 1> indices, Ins<I, 1> indptr, int64_t n,
                  Outs<T, 1> out_data, Outs<I, 1> out_indices, Outs<I, 1> out_indptr) const {
    for_matrices(ctx, indices, indptr, n, [&](int64_t item, const Pattern<I>& a) {
      transpose<WordOf<T>>(ctx, a, data[item].data(), out_data[item].data(),
                           out_indices[item].data(), out_indptr[item].data());
      pad(out_data[item], a.count);
      pad(out_indices[item], a.count);
    });
  }
};

// The row of each entry, and for padding the number of rows.
struct EntryRows {
  template <class I>
  void operator()(jo::Context& ctx, Ins<I, 1> indices, Ins<I, 1> indptr, int64_t n,
                  Outs<I, 1> out) const {
    for_matrices(ctx, indices, indptr, n, [&](int64_t item, const Pattern<I>& a) {
      I* rows = out[item].data();
      a.for_rows(ctx, 1, [&](int64_t begin, int64_t end) {
        a.check_rows(begin, end);
        for (int64_t i = begin; i < end; ++i) {
          std::fill(rows + a.indptr[i], rows + a.indptr[i + 1], I(i));
        }
      });
      pad(out[item], a.count, I(a.rows));
    });
  }
};

// The indices of a row-sparse matrix, and for padding the number of rows.
struct CheckedRows {
  template <class I>
  void operator()(jo::In<I, 1> indices, jo::In<I, 1> count, int64_t m, jo::Out<I, 1> out) const {
    jo::detail::Structure<I>{indices, count, false, m, 0}.check();
    std::copy_n(indices.data(), count[0], out.data());
    pad(out, count[0], I(m));
  }
};

struct MergeRows {
  template <class T, class I>
  void operator()(const jo::Context& ctx, jo::In<T, 2> data, jo::In<I, 1> rows, int64_t m,
                  jo::Out<T, 2> sums, jo::Out<I, 1> distinct) const {
    const int64_t count = merge_rows(ctx, data, rows, m, sums.data(), distinct.data());
    std::fill(sums.begin() + count * sums.dim(1), sums.end(), T(0));
    pad(distinct, count, I(m));
  }
};

struct Capacity {
  template <class I>
  void operator()(jo::In<I> needed, int64_t capacity, jo::Out<I> out) const {
    jo::detail::require_capacity(*needed, capacity);
    *out = *needed;
  }
};

struct OnThreads {
  template <class C>
  static const C* on_host(const jo::Context&, Ins<C, 1> array) {
    return array.data();
  }

  template <class Step, class C>
  static void run(const jo::Context& ctx, const Step& steps, Ins<C, 2> rows, RowIndices indices) {
    const int64_t m = steps.table.dim(0), c = rows.dim(0), n = rows.dim(1);
    for (int64_t item = 0; item < rows.count(); ++item) {
      const auto step = steps.at(item);
      const auto grad = rows[item];
      const int32_t* at = indices[item].data();
      // Reaching a row far from the last takes a walk of the page tables. That dwarfs the step, and
      // prefetching does not hide it, but each core has walkers of its own.
      int64_t far = 0;
      for (int64_t e = 1; e < c; ++e) far += at[e] < m && (int64_t(at[e]) - at[e - 1]) * n > 4096;
      const int64_t row_cost = n + 16 + 512 * far / (c + 1);
      ctx.parallel_for(c, 1 + 50000 / row_cost, [&](int64_t begin, int64_t end) {
        for (int64_t e = begin; e < end; ++e) {
          if (uint64_t(at[e]) >= uint64_t(m)) continue;
          jo::for_lanes<C>(n, [&](auto j) { step(j + at[e] * n, grad[j + e * n]); });
        }
      });
    }
  }
};

using jo::With;
using F32 = With<float, int32_t>;
using F64 = With<double, int32_t>;
using F32Wide = With<float, int64_t>;
using F64Wide = With<double, int64_t>;

}  // namespace

JO_LIBRARY(m) {
  m.op("csr_matmul(data: T[c], indices: I[c], indptr: I[p], x: T[n, k]) -> T[p - 1, k]")
      .cpu<F32, F64, F32Wide, F64Wide>(Matmul{});
  m.op("csr_matmul_transposed(data: T[c], indices: I[c], indptr: I[m + 1], x: T[m, k], *, n: int)"
       " -> T[n, k]")
      .cpu<F32, F64, F32Wide, F64Wide>(MatmulTransposed{});
  m.op("csr_sampled_matmul(u: T[m, k], indices: I[c], indptr: I[m + 1], v: T[n, k]) -> T[c]")
      .cpu<F32, F64, F32Wide, F64Wide>(SampledMatmul{});
  m.op("csr_transpose(data: T[c], indices: I[c], indptr: I[p], *, n: int)"
       " -> (T[c], I[c], I[n + 1])")
      .cpu<F32, F64, F32Wide, F64Wide, With<int32_t, int32_t>, With<int64_t, int64_t>>(Transpose{});
  m.op("csr_rows(indices: I[c], indptr: I[p], *, n: int) -> I[c]")
      .cpu<int32_t, int64_t>(EntryRows{});
  m.op("merge_rows(data: T[c, n], rows: I[c], *, m: int) -> (T[c, n], I[c])")
      .each<F32, F64, F32Wide, F64Wide>(MergeRows{});

  // One kernel under two names, since an error starts with the op's.
  m.op("row_sparse(indices: I[c], count: I[1], *, m: int) -> I[c]")
      .each<int32_t, int64_t>(CheckedRows{});
  m.op("embedding(indices: I[c], count: I[1], *, m: int) -> I[c]")
      .each<int32_t, int64_t>(CheckedRows{});
  m.op("sparse_capacity(needed: I, *, capacity: int) -> I").each<int32_t, int64_t>(Capacity{});

  m.op("sgd_update(table: mut T[m, n], rows: compute[T][c, n], indices: int32[c],"
       " learning_rate: compute[T])")
      .cpu(Sgd<OnThreads>{});
  m.op("adam_update(table: mut T[m, n], mu: mut compute[T][m, n], nu: mut compute[T][m, n],"
       " rows: compute[T][c, n], indices: int32[c], settings: compute[T][6])")
      .cpu(Adam<OnThreads>{});
}

}  // namespace sparse
