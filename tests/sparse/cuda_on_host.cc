// Runs the work of each CUDA thread of the sparse kernels on the CPU, one thread after another.
#include <jax_ops/op.h>

#include "../../cuda/sparse_threads.h"
#include "../../xla_ffi/kernels/sparse/updates.h"

using namespace sparse;
using Ints = Ins<int32_t, 1>;

template <class Work>
void each_index(const Work& work) {
  for (int64_t at = 0; at < work.size(); ++at) work(at);
}

template <class Work>
void each_sum(const Work& work, int lanes = 4) {
  for (int64_t at = 0; at < work.size(); ++at) {
    typename Work::Sum sum = 0;
    for (int lane = 0; lane < lanes; ++lane) sum += work.share(at, lane, lanes);
    work.store(at, sum);
  }
}

void products(Ins<float, 1> data, Ints indices, Ints indptr, Ins<float, 2> x, Ins<float, 2> y,
              Outs<float, 2> ax, Outs<float, 2> aty, Outs<float, 1> dots, Outs<int32_t, 1> rows) {
  const Structures<int32_t> a{indices, indptr, true, x.dim(0)};
  each_sum(ProductSums<float, int32_t>{a, data, x, ax});
  each_index(TransposedTerms<float, int32_t>{a, data, y, aty});
  each_sum(SampledSums<float, int32_t>{a, y, x, dots});
  each_index(RowsOfEntries<int32_t>{a, rows});
}

void sound(jo::In<int32_t, 1> indices, jo::In<int32_t, 1> ends, bool csr, jo::Out<bool> out) {
  const Structure<int32_t> a{indices, ends, csr, 3, 0};
  *out = true;
  for (int64_t k = 0; k < a.positions(); ++k) *out &= a.sound_at(k);
}

struct OnHost {
  static const float* on_host(const jo::Context&, Ins<float, 1> array) { return array.data(); }

  template <class Step, class C>
  static void run(const jo::Context&, const Step& steps, Ins<C, 2> rows, RowIndices indices) {
    each_index(UpdatedElements<Step, C>{steps, rows, indices});
  }
};

JO_LIBRARY(m) {
  m.op("products(data: float32[c], indices: int32[c], indptr: int32[m + 1], x: float32[n, k],"
       " y: float32[m, k]) -> (float32[m, k], float32[n, k] = 0, float32[c], int32[c])")
      .cpu(products);
  m.op("sound(indices: int32[c], ends: int32[p], *, csr: bool) -> bool").each(sound);
  m.op("adam(table: mut T[m, n], mu: mut T[m, n], nu: mut T[m, n], rows: compute[T][c, n],"
       " indices: int32[c], settings: compute[T][6])")
      .cpu<float>(Adam<OnHost>{});
}
