// The team of xla_ffi/kernels/rows/team.h on a GPU: the threads of a block that share threadIdx.y.
//
// Threads take turns at packets of Width elements, each one vector load. A thread keeps its first
// packets in registers, so a row that they cover is read once however many passes an op makes. The
// rest of a longer row is read again, from the L2 cache.
//
// blockDim.x is a power of two or a multiple of 32, and a block is whole warps. All teams of a
// block make the same calls, since they meet at its barriers.
#pragma once

#include "../xla_ffi/kernels/rows/team.h"

namespace rows {

inline constexpr int kWarp = 32, kMostThreads = 512;

template <class S, int Width>
struct alignas(sizeof(S) * Width < 16 ? sizeof(S) * Width : 16) Packet {
  S at[Width];
};

template <class T>
inline constexpr int packet_width = 16 / sizeof(T);

template <int Width>
struct Place {
  int64_t start;

  template <class S>
  JO_FN jo::Vec<Compute<S>, Width> load(const S* data) const {
    const auto packet = *reinterpret_cast<const Packet<S, Width>*>(data + start);
    return jo::Vec<Compute<S>, Width>::load(packet.at);
  }

  template <class S>
  JO_FN void store(S* data, jo::Vec<Compute<S>, Width> value) const {
    Packet<S, Width> packet;
    value.store(packet.at);
    *reinterpret_cast<Packet<S, Width>*>(data + start) = packet;
  }
};

template <class T, int Width>
class CudaTeam {
  using C = Compute<T>;
  using V = jo::Vec<C, Width>;
  using Far = Place<Width>;
  // Loops over slots are unrolled, which lets an array indexed by one live in registers.
  struct Held : Far {
    int slot;
  };

 public:
  using Value = C;
  static constexpr int kSlots = Width == 1 ? 4 : 16 / Width;

  int64_t size;

  struct Row {
    const T* data;
    V held[kSlots];

    JO_FN V operator[](Held at) const { return held[at.slot]; }
    JO_FN V operator[](Far at) const { return at.load(data); }
    JO_FN void prefetch(Far) const {}
  };

  template <class F>
  struct Cache {
    F compute;
    V held[kSlots];

    JO_FN V fill(Held at) { return held[at.slot] = compute(at); }
    JO_FN V fill(Far at) { return compute(at); }
    JO_FN V operator[](Held at) const { return held[at.slot]; }
    JO_FN V operator[](Far at) const { return compute(at); }
  };

  // `data` is a row that the block has to itself. Only a block of one team has far places.
  struct Total {
    C* data;
    bool counts;
    V held[kSlots];

    JO_FN void add(Held at, V value) {
      if (counts) held[at.slot] += value;
    }
    JO_FN void add(Far at, V value) { at.store(data, at.load(data) + value); }
  };

  __device__ JO_INLINE Row read(const T* data) const {
    Row row;
    row.data = data;
    // With no branch between them, all the loads are in flight at once.
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      row.held[slot] = Far{start(slot) < size ? start(slot) : 0}.load(data);
    }
    return row;
  }

  template <class F>
  __device__ JO_INLINE Cache<F> cache(T*, F compute) const {
    return {compute, {}};
  }

  __device__ JO_INLINE int span() const { return blockDim.x * kSlots * Width; }
  __device__ JO_INLINE CudaTeam part(int64_t begin) const {
    return {size - begin < span() ? size - begin : span()};
  }
  __device__ JO_INLINE bool leads() const { return threadIdx.x == 0; }
  __device__ JO_INLINE void wait() const { __syncthreads(); }

  template <class F>
  __device__ JO_INLINE void write(T* result, F f) const {
    each(ROWS_AT(at) { at.store(result, f(at)); });
  }

  template <class F>
  __device__ JO_INLINE C max(F f) const {
    C peak = minus_infinity<C>();
    each(ROWS_AT(at) { peak = Larger()(peak, largest(f(at))); });
    return across(peak, Larger());
  }

  template <class F>
  __device__ JO_INLINE C sum(F f) const {
    C total = 0;
    each(ROWS_AT(at) { total += jo::reduce_sum(f(at)); });
    return across(total, Plus());
  }

  template <class F>
  __device__ JO_INLINE Two<C> sums(F f) const {
    Two<C> total{0, 0};
    each(ROWS_AT(at) {
      const Two<V> terms = f(at);
      total.first += jo::reduce_sum(terms.first), total.second += jo::reduce_sum(terms.second);
    });
    return {across(total.first, Plus()), across(total.second, Plus())};
  }

  __device__ JO_INLINE Total open_total(C* data) const {
    each_far(ROWS_AT(at) { at.store(data, V(0)); });
    return {data, true, {}};
  }

  // Adds up what the block's teams hold, in order, and stores it.
  __device__ JO_INLINE void close_total(const Total& total) const {
    __shared__ Packet<C, Width> shares[kMostThreads];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      __syncthreads();
      total.held[slot].store(shares[threadIdx.y * blockDim.x + threadIdx.x].at);
      __syncthreads();
      if (threadIdx.y > 0 || start(slot) >= size) continue;
      V sum = 0;
#pragma unroll 1
      for (unsigned y = 0; y < blockDim.y; ++y) {
        sum += V::load(shares[y * blockDim.x + threadIdx.x].at);
      }
      Far{start(slot)}.store(total.data, sum);
    }
  }

 private:
  struct Plus {
    JO_FN C operator()(C a, C b) const { return a + b; }
  };
  // This drops a NaN, and so gives the same in either order, as `across` needs.
  struct Larger {
    __device__ JO_INLINE C operator()(C a, C b) const { return ::fmax(a, b); }
  };

  template <int N>
  __device__ JO_INLINE static C largest(jo::Vec<C, N> v) {
    if constexpr (N == 1) {
      return v[0];
    } else {
      return Larger()(largest(jo::low_half(v)), largest(jo::high_half(v)));
    }
  }

  __device__ JO_INLINE static int start(int slot) {
    return (slot * blockDim.x + threadIdx.x) * Width;
  }

  template <class F>
  __device__ JO_INLINE void each(F f) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (start(slot) < size) f(Held{{start(slot)}, slot});
    }
    each_far(f);
  }

  template <class F>
  __device__ JO_INLINE void each_far(F f) const {
#pragma unroll 1
    for (int64_t at = start(kSlots); at < size; at += blockDim.x * Width) f(Far{at});
  }

  // Combines one value from each member. All get the same bits.
  template <class Combine>
  __device__ JO_INLINE static C across(C value, Combine combine) {
#pragma unroll 1
    for (int distance = (blockDim.x < kWarp ? blockDim.x : kWarp) / 2; distance; distance /= 2) {
      value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    if (blockDim.x <= kWarp) return value;

    __shared__ C of_warp[kMostThreads / kWarp];
    const int warps = blockDim.x / kWarp;
    C* ours = of_warp + threadIdx.y * warps;
    __syncthreads();
    if (threadIdx.x % kWarp == 0) ours[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = ours[0];
#pragma unroll 1
    for (int warp = 1; warp < warps; ++warp) value = combine(value, ours[warp]);
    return value;
  }
};

}  // namespace rows
