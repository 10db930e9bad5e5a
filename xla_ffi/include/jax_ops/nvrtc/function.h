// Hands one item of a call to a function that jo.cuda_kernel was given.
#pragma once

#include "values.h"
#include "../math.h"
#include "../random.h"

struct __half;
struct __nv_bfloat16;

namespace jo::detail {

template <int I, class P, class... Ps>
struct NthImpl : NthImpl<I - 1, Ps...> {};
template <class P, class... Ps>
struct NthImpl<0, P, Ps...> {
  using type = Plain<P>;
};
template <int I, class Function>
struct ParameterImpl;
template <int I, class R, class... Ps>
struct ParameterImpl<I, R (*)(Ps...)> : NthImpl<I, Ps...> {};
template <int I, class Function>
using Parameter = typename ParameterImpl<I, Function>::type;

// CUDA's own name for an element type, from <cuda_fp16.h> or <cuda_bf16.h>.
template <class T>
using CudaType =
    If<is_same<T, half>, __half,
       If<is_same<T, bfloat16>, __nv_bfloat16,
          If<is_same<T, int64_t>, long long, If<is_same<T, uint64_t>, unsigned long long, T>>>>;

// Whether a parameter of type P can take an array whose view is V.
template <class P, class V, class E = typename V::Element>
inline constexpr bool takes_array =
    is_any<P, V, Optional<V>, E*,
           If<is_same<E, const E>, const CudaType<Plain<E>>, CudaType<Plain<E>>>*>;

template <class P>
inline constexpr bool is_optional = false;
template <class T>
inline constexpr bool is_optional<Optional<T>> = true;
template <class P>
inline constexpr bool is_pointer = false;
template <class T>
inline constexpr bool is_pointer<T*> = true;

template <class P, class V>
JO_FN P bind_array(const JoCall& call, const JoArray& array, int64_t item) {
  int64_t offset = 0;
  for (int axis = call.batch_rank - 1; axis > 0; --axis) {
    offset += item % call.batch_shape[axis] * array.strides[axis];
    item /= call.batch_shape[axis];
  }
  void* data = static_cast<char*>(array.data) + (offset + item * array.strides[0]);
  if constexpr (is_pointer<P>) {
    return static_cast<P>(data);
  } else {
    if constexpr (is_optional<P>) {
      if (!array.dtype) return P();
    }
    const decltype(extents_of(V())) extents(array.shape, array.rank);
    if constexpr (is_acc<V>) {
      // The threads of one item may add to one element, so every add is atomic.
      return V(static_cast<typename V::Element*>(data), extents, true);
    } else {
      return V(static_cast<typename V::Element*>(data), extents);
    }
  }
}

}  // namespace jo::detail
