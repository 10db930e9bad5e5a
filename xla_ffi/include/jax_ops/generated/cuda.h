// Runs a generated kernel on a GPU, where an item has a thread, a block or several.
#pragma once

#include "../atomic.h"
#include "../nvrtc/function.h"
#include "lanes.h"

namespace jo::generated {

JO_FN int64_t thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
JO_FN int64_t threads() { return int64_t(gridDim.x) * blockDim.x; }

JO_FN int64_t items_of(const JoCall& call) {
  int64_t items = 1;
  for (int axis = 0; axis < call.batch_rank; ++axis) items *= call.batch_shape[axis];
  return items;
}

template <class S>
JO_FN S* item_of(const JoCall& call, const JoArray& array, int64_t item) {
  char* const data = static_cast<char*>(array.data);
  return reinterpret_cast<S*>(data + detail::offset_of(call, array.strides, item));
}

template <class T>
JO_FN T* at(void* workspace, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<char*>(workspace) + offset);
}

// An array in shared memory, at an address that seems to depend on the kernel's parameter. NVRTC 13
// takes minutes over a deep calculation, such as an eigh of 3 rows, none of whose inputs does.
template <class T>
JO_FN T* shared(T* array, const detail::LaunchHeader& launch) {
  return array + int(launch.phase >> 40);
}

// The threads that have one item: a single one, or a whole block. All of a block run the item's
// scalar statements alike, so they reach every barrier together.
template <int Size>
struct Team {
  static constexpr int size = Size;

  static JO_FN int64_t number() { return Size == 1 ? thread() : blockIdx.x; }
  static JO_FN int64_t count() { return Size == 1 ? threads() : gridDim.x; }
  static JO_FN void wait() { __syncthreads(); }

  template <class S, class T>
  static JO_FN void put(S& place, T value) {
    wait();
    if (threadIdx.x == 0) place = value;
    wait();
  }

  template <class T>
  static JO_FN void add(T& place, T value) {
    if (threadIdx.x == 0) atomic_add(&place, value);
  }

  // Every thread gets the same bits.
  template <class T, class Combine>
  static JO_FN Vec<T, 1> fold(Vec<T, 1> v, const Combine& combine) {
    using Word = detail::If<(sizeof(T) < 4), int, T>;
    for (int step = 16; step > 0; step /= 2) {
      v = combine(v, Vec<T, 1>(__shfl_down_sync(~0u, Word(v.raw), step)));
    }
    if constexpr (Size == 32) {
      return __shfl_sync(~0u, Word(v.raw), 0);
    } else {
      __shared__ T warps[Size / 32];
      wait();
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = v.raw;
      wait();
      v = warps[0];
      for (int warp = 1; warp < Size / 32; ++warp) v = combine(v, Vec<T, 1>(warps[warp]));
      return v;
    }
  }
  template <class T, class Combine>
  static JO_FN Mask<T, 1> fold(const Mask<T, 1>& mask, const Combine& combine) {
    return Mask<T, 1>(fold(mask.bits, combine));
  }
};

// A thread's buffer in the workspace of a block of `Threads`. Their elements of one index lie side
// by side, so that a warp reads them at once. `offset` is in bytes for one thread.
template <class T, int Threads>
class Own {
 public:
  JO_FN Own(void* workspace, int64_t offset)
      : first_(at<T>(workspace, offset * Threads) + threadIdx.x) {}
  JO_FN T& operator[](int64_t index) const { return first_[index * Threads]; }

 private:
  T* first_;
};

// The same across the grid, for the sources of release 0.1.0. Each index needs an address of its
// own.
template <class T>
class Interleaved {
 public:
  JO_FN Interleaved(void* workspace, int64_t offset)
      : first_(at<T>(workspace, offset * threads()) + thread()) {}
  JO_FN T& operator[](int64_t index) const { return first_[index * threads()]; }

 private:
  T* first_;
};

