// The kernel around a body that jo.elementwise was given.
#pragma once

#include "values.h"

#include "../cuda/threads.h"

namespace jo::detail {

// A launch as PacketLoop reads it. The arrays stay among the kernel's parameters: a copy that is
// indexed by axis would lie in each thread's local memory.
template <class Step, class Launch>
struct LaunchView {
  using Code = typename Step::Code;

  const Launch& launch;
  int rank;
  const int64_t* shape;
  int64_t packets_per_row, packets;
  int64_t key_words, index;
  const int64_t* index_strides;
  Direction direction;
  typename Code::Attributes attrs;

  // A derivative's direction is the value after the body's attributes.
  JO_FN LaunchView(const Launch& launch, int width)
      : launch(launch),
        rank(launch.call.batch_rank),
        shape(launch.call.batch_shape),
        key_words(key().shape[0]),
        index(launch.call.index),
        index_strides(launch.call.index_strides),
        direction{present(IndicesTo<Step::inputs>()), false} {
    packets = packets_per_row = (shape[rank - 1] + width - 1) / width;
    for (int axis = 0; axis + 1 < rank; ++axis) packets *= shape[axis];
    const PackedValue* next = launch.values;
    read_attributes(attrs, next);
    direction.transposed = Step::is_derivative && next->integer;
  }

  JO_FN const JoArray& input(int k) const {
    return launch.arrays[k + (Code::keys != 0 && k >= Code::key_slot)];
  }
  JO_FN const JoArray& output(int j) const { return launch.result(j); }
  JO_FN const JoArray& key() const { return launch.arrays[Code::key_slot]; }

 private:
  template <int... K>
  JO_FN uint64_t present(Indices<K...>) const {
    return (uint64_t(0) | ... | (uint64_t(input(K).data != nullptr) << K));
  }

  template <int... I, class... Ts>
  JO_FN static void read_attributes(TupleImpl<Indices<I...>, Ts...>& all,
                                    const PackedValue*& next) {
    (read(static_cast<Field<I, Ts>&>(all).value, next), ...);
  }
  template <class T>
  JO_FN static void read(T& attribute, const PackedValue*& next) {
    if constexpr (!is_same<T, Nothing>) attribute = Unpack<T>::from(*next++);
  }
};

template <template <class, class> class Steps, class F, class S, int Args, int Results, int Values>
__device__ JO_INLINE void run_elementwise(const Launch<Args, Results, Values>& launch) {
  using Step = Steps<F, Vector<S, 1>>;
  using Loop = PacketLoop<F, Step, S>;
  static_assert(Step::outputs == Results,
                "the body must return one value for each mut argument and each result. Return "
                "several as results(a, b)");
  const LaunchView<Step, Launch<Args, Results, Values>> view(launch, Loop::width);
  Loop::run(F(), view, int64_t(blockIdx.x) * blockDim.x + threadIdx.x,
            int64_t(gridDim.x) * blockDim.x);
}

}  // namespace jo::detail
