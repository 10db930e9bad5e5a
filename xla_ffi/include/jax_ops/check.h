// JO_CHECK(condition, "text", values...) fails the call with a message that reaches Python.
// On a GPU it ends the thread, and the message is the first text alone.
#pragma once

#include "config.h"

#if !defined(__CUDACC_RTC__)
#include <stdio.h>

#include <stdexcept>
#include <string>
#endif

namespace jo::detail {

// What a message shows of a value.
template <class T>
struct Shown {
  static JO_FN const T& of(const T& value) { return value; }
};

#if !defined(__CUDACC_RTC__)
template <class T>
void append(std::string& text, const T& part) {
  if constexpr (is_integer<T> && !is_same<T, char>) {
    text += std::to_string(part);
  } else if constexpr (__is_constructible(double, T) && !is_same<T, char>) {
    char digits[32];
    snprintf(digits, sizeof(digits), "%g", static_cast<double>(part));
    text += digits;
  } else {
    text += part;
  }
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void raise(const Parts&... parts) {
  std::string text;
  (append(text, Shown<Parts>::of(parts)), ...);
  throw std::invalid_argument(text);
}
#endif

#if defined(__CUDACC__)
struct DeviceError {
  int raised;
  char message[252];
};

// One for each source file. The first failing thread writes it, and the host reads and clears it.
static __device__ DeviceError device_error;

// Taking the address of `note_checks<ThisFile>` anywhere in a file sets its flag at start-up.
namespace {
struct ThisFile {};
}  // namespace
[[maybe_unused]] static bool file_has_checks;
template <class File>
const bool note_checks = (file_has_checks = true);

template <class... Parts>
static __device__ __noinline__ void raise_on_device(const char* message, const Parts&...) {
  if (atomicExch(&device_error.raised, 1) == 0) {
    int i = 0;
    for (; message[i] && i + 1 < int(sizeof(device_error.message)); ++i) {
      device_error.message[i] = message[i];
    }
    device_error.message[i] = 0;
  }
  asm volatile("exit;");
}
#endif

}  // namespace jo::detail

#if defined(__CUDA_ARCH__)
#define JO_DETAIL_RAISE ::jo::detail::raise_on_device
#else
#define JO_DETAIL_RAISE ::jo::detail::raise
#endif

#if defined(__CUDACC__) && !defined(__CUDA_ARCH__)
#define JO_DETAIL_NOTE_CHECK (void)&::jo::detail::note_checks<::jo::detail::ThisFile>
#else
#define JO_DETAIL_NOTE_CHECK
#endif

// Reading the device's error costs a synchronisation, which files without a check never pay. The
// flag tells of checks in code that the host compiles too, and __COUNTER__ of those in device-only
// code above a JO_LIBRARY block.
#define JO_CHECK(condition, ...)                    \
  do {                                              \
    JO_DETAIL_NOTE_CHECK;                           \
    (void)__COUNTER__;                              \
    if (!(condition)) JO_DETAIL_RAISE(__VA_ARGS__); \
  } while (false)
