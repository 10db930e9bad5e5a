#include "run.h"

#include "arena.h"
#include "callee.h"
#include "parallel.h"

namespace jo::bridge {
namespace {

void fail(const JoCall* call, const char* message) noexcept {
  Run::of(call).fail(message ? message : "the kernel failed");
}

int64_t num_threads(const JoCall* call) noexcept { return Run::of(call).runtime.num_threads(); }

int parallel_for(const JoCall* call, int64_t n, int64_t grain, int (*body)(void*, int64_t, int64_t),
                 void* arg) noexcept {
  Run& run = Run::of(call);
  run.guard([&] {
    for_ranges(run, 0, n, grain, [&](int64_t begin, int64_t end) {
      if (body(arg, begin, end)) run.fail("the kernel failed");
    });
  });
  return run.failed();
}

void* allocate(const JoCall* call, int64_t bytes, int on_device) noexcept {
  Run& run = Run::of(call);
  void* data = nullptr;
  run.guard(
      [&] { data = on_device ? run.runtime.allocate_on_device(bytes) : arena::allocate(bytes); });
  return data;
}

int64_t mark(const JoCall*) noexcept { return arena::mark(); }

void release(const JoCall*, int64_t mark) noexcept { arena::release(mark); }

void* state(const JoCall* call, const void* tag, void* (*make)(void*), void* arg,
            void (*destroy)(void*)) noexcept {
  Run& run = Run::of(call);
  void* found = nullptr;
  run.guard([&] { found = run.state(call->device, tag, make, arg, destroy); });
  return found;
}

const JoValue* lookup(const JoCall* call, const char* name) noexcept {
  Run& run = Run::of(call);
  return run.lookup ? run.lookup(name) : nullptr;
}

void emit(const JoCall* call, const char* name, const JoValue* value) noexcept {
  Run& run = Run::of(call);
  if (run.emit) run.guard([&] { run.emit(name, *value); });
}

constexpr JoHost kHost{sizeof(JoHost), fail,  num_threads, parallel_for, allocate, mark,
                       release,        state, lookup,      emit,         nullptr,  call_op};

}  // namespace

Run::~Run() {
  // A kernel that failed may have left its state half changed.
  if (states_ && !failed()) pool_.give_back(device_, std::move(states_));
}

JoCall Run::empty_call() {
  JoCall call{};
  call.size = sizeof(JoCall);
  call.host = &kHost;
  call.context = this;
  return call;
}

void Run::fail(const std::string& message) {
  std::lock_guard lock(error_mutex_);
  if (!failed_.exchange(true)) error_ = message;
}

void* Run::state(int device, const void* tag, void* (*make)(void*), void* arg,
                 void (*destroy)(void*)) {
  auto find = [&] {
    std::lock_guard lock(state_mutex_);
    if (!states_) states_ = pool_.take(device_ = device);
    return states_->find(tag);
  };
  const States::Entry* found = last_state_.load(std::memory_order_acquire);
  if (found && found->first == tag) return found->second;
  if (!(found = find())) {
    std::lock_guard turn(*Gate::current());
    // Another thread of this run may have made it meanwhile.
    if (!(found = find())) {
      Gate nested;
      Gate::Use use(&nested);
      void* object = failed() ? nullptr : make(arg);
      if (!object) return nullptr;
      std::lock_guard lock(state_mutex_);
      found = states_->add(tag, {object, destroy});
    }
  }
  last_state_.store(found, std::memory_order_release);
  return found->second;
}

}  // namespace jo::bridge
