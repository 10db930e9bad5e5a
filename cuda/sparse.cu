// The CUDA side of the kernels in xla_ffi/kernels/sparse/library.cc. Each first checks the
// structure, which waits for the stream. csr_transpose and merge_rows have no kernel here: their
// references use XLA's radix sort.
#include <jax_ops/op.h>
#include <jax_ops/sparse/structure.h>
#include <jax_ops/sparse/views.h>

#include "../xla_ffi/kernels/sparse/updates.h"
#include "sparse_threads.h"

namespace sparse {
namespace {

template <class Work>
__global__ void for_each_index(const Work work) {
  const int64_t size = work.size(), step = int64_t(gridDim.x) * blockDim.x;
  for (int64_t at = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; at < size; at += step) work(at);
}

// `lanes` neighbouring threads share each sum. All threads of a block take the same number of
// turns, so that whole warps reach the shuffles.
template <class Work>
__global__ void for_each_sum(const Work work, int lanes) {
  const int64_t size = work.size(), per_block = blockDim.x / lanes;
  const int lane = threadIdx.x % lanes;
  for (int64_t first = blockIdx.x * per_block; first < size; first += gridDim.x * per_block) {
    const int64_t at = first + threadIdx.x / lanes;
    typename Work::Sum sum = at < size ? work.share(at, lane, lanes) : 0;
    for (int gap = lanes / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, gap);
    if (at < size && lane == 0) work.store(at, sum);
  }
}

constexpr int kBlock = 256;

unsigned blocks_for(int64_t threads) { return jo::detail::blocks_for(threads, kBlock, 1 << 20); }

template <class Work>
void launch(const jo::Context& ctx, const Work& work) {
  if (work.size() > 0) for_each_index<<<blocks_for(work.size()), kBlock, 0, ctx.stream()>>>(work);
}

// The sums have about `terms` terms each.
template <class Work>
void launch_sums(const jo::Context& ctx, const Work& work, int64_t terms) {
  if (work.size() == 0) return;
  int lanes = 1;
  while (lanes < 32 && 2 * lanes <= terms) lanes *= 2;
  for_each_sum<<<blocks_for(work.size() * lanes), kBlock, 0, ctx.stream()>>>(work, lanes);
}

template <class I>
Structures<I> checked(const jo::Context& ctx, const Structures<I>& all) {
  jo::detail::check_on_device(ctx, all);
  return all;
}

// Waits for the stream. A call has at least one item, and the last lies at the array's end.
template <class T, int Rank>
std::vector<T> copy_to_host(const jo::Context& ctx, Ins<T, Rank> array) {
  const char* what = "reading an argument to check it";
  std::vector<T> host(array[array.count() - 1].data() - array.data() + array.item_size());
  jo::check_cuda(cudaMemcpyAsync(host.data(), array.data(), host.size() * sizeof(T),
                                 cudaMemcpyDeviceToHost, ctx.stream()),
                 what);
  jo::check_cuda(cudaStreamSynchronize(ctx.stream()), what);
  return host;
}

struct CudaMatmul {
  template <class T, class I>
  void operator()(jo::Context& ctx, Ins<T, 1> data, Ins<I, 1> indices, Ins<I, 1> indptr,
                  Ins<T, 2> x, Outs<T, 2> y) const {
    const auto a = checked<I>(ctx, {indices, indptr, true, x.dim(0)});
    // With many columns, a thread for each reads the rows of x coalesced.
    const int64_t terms = x.dim(1) >= 16 ? 1 : indices.dim(0) / indptr.dim(0);
    launch_sums(ctx, ProductSums<T, I>{a, data, x, y}, terms);
  }
};

struct CudaMatmulTransposed {
  template <class T, class I>
  void operator()(jo::Context& ctx, Ins<T, 1> data, Ins<I, 1> indices, Ins<I, 1> indptr,
                  Ins<T, 2> x, int64_t n, Outs<T, 2> y) const {
    const auto a = checked<I>(ctx, {indices, indptr, true, n});
    const int64_t bytes = y.count() * y.item_size() * sizeof(T);
    if (bytes == 0) return;
    jo::check_cuda(cudaMemsetAsync(y.data(), 0, bytes, ctx.stream()), "clearing the product");
    launch(ctx, TransposedTerms<T, I>{a, data, x, y});
  }
};

struct CudaSampledMatmul {
  template <class T, class I>
  void operator()(jo::Context& ctx, Ins<T, 2> u, Ins<I, 1> indices, Ins<I, 1> indptr, Ins<T, 2> v,
                  Outs<T, 1> out) const {
    const auto a = checked<I>(ctx, {indices, indptr, true, v.dim(0)});
    launch_sums(ctx, SampledSums<T, I>{a, u, v, out}, u.dim(1) / 2);
  }
};

template <bool Compressed>
struct CudaRows {
  template <class I>
  void operator()(jo::Context& ctx, Ins<I, 1> indices, Ins<I, 1> ends, int64_t bound,
                  Outs<I, 1> out) const {
    launch(ctx, RowsOfEntries<I>{checked<I>(ctx, {indices, ends, Compressed, bound}), out});
  }
};

struct CudaCapacity {
  template <class I>
  void operator()(jo::Context& ctx, Ins<I, 0> needed, int64_t capacity, Outs<I, 0> out) const {
    const std::vector<I> counts = copy_to_host(ctx, needed);
    for (I count : counts) jo::detail::require_capacity(count, capacity);
    jo::check_cuda(cudaMemcpyAsync(out.data(), needed.data(), counts.size() * sizeof(I),
                                   cudaMemcpyDeviceToDevice, ctx.stream()),
                   "copying a sparse matrix's count");
  }
};

struct OnGrid {
  template <class C>
  static std::vector<C> on_host(const jo::Context& ctx, Ins<C, 1> array) {
    return copy_to_host(ctx, array);
  }

  template <class Step, class C>
  static void run(const jo::Context& ctx, const Step& steps, Ins<C, 2> rows, RowIndices indices) {
    launch(ctx, UpdatedElements<Step, C>{steps, rows, indices});
  }
};

using F32 = jo::With<float, int32_t>;
using F64 = jo::With<double, int32_t>;
using F32Wide = jo::With<float, int64_t>;
using F64Wide = jo::With<double, int64_t>;

}  // namespace

JO_LIBRARY(m) {
  m.op("csr_matmul").cuda<F32, F64, F32Wide, F64Wide>(CudaMatmul{});
  m.op("csr_matmul_transposed")
      .cuda<F32, F64, F32Wide, F64Wide>(CudaMatmulTransposed{})
      .nondeterministic();
  m.op("csr_sampled_matmul").cuda<F32, F64, F32Wide, F64Wide>(CudaSampledMatmul{});
  m.op("csr_rows").cuda<int32_t, int64_t>(CudaRows<true>{});
  m.op("row_sparse").cuda<int32_t, int64_t>(CudaRows<false>{});
  m.op("embedding").cuda<int32_t, int64_t>(CudaRows<false>{});
  m.op("sparse_capacity").cuda<int32_t, int64_t>(CudaCapacity{});
  m.op("sgd_update").cuda(Sgd<OnGrid>{});
  m.op("adam_update").cuda(Adam<OnGrid>{});
}

}  // namespace sparse