// The threads of a block of one warp that run neighbouring items side by side. Near the `end` those
// are only its first few.
class Warp {
 public:
  JO_FN Warp(int64_t own, int64_t end) {
    const int64_t left = end - (own - threadIdx.x);
    size = left < blockDim.x ? left : blockDim.x;
    mask = ~0u >> (32 - size);
  }

  // A failed check has ended its thread, and the others cannot copy without it.
  JO_FN void wait() const {
    __syncwarp(mask);
    if (__ballot_sync(mask, true) != mask) asm volatile("exit;");
  }

  template <class T>
  JO_FN T* pointer_of(int thread, T* own) const {
    return reinterpret_cast<T*>(
        __shfl_sync(mask, reinterpret_cast<unsigned long long>(own), thread));
  }

  template <class T>
  JO_FN void add(T& place, T value) const {
    for (int step = 16; step > 0; step /= 2) {
      const bool exists = threadIdx.x + step < size;
      const T other = __shfl_sync(mask, value, exists ? threadIdx.x + step : threadIdx.x);
      if (exists) value += other;
    }
    if (threadIdx.x == 0) atomic_add(&place, value);
  }

  JO_FN Vec<int32_t, 1> largest(Vec<int32_t, 1> v) const {
    wait();
    for (int step = 16; step > 0; step /= 2) {
      const unsigned other = threadIdx.x + step < size ? threadIdx.x + step : threadIdx.x;
      v = max(v, Vec<int32_t, 1>(__shfl_sync(mask, v.raw, other)));
    }
    return __shfl_sync(mask, v.raw, 0);
  }

  unsigned size, mask;
};

// Up to `Width` neighbouring elements of an array in shared memory, for each thread of a warp or,
// if there is one row, for all. The warp copies them together, so that its accesses are neighbours
// too.
template <class T, int Rows, int Width>
class Tile {
 public:
  JO_FN explicit Tile(char* memory) : data_(reinterpret_cast<T*>(memory)) {}
  JO_FN T& operator[](int index) const { return data_[(Rows > 1) * threadIdx.x * kPitch + index]; }

  // Each thread names the first of its own `length` elements.
  JO_FN void fetch(const Warp& warp, const T* own, unsigned length) const {
    warp.wait();
    const unsigned turns = turns_for(warp, length);
#pragma unroll 1
    for (unsigned first = 0; first < turns; first += kInFlight) {
      T held[kInFlight];
#pragma unroll
      for (unsigned k = 0; k < kInFlight; ++k) {
        const Place at(warp, first + k);
        const T* row = Rows > 1 ? warp.pointer_of(at.row, own) : own;
        if (first + k < turns && at.column < length) held[k] = row[at.column];
      }
#pragma unroll
      for (unsigned k = 0; k < kInFlight; ++k) {
        const Place at(warp, first + k);
        if (first + k < turns && at.column < length) data_[at.row * kPitch + at.column] = held[k];
      }
    }
    warp.wait();
  }

  JO_FN void flush(const Warp& warp, T* own, unsigned length) const {
    warp.wait();
    const unsigned turns = turns_for(warp, length);
#pragma unroll 4
    for (unsigned turn = 0; turn < turns; ++turn) {
      const Place at(warp, turn);
      T* row = Rows > 1 ? warp.pointer_of(at.row, own) : own;
      if (at.column < length) row[at.column] = data_[at.row * kPitch + at.column];
    }
  }

 private:
  static constexpr unsigned kPitch = Width | 1, kInFlight = Rows == 1 ? 4 : Width < 8 ? Width : 8;

  static JO_FN unsigned turns_for(const Warp& warp, unsigned length) {
    return Rows > 1 ? Width : (length + warp.size - 1) / warp.size;
  }

  // The element that this thread copies in one turn.
  struct Place {
    JO_FN Place(const Warp& warp, unsigned turn) {
      const unsigned element = turn * warp.size + threadIdx.x;
      row = Rows > 1 ? element / Width : 0, column = element - row * Width;
    }
    unsigned row, column;
  };

  T* data_;
};

}  // namespace jo::generated
