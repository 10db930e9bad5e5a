// Runs a generated kernel on a GPU, where an item has a thread or a block.
#pragma once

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

// A thread's buffer in the workspace. The threads' elements of one index lie side by side, so that
// a warp reads them at once. `offset` is in bytes for one thread.
template <class T>
class Interleaved {
 public:
  JO_FN Interleaved(void* workspace, int64_t offset)
      : first_(at<T>(workspace, offset * threads()) + thread()) {}
  JO_FN T& operator[](int64_t index) const { return first_[index * threads()]; }

 private:
  T* first_;
};

}  // namespace jo::generated
