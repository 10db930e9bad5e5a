#include "state.h"

#include <utility>

namespace jo::bridge {
namespace {

// Never destroyed, since executables may outlive the static objects.
Gate& process_gate() {
  static Gate* gate = new Gate;
  return *gate;
}

}  // namespace

Gate*& Gate::current() {
  thread_local Gate* gate = &process_gate();
  return gate;
}

Gate::Use::Use(Gate* gate) : before_(std::exchange(current(), gate)) {}

void Gate::lock() {
  std::unique_lock lock(mutex_);
  opened_.wait(lock, [&] { return !held_; });
  held_ = true;
}

void Gate::unlock() {
  std::unique_lock lock(mutex_);
  while (!retired_.empty()) {
    const State state = retired_.back();
    retired_.pop_back();
    lock.unlock();
    state.destroy(state.object);
    lock.lock();
  }
  held_ = false;
  opened_.notify_one();
}

void Gate::retire(std::vector<State> states) {
  {
    std::lock_guard lock(mutex_);
    retired_.insert(retired_.end(), states.begin(), states.end());
    if (std::exchange(held_, true)) return;
  }
  unlock();
}

States::~States() { process_gate().retire(std::move(in_order_)); }

const States::Entry* States::find(const void* tag) const {
  const auto found = by_tag_.find(tag);
  return found == by_tag_.end() ? nullptr : &*found;
}

const States::Entry* States::add(const void* tag, State state) {
  in_order_.push_back(state);
  return &*by_tag_.emplace(tag, state.object).first;
}

std::unique_ptr<States> StatePool::take(int device) {
  std::lock_guard lock(mutex_);
  auto& idle = idle_[device];
  if (idle.empty()) return std::make_unique<States>();
  auto states = std::move(idle.back());
  idle.pop_back();
  return states;
}

void StatePool::give_back(int device, std::unique_ptr<States> states) {
  std::lock_guard lock(mutex_);
  idle_[device].push_back(std::move(states));
}

}  // namespace jo::bridge
