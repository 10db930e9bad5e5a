// Kernels that apply a function of vectors to each element of one array or two.
#pragma once

#include "grid.cuh"

namespace rows {

template <class T>
using Elements = jo::Batch<jo::In<T>>;

template <class F, class T, class... Pointers>
__global__ void map_packets(const int64_t count, T* result, Pointers... inputs) {
  const Place<packet_width<T>> at{(int64_t(blockIdx.x) * blockDim.x + threadIdx.x) *
                                  packet_width<T>};
  if (at.start < count) at.store(result, F()(at.load(inputs)...));
}

// For arguments that are broadcast, or that are no whole packets.
template <class F, class T, class Layout, class... Pointers>
__global__ void map_elements(const __grid_constant__ Layout layout, const int64_t count, T* result,
                             Pointers... inputs) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  auto apply = [&](auto... items) { Place<1>{i}.store(result, F()(Place<1>{0}.load(items)...)); };
  if (i < count) layout.at(i, apply, inputs...);
}

template <class F, class T, class... Batches>
void map(jo::Context& ctx, jo::Batch<jo::Out<T>> result, Batches... inputs) {
  constexpr int threads = 256, width = packet_width<T>;
  const int64_t count = result.count();
  if (count % width == 0 && is_aligned(result) &&
      ((inputs.contiguous() && is_aligned(inputs)) && ...)) {
    return launch(ctx, map_packets<F, T, Plain<Batches>...>, divide_up(count, threads * width),
                  dim3(threads), count, result.data(), inputs.data()...);
  }
  using Strides = Layout<sizeof...(Batches)>;
  launch(ctx, map_elements<F, T, Strides, Plain<Batches>...>, divide_up(count, threads),
         dim3(threads), Strides(inputs...), count, result.data(), inputs.data()...);
}

template <class F>
struct Unary {
  template <class T>
  void operator()(jo::Context& ctx, Elements<T> x, jo::Batch<jo::Out<T>> y) const {
    map<F>(ctx, y, x);
  }
};

template <class F>
struct Binary {
  template <class T>
  void operator()(jo::Context& ctx, Elements<T> a, Elements<T> b, jo::Batch<jo::Out<T>> y) const {
    map<F>(ctx, y, a, b);
  }
};

}  // namespace rows
