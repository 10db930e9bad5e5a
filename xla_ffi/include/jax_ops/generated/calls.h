// Calls an op from a generated kernel, once for all the lanes that run.
#pragma once

#include "cpu.h"

namespace jo::generated {

template <class S>
struct Passed {
  S* buffer;
  int64_t size;
};
template <class S>
Passed(S*, int64_t) -> Passed<S>;

// The op takes each lane's array whole, so a buffer of Vecs is transposed to and from a copy.
template <int N>
class Calling {
 public:
  template <class Active>
  Calling(const Task& task, const Active& mask) : call_(task.call) {
    const auto active = by_lane(mask);
    for (int lane = 0; lane < N; ++lane) lanes_[count_] = lane, count_ += active[lane] != 0;
  }

  // The first `args` arrays are the arguments. Returns false if the op fails.
  template <class... S>
  JO_APART bool operator()(const JoCallee& callee, int args, Passed<S>... arrays) const {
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
  template <class S>
  void* place(Passed<S> array) const {
    if (detail::is_vec<S>) return call_.host->allocate(&call_, array.size * sizeof(S), 0);
    return const_cast<void*>(static_cast<const void*>(array.buffer));
  }

  template <bool IsArgument, class S>
  void move(Passed<S> array, void* data) const {
    if constexpr (detail::is_vec<S>) {
      auto* copy = static_cast<typename S::Scalar*>(data);
      for (int k = 0; k < count_; ++k) {
        for (int64_t j = 0; j < array.size; ++j, ++copy) {
          auto& own = element(array.buffer, lanes_[k], j);
          IsArgument ? (*copy = own) : (own = *copy);
        }
      }
    }
  }

  const JoCall& call_;
  int lanes_[N], count_ = 0;
};

}  // namespace jo::generated
