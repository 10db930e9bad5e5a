// Reads a packed attribute as the type that a kernel takes it as.
#pragma once

#include "launch.h"

#include "../check.h"
#include "../detail/pack.h"
#include "../dtype.h"
#include "../views.h"
#include "c_library.h"

// JO_CHECK counts its uses for JO_LIBRARY, with a macro that NVRTC lacks. A macro in its place
// would be taken for the real one by CUDA's headers.
#if !defined(__COUNTER__)
enum { __COUNTER__ };
#endif

namespace jo::detail {

template <class T>
struct Unpack {
  JO_FN static T from(const PackedValue& value) {
    if constexpr (is_float<T>) {
      return T(value.real);
    } else {
      return T(value.integer);
    }
  }
};

template <class T>
struct Unpack<List<T>> {
  JO_FN static List<T> from(const PackedValue& value) {
    return {static_cast<const T*>(value.items), value.count};
  }
};

template <class T>
struct Unpack<Optional<T>> {
  JO_FN static Optional<T> from(const PackedValue& value) {
    return value.count < 0 ? Optional<T>() : Optional<T>(Unpack<T>::from(value));
  }
};

}  // namespace jo::detail
