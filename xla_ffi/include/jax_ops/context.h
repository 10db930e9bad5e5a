// What a kernel may ask of the runtime while it runs.
#pragma once

#include <exception>
#include <string_view>

#include "abi.h"
#include "check.h"

#if defined(__CUDACC__)
#include <cuda_runtime.h>
#endif

namespace jo {
namespace detail {

// Unwinds a kernel whose call has failed already.
struct Failed {};

__attribute__((noinline, cold)) inline void report_exception(const JoCall& call) {
  try {
    throw;
  } catch (const Failed&) {
  } catch (const std::exception& error) {
    call.host->fail(&call, error.what());
  } catch (const char* text) {
    call.host->fail(&call, text);
  } catch (const std::string& text) {
    call.host->fail(&call, text.c_str());
  } catch (...) {
    call.host->fail(&call, "the kernel threw something that is not a std::exception");
  }
}

// Exceptions stop here, on this side of the ABI.
template <class F>
JO_INLINE int guard(const JoCall& call, F body) {
  try {
    body();
    return 0;
  } catch (...) {
    report_exception(call);
    return 1;
  }
}

template <class T>
T* allocate(const JoCall& call, int64_t count, bool on_device) {
  int64_t bytes;
  if (count < 0 || __builtin_mul_overflow(count, int64_t(sizeof(T)), &bytes)) {
    raise("the kernel asked for a workspace of ", count, " elements");
  }
  void* data = call.host->allocate(&call, bytes, on_device);
  if (!data) throw Failed{};
  return static_cast<T*>(data);
}

template <class T>
void mix_into(uint64_t& hash, const T& value) {
  if constexpr (is_number<T> || __is_enum(T)) {
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    hash = (hash * 0x9E3779B97F4A7C15u + bits) * 0xD6E8FEB86659FD93u;
    hash ^= hash >> 32;
  } else if constexpr (is_any<T, std::string, std::string_view>) {
    mix_into(hash, std::hash<std::string_view>()(value));
  }
}

}  // namespace detail

class Context {
 public:
  explicit Context(const JoCall& call, bool on_device = false)
      : call_(&call), on_device_(on_device) {}

  // Calls body(begin, end) on ranges that cover [0, n), on XLA's threads and this one. A range has
  // at least `grain` indices: choose it so that they take some 10 microseconds. Calls may nest.
  template <class F>
  void parallel_for(int64_t n, int64_t grain, F body) const {
    struct Job {
      const JoCall& call;
      F& body;
    } job{*call_, body};
    auto run = [](void* arg, int64_t begin, int64_t end) {
      Job& job = *static_cast<Job*>(arg);
      return detail::guard(job.call, [&] { job.body(begin, end); });
    };
    if (call_->host->parallel_for(call_, n, grain, run, &job)) throw detail::Failed{};
  }

  int64_t num_threads() const { return call_->host->num_threads(call_); }

  // Uninitialised memory, on the device in a `.cuda` kernel. It lives as long as the kernel, item
  // or parallel_for range that asks for it.
  template <class T>
  T* workspace(int64_t count) const {
    return detail::allocate<T>(*call_, count, on_device_);
  }

  // The call site's S(args...). It is made at the first run on a device, and destroyed with the
  // executable, so `args` may hold shapes and attributes but no array's values. There is one object
  // for each S and each value of the numbers and strings among `args`.
  template <class S, class... Args>
  S& state(const Args&... args) {
    // Writable, so that no linker folds the tags of two types into one.
    static char tag;
    auto construct = [&] { return new S(args...); };
    struct Job {
      const JoCall& call;
      decltype(construct)& make;
    } job{*call_, construct};
    auto make = [](void* arg) {
      Job& job = *static_cast<Job*>(arg);
      void* made = nullptr;
      detail::guard(job.call, [&] { made = job.make(); });
      return made;
    };
    auto destroy = [](void* state) { delete static_cast<S*>(state); };
    uint64_t key = reinterpret_cast<uint64_t>(&tag);
    (detail::mix_into(key, args), ...);
    void* state =
        call_->host->state(call_, reinterpret_cast<const void*>(key), make, &job, destroy);
    if (!state) throw detail::Failed{};
    return *static_cast<S*>(state);
  }

  // The items of an `.each` kernel run side by side, so they share the state read-only.
  template <class S, class... Args>
  const S& state(const Args&... args) const {
    return Context(*this).state<S>(args...);
  }

  int device() const { return call_->device; }

#if defined(__CUDACC__)
  cudaStream_t stream() const { return static_cast<cudaStream_t>(call_->stream); }
#endif

 private:
  const JoCall* call_;
  bool on_device_;
};

}  // namespace jo
