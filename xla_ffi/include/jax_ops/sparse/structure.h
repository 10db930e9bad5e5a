// Checks that the indices of a sparse matrix can be followed without leaving any array.
#pragma once

#include "../context.h"
#include "../views.h"

#if defined(__CUDACC__)
#include <vector>

#include "../cuda/launch.cuh"
#endif

namespace jo::detail {

// Whether all of `count` indices lie in [0, bound). It has no early exit, so that it vectorises.
template <class I>
inline bool all_below(const I* indices, int64_t count, int64_t bound) {
  using U = UnsignedOf<I>;
  U highest = 0;
  for (int64_t e = 0; e < count; ++e) highest = U(indices[e]) > highest ? U(indices[e]) : highest;
  return count <= 0 || (I(highest) >= 0 && int64_t(highest) < bound);
}

// The structure of one matrix. Only the first count() indices mean anything.
template <class I>
struct Structure {
  static_assert(is_any<I, int32_t, int64_t>, "sparse indices are int32_t or int64_t");

  In<I, 1> indices;
  In<I, 1> ends;    // The indptr of a CSR matrix, or the count of a row-sparse one.
  bool compressed;  // Whether it is CSR.
  int64_t bound;    // What the indices count: columns if it is CSR, and otherwise rows.
  int argument;     // Which of the op's sparse arguments it is, from 1. 0 to leave that unsaid.

  JO_FN int64_t count() const { return ends[ends.size() - 1]; }

  void check_ends() const {
    const I* indptr = ends.data();
    if (compressed) {
      if (indptr[0] != 0) fail("indptr[0] is ", indptr[0], ", but must be 0");
      I decreases = 0;
      for (int64_t i = 1, n = ends.size(); i < n; ++i) decreases |= indptr[i] < indptr[i - 1];
      for (int64_t i = 1; decreases; ++i) {
        if (indptr[i] >= indptr[i - 1]) continue;
        fail("indptr decreases from ", indptr[i - 1], " to ", indptr[i], " at indptr[", i, "]");
      }
    }
    if (count() < 0 || count() > indices.size()) {
      fail(compressed ? "indptr ends at " : "count is ", count(), ", but the capacity is ",
           indices.size());
    }
  }

  // Call it after check_ends(), for entries below count().
  void check_indices(int64_t begin, int64_t end) const {
    if (all_below(indices.data() + begin, end - begin, bound)) return;
    while (indices[begin] >= 0 && indices[begin] < bound) ++begin;
    fail("indices[", begin, "] is ", indices[begin], ", which is out of range for ", bound,
         compressed ? " columns" : " rows");
  }

  void check() const {
    check_ends();
    check_indices(0, count());
  }

  // The same conditions for a GPU, whose threads each take some positions.
  JO_FN int64_t positions() const {
    return indices.size() > ends.size() ? indices.size() : ends.size();
  }
  JO_FN bool sound_at(int64_t k) const {
    if (k == 0 && (count() < 0 || count() > indices.size())) return false;
    if (compressed && k < ends.size() && (k == 0 ? ends[0] != 0 : ends[k] < ends[k - 1])) {
      return false;
    }
    return k >= count() || k >= indices.size() || (indices[k] >= 0 && indices[k] < bound);
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    if (argument) raise("sparse argument ", argument, " is malformed: ", parts...);
    raise(parts...);
  }
};

// The structure of each item of a call.
template <class I>
struct Structures {
  Batch<In<I, 1>> indices, ends;
  bool compressed;
  int64_t bound;
  int argument = 0;

  JO_FN Structure<I> operator[](int64_t item) const {
    return {indices[item], ends[item], compressed, bound, argument};
  }

  // How many items need a check: one, if all share it.
  int64_t distinct() const {
    for (int axis = 0; axis < indices.batch_rank(); ++axis) {
      if (indices.batch_stride(axis) || ends.batch_stride(axis)) return indices.count();
    }
    return 1;
  }

  void check() const {
    for (int64_t item = 0, n = distinct(); item < n; ++item) (*this)[item].check();
  }
};

// The linker keeps one copy of a kernel's binding code, which may be the host compiler's. So that
// code reaches the GPU's check through this pointer, which any file that nvcc builds sets.
template <class I>
struct __attribute__((visibility("hidden"))) DeviceCheck {
  static inline void (*run)(const Context&, const Structures<I>&) = nullptr;
};

#if defined(__CUDACC__)
template <class I>
static __global__ void find_malformed(const Structures<I> all, int64_t items,
                                      unsigned long long* first) {
  for (int64_t item = blockIdx.y; item < items; item += gridDim.y) {
    const Structure<I> one = all[item];
    for (int64_t k = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; k < one.positions();
         k += int64_t(gridDim.x) * blockDim.x) {
      if (!one.sound_at(k)) atomicMin(first, static_cast<unsigned long long>(item));
    }
  }
}

// Waits for the stream. A malformed item is copied to the host, whose check words the error.
template <class I>
static void check_on_device(const Context& ctx, const Structures<I>& all) {
  const char* what = "checking a sparse matrix";
  auto fetch = [&](void* host, const void* device, int64_t bytes) {
    if (bytes == 0) return;
    check_cuda(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, ctx.stream()), what);
    check_cuda(cudaStreamSynchronize(ctx.stream()), what);
  };
  const int64_t items = all.distinct();
  unsigned long long first, *flag = ctx.workspace<unsigned long long>(1);
  check_cuda(cudaMemsetAsync(flag, 0xff, sizeof(first), ctx.stream()), what);
  const dim3 grid(blocks_for(all[0].positions(), 256, 4096), blocks_for(items, 1, 1024));
  find_malformed<<<grid, 256, 0, ctx.stream()>>>(all, items, flag);
  check_cuda(cudaGetLastError(), what);
  fetch(&first, flag, sizeof(first));
  if (first == ~0ull) return;

  Structure<I> one = all[first];
  std::vector<I> indices(one.indices.size()), ends(one.ends.size());
  fetch(indices.data(), one.indices.data(), indices.size() * sizeof(I));
  fetch(ends.data(), one.ends.data(), ends.size() * sizeof(I));
  one.indices = In<I, 1>(indices.data(), one.indices);
  one.ends = In<I, 1>(ends.data(), one.ends);
  one.check();
  raise("a sparse matrix is malformed");
}

[[maybe_unused]] static const bool device_check_installed =
    (DeviceCheck<int32_t>::run = check_on_device<int32_t>,
     DeviceCheck<int64_t>::run = check_on_device<int64_t>, true);
#endif

}  // namespace jo::detail
