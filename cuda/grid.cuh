// Spreads the rows of a call over a grid of teams.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "items.cuh"
#include "team.cuh"

namespace rows {

// A team with no row left repeats the last one, so that it meets the others at their barriers.
template <class Op, class Team, class Layout, class... Args>
__global__ void __launch_bounds__(kMostThreads)
    run_rows(const Team team, const __grid_constant__ Layout layout, const int64_t count,
             Args... args) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  auto row = [&](auto... items) { Op::row(team, items...); };
  layout.at(i < count ? i : count - 1, row, args...);
}

// A block takes every parts-th group of one slot's rows, and leaves its totals in its own row of
// `first` and, with two sums, of `second`. There is no atomic add, so results repeat exactly.
template <class Op, int Count, class Team, class Layout, class C, class... Args>
__global__ void __launch_bounds__(kMostThreads)
    run_rows_summing(const Team team, const __grid_constant__ Layout layout,
                     const __grid_constant__ SumPlan plan, const unsigned parts, C* first,
                     C* second, Args... args) {
  typename Team::Total totals[Count];
#pragma unroll
  for (int s = 0; s < Count; ++s) {
    totals[s] = team.open_total((s ? second : first) + blockIdx.x * team.size);
  }
  for (int64_t group = blockIdx.x % parts; group * blockDim.y < plan.depth; group += parts) {
    const int64_t k = group * blockDim.y + threadIdx.y;
    const int64_t i = plan.item(blockIdx.x / parts, k < plan.depth ? k : plan.depth - 1);
    totals[0].counts = totals[Count - 1].counts = k < plan.depth;
    auto row = [&](auto... items) {
      if constexpr (Count == 1) {
        Op::row(team, items..., totals[0]);
      } else {
        Op::row(team, items..., totals[0], totals[1]);
      }
    };
    layout.at(i, row, args...);
  }
#pragma unroll
  for (int s = 0; s < Count; ++s) team.close_total(totals[s]);
}

inline constexpr int kAdders = kMostThreads / kWarp;

// A block of kWarp by kAdders threads adds up kWarp columns of the parts of one slot.
template <class C>
__global__ void add_parts(const C* totals, const unsigned parts, const int64_t size, C* result) {
  __shared__ C shares[kAdders][kWarp];
  const int64_t strips = (size + kWarp - 1) / kWarp, slot = blockIdx.x / strips;
  const int64_t column = blockIdx.x % strips * kWarp + threadIdx.x;
  C sum = 0;
  for (unsigned part = threadIdx.y; part < parts && column < size; part += kAdders) {
    sum += totals[(slot * parts + part) * size + column];
  }
  shares[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= size) return;
  for (int y = 1; y < kAdders; ++y) sum += shares[y][threadIdx.x];
  result[slot * size + column] = sum;
}

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Kernel, class... Args>
void launch(jo::Context& ctx, Kernel kernel, int64_t blocks, dim3 block, const Args&... args) {
  if (blocks > INT32_MAX) throw std::length_error("one launch cannot take so many rows");
  kernel<<<unsigned(blocks), block, 0, ctx.stream()>>>(args...);
}

inline int multiprocessors() {
  int device, count;
  jo::check_cuda(cudaGetDevice(&device));
  jo::check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

class Grid {
 public:
  template <class Op, class T, class... Args>
  static void run(jo::Context& ctx, const In<T>& x, const Args&... args) {
    using Strides = Layout<1 + sizeof...(Args)>;
    with_team<T>(x.dim(0), is_aligned(x) && (is_aligned(args) && ...), [&](auto team, dim3 block) {
      launch(ctx, run_rows<Op, decltype(team), Strides, const T*, Plain<Args>...>,
             divide_up(x.count(), block.y), block, team, Strides(x, args...), x.count(), plain(x),
             plain(args)...);
    });
  }

  template <class Op, class C, int Count, class T, class... Args>
  static void run_summing(jo::Context& ctx, const Sum<C> (&sums)[Count], const In<T>& x,
                          const Args&... args) {
    static_assert(Count <= 2);
    using Strides = Layout<1 + sizeof...(Args)>;
    const SumPlan plan(sums[0]);
    const int64_t size = x.dim(0);
    const bool aligned = is_aligned(x) && (is_aligned(args) && ...) && is_aligned(sums[0]) &&
                         is_aligned(sums[Count - 1]);
    with_team<T>(size, aligned, [&](auto team, dim3 block) {
      // Enough blocks to fill the device, and no more: each adds a row of totals to the traffic.
      const int64_t blocks = multiprocessors() * (1024 / (block.x * block.y));
      const unsigned parts =
          std::min(divide_up(blocks, plan.slots), divide_up(plan.depth, block.y));
      C* totals[Count];
      for (int s = 0; s < Count; ++s) {
        totals[s] = parts > 1 ? ctx.workspace<C>(plan.slots * parts * size) : sums[s].data();
      }
      launch(ctx, run_rows_summing<Op, Count, decltype(team), Strides, C, const T*, Plain<Args>...>,
             plan.slots * parts, block, team, Strides(x, args...), plan, parts, totals[0],
             totals[Count - 1], plain(x), plain(args)...);
      for (int s = 0; s < Count && parts > 1; ++s) {
        launch(ctx, add_parts<C>, plan.slots * divide_up(size, kWarp), dim3(kWarp, kAdders),
               totals[s], parts, size, sums[s].data());
      }
    });
  }

 private:
  static constexpr unsigned kUsualThreads = 256;

  template <class T, class Start>
  static void with_team(int64_t size, bool aligned, Start start) {
    if (size == 0) return;
    if (aligned && size % packet_width<T> == 0) {
      start(CudaTeam<T, packet_width<T>>{size}, block_for<T, packet_width<T>>(size));
    } else {
      start(CudaTeam<T, 1>{size}, block_for<T, 1>(size));
    }
  }

  // The smallest team that holds a row in its registers, or else the largest.
  template <class T, int Width>
  static dim3 block_for(int64_t size) {
    const int64_t needed = divide_up(size, CudaTeam<T, Width>::kSlots * Width);
    // Fewer than four threads would use only part of each 64 bytes that they load.
    unsigned threads = 4;
    while (threads < needed && threads < kMostThreads)
      threads += std::min<unsigned>(threads, kWarp);
    return dim3(threads, std::max(kUsualThreads / threads, 1u));
  }
};

}  // namespace rows
