// Reads an attribute as the C++ type that a kernel takes it as.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../abi.h"
#include "../context.h"
#include "../dtype.h"
#include "../views.h"
#include "pack.h"

namespace jo::detail {

// Where a kernel's parameters will be read.
struct Target {
  const JoCall& call;
  bool on_device;
  void (*upload)(const JoCall& call, void* device, const void* host, int64_t bytes) = nullptr;

  // A list of make(0), ..., make(count - 1) that the kernel can read.
  template <class T, class F>
  List<T> list(int64_t count, F make) const {
    T* data = allocate<T>(call, count, false);
    for (int64_t k = 0; k < count; ++k) data[k] = make(k);
    if (!on_device) return {data, count};
    T* copy = allocate<T>(call, count, true);
    upload(call, copy, data, count * sizeof(T));
    return {copy, count};
  }
};

constexpr JoParam optional(JoParam param) {
  param.is_optional = true;
  return param;
}

constexpr JoParam list_of(JoParam param) {
  param.is_list = true;
  return param;
}

template <class T, class = int>
struct Attribute {
  static_assert(never<T>,
                "not a kernel parameter. Arrays are jo::In, Out, Acc or Mut in .each, the same in "
                "jo::Batch<> in .cpu and .cuda, and the template type in .elementwise. Attributes "
                "are bool, integers, float, double, jo::DType, std::string, and jo::List, "
                "std::vector, jo::Optional or std::optional of those");
};

template <class T>
struct Attribute<T, EnableIf<is_number<T> || is_same<T, DType>>> {
  static constexpr bool on_device = true;
  static constexpr JoParam describe() {
    if constexpr (is_same<T, DType>) {
      return {JO_ROLE_DTYPE, 0, 0, false, false, false, 0};
    } else {
      return {JO_ROLE_NUMBER, dtype_code<T>(), 0, false, false, false, 0};
    }
  }
  static T read(const Target&, const JoValue& value, int64_t k = 0) {
    if constexpr (is_float<T>) {
      if (value.kind == JO_VALUE_FLOAT) return T(static_cast<const double*>(value.data)[k]);
    }
    return T(static_cast<const int64_t*>(value.data)[k]);
  }
};

template <class T>
struct Attribute<T, EnableIf<is_any<T, std::string, std::string_view>>> {
  static constexpr bool on_device = false;
  static constexpr JoParam describe() { return {JO_ROLE_TEXT, 0, 0, false, false, false, 0}; }
  static T read(const Target&, const JoValue& value, int64_t k = 0) {
    const JoText& text = static_cast<const JoText*>(value.data)[k];
    return T(text.data, text.size);
  }
};

template <class T>
struct Attribute<List<T>> {
  static_assert(!is_same<T, std::string>, "take a list of str as jo::List<std::string_view>");
  static constexpr bool on_device = Attribute<T>::on_device;
  static constexpr JoParam describe() { return list_of(Attribute<T>::describe()); }
  static List<T> read(const Target& target, const JoValue& value) {
    return target.list<T>(value.count,
                          [&](int64_t k) { return Attribute<T>::read(target, value, k); });
  }
};

template <class T>
struct Attribute<std::vector<T>> {
  static constexpr bool on_device = false;
  static constexpr JoParam describe() { return list_of(Attribute<T>::describe()); }
  static std::vector<T> read(const Target& target, const JoValue& value) {
    std::vector<T> items(value.count);
    for (int64_t k = 0; k < value.count; ++k) items[k] = Attribute<T>::read(target, value, k);
    return items;
  }
};

template <class Wrapper, class T, bool OnDevice>
struct OptionalAttribute {
  static constexpr bool on_device = OnDevice && Attribute<T>::on_device;
  static constexpr JoParam describe() { return optional(Attribute<T>::describe()); }
  static Wrapper read(const Target& target, const JoValue& value) {
    return value.kind == JO_VALUE_NONE ? Wrapper() : Wrapper(Attribute<T>::read(target, value));
  }
};

template <class T>
struct Attribute<Optional<T>> : OptionalAttribute<Optional<T>, T, true> {};
template <class T>
struct Attribute<std::optional<T>> : OptionalAttribute<std::optional<T>, T, false> {};

// For reads that no check at load has covered.
template <class T>
bool can_read(const JoValue& value) {
  constexpr JoParam param = Attribute<T>::describe();
  if (value.kind == JO_VALUE_NONE) return param.is_optional;
  if (!param.is_list && value.count != 1) return false;
  if (value.kind == JO_VALUE_FLOAT) return param.dtype == JO_FLOAT32 || param.dtype == JO_FLOAT64;
  return (value.kind == JO_VALUE_TEXT) == (param.role == JO_ROLE_TEXT);
}

}  // namespace jo::detail
