// The dtypes of a schema, as C++ types and as run-time values.
#pragma once

#include "abi.h"
#include "complex.h"
#include "config.h"
#include "half.h"

namespace jo {

// The value of a `dtype` attribute. Compare it with jo::dtype_of<T>.
enum class DType : int32_t {};

namespace detail {

template <class T>
JO_HOST_DEVICE constexpr int32_t dtype_code() {
  if constexpr (is_same<T, bool>) {
    return JO_BOOL;
  } else if constexpr (is_integer<T>) {
    int32_t width = sizeof(T) == 1 ? 0 : sizeof(T) == 2 ? 1 : sizeof(T) == 4 ? 2 : 3;
    return (T(-1) < T(1) ? JO_INT8 : JO_UINT8) + width;
  } else if constexpr (is_any<T, half, bfloat16>) {
    return is_same<T, half> ? JO_FLOAT16 : JO_BFLOAT16;
  } else if constexpr (is_float<T>) {
    return is_same<T, float> ? JO_FLOAT32 : JO_FLOAT64;
  } else {
    static_assert(is_any<T, complex64, complex128>,
                  "an array's element is bool, an integer, jo::half, jo::bfloat16, float, double, "
                  "jo::complex64 or jo::complex128");
    return is_same<T, complex64> ? JO_COMPLEX64 : JO_COMPLEX128;
  }
}

template <class T>
struct RealImpl {
  using type = T;
};
template <class T>
struct RealImpl<Complex<T>> {
  using type = T;
};

}  // namespace detail

template <class T>
inline constexpr DType dtype_of = DType(detail::dtype_code<T>());

// The schema's real[T].
template <class T>
using Real = typename detail::RealImpl<T>::type;

}  // namespace jo
