#include "run.h"

#include "arena.h"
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

constexpr JoHost kHost{sizeof(JoHost), fail,    num_threads, parallel_for, allocate,
                       mark,           release, state,       lookup,       emit};

}  // namespace

Run::~Run() {
  // A kernel that failed may have left its state half changed.
  if (states_ && !failed()) pool_.give_back(device_, std::move(*states_));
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
  const States::value_type* last = last_state_.load(std::memory_order_acquire);
  if (last && last->first == tag) return last->second.get();
  std::lock_guard lock(state_mutex_);
  if (!states_) states_ = pool_.take(device_ = device);
  auto found = states_->find(tag);
  if (found == states_->end()) {
    States::mapped_type made(failed() ? nullptr : make(arg), destroy);
    if (!made) return nullptr;
    found = states_->emplace(tag, std::move(made)).first;
  }
  last_state_.store(&*found, std::memory_order_release);
  return found->second.get();
}

}  // namespace jo::bridge
