// Calls an op from a generated kernel, once for all the lanes that run.
#pragma once

#include "cpu.h"

namespace jo::generated {

template <class S, int64_t Size>
struct Passed {
  S* buffer;
};
template <int64_t Size, class S>
JO_FN Passed<S, Size> passed(S* buffer) {
  return {buffer};
}

// The op takes each lane's array whole, so a buffer of Vecs is transposed to and from a copy.
template <int N>
class Calling {
 public:
  template <class Active>
  Calling(const Task& task, const Active& mask) : call_(task.call) {
    const auto active = by_lane(mask);
    for (int lane = 0; lane < N; ++lane) {
      rows_[lane] = active[lane] ? count_ : N - 1;
      count_ += active[lane] != 0;
    }
  }

  // The first `args` arrays are the arguments. Returns false if the op fails.
  template <class... S, int64_t... Sizes>
  JO_APART bool operator()(const JoCallee& callee, int args, Passed<S, Sizes>... arrays) const {
    if (!count_) return true;
    const int64_t mark = call_.host->mark(&call_);
    const int64_t counts[] = {(detail::is_vec<S> ? count_ : 1)...};
    void* const data[] = {place(arrays)...};
    for (void* each : data) {
      if (!each) return false;
    }
    int k = 0;
    ((k < args ? move<true>(arrays, data[k]) : void(), ++k), ...);
    if (call_.host->call_op(&call_, &callee, data, counts)) return false;
    k = 0;
    ((k < args ? void() : move<false>(arrays, data[k]), ++k), ...);
    call_.host->release(&call_, mark);
    return true;
  }

 private:
  template <class S, int64_t Size>
  void* place(Passed<S, Size> array) const {
    if (detail::is_vec<S>) return call_.host->allocate(&call_, Size * sizeof(S), 0);
    return const_cast<void*>(static_cast<const void*>(array.buffer));
  }

  template <bool IsArgument, class S, int64_t Size>
  void move(Passed<S, Size> array, void* data) const {
    if constexpr (detail::is_vec<S>) {
      using T = detail::If<IsArgument, typename S::Scalar, const typename S::Scalar>;
      Spread<T, N> copy;
      for (int lane = 0; lane < N; ++lane)
        copy.rows[lane] = static_cast<T*>(data) + rows_[lane] * Size;
      if constexpr (IsArgument) {
        write_items<Size>(array.buffer, copy);
      } else {
        read_items<Size>(copy, array.buffer);
      }
    }
  }

  const JoCall& call_;
  int rows_[N], count_ = 0;  // The lanes that do not run share the last row, which is then spare.
};

}  // namespace jo::generated
