// Hands one item of a call to a function that jo.cuda_kernel was given.
#pragma once

#include "values.h"

#include "../cuda/threads.h"
#include "../math.h"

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

// As Walk::offset, but it reads the kernel's parameter in place.
JO_FN int64_t offset_of(const JoCall& call, const int64_t* strides, int64_t item) {
  int64_t offset = 0;
#pragma unroll 1
  for (int axis = call.batch_rank - 1; axis > 0; --axis) {
    offset += item % call.batch_shape[axis] * strides[axis];
    item /= call.batch_shape[axis];
  }
  return offset + item * strides[0];
}

JO_FN Key bind_key(const JoCall& call, const JoArray& array, int64_t item) {
  const ItemKey key(array.data, offset_of(call, array.strides, item), array.shape[0],
                    call.index + offset_of(call, call.index_strides, item));
  return Key(key.k0, key.k1, key.item);
}

template <class P, class V>
JO_FN P bind_array(const JoCall& call, const JoArray& array, int64_t item) {
  void* data = static_cast<char*>(array.data) + offset_of(call, array.strides, item);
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
