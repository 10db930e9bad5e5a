// One run of a kernel: its error, its state, and the JoHost functions through which it reaches
// them.
#pragma once

#include <jax_ops/abi.h>

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <new>
#include <string>

#include "runtime.h"
#include "state.h"

namespace jo::bridge {

class Run {
 public:
  Run(Runtime& runtime, StatePool& pool) : runtime(runtime), pool_(pool) {}
  ~Run();

  static Run& of(const JoCall* call) { return *static_cast<Run*>(call->context); }
  // A call with no arrays or attributes, whose host functions reach this run.
  JoCall empty_call();

  void fail(const std::string& message);
  bool failed() const { return failed_.load(std::memory_order_relaxed); }
  const std::string& error() const { return error_; }

  // Turns an exception of the bridge's own into the run's error.
  template <class F>
  void guard(F body) noexcept {
    try {
      body();
    } catch (const std::bad_alloc&) {
      fail("out of memory for a workspace");
    } catch (const std::exception& error) {
      fail(error.what());
    }
  }

  void* state(int device, const void* tag, void* (*make)(void*), void* arg, void (*destroy)(void*));

  Runtime& runtime;
  // Set at trace time only.
  std::function<const JoValue*(const char*)> lookup;
  std::function<void(const char*, const JoValue&)> emit;

 private:
  std::mutex error_mutex_;
  std::atomic<bool> failed_{false};
  std::string error_;

  StatePool& pool_;
  std::mutex state_mutex_;
  std::unique_ptr<States> states_;
  int device_ = 0;
  // An `.each` kernel asks once an item, from every thread; this answers without the lock.
  std::atomic<const States::Entry*> last_state_{nullptr};
};

}  // namespace jo::bridge
