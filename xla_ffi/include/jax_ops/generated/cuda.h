// Runs a generated kernel on a GPU, where each thread has an item.
#pragma once

#include "../nvrtc/function.h"
#include "values.h"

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

// A thread's buffer in the workspace. The threads' elements of one index lie side by side, so that
// a warp reads them at once. `offset` is in bytes for one thread.
template <class T>
class Interleaved {
 public:
  JO_FN Interleaved(void* workspace, int64_t offset)
      : first_(reinterpret_cast<T*>(static_cast<char*>(workspace) + offset * threads()) +
               thread()) {}
  JO_FN T& operator[](int64_t index) const { return first_[index * threads()]; }

 private:
  T* first_;
};

}  // namespace jo::generated
