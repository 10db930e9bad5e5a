// The objects that kernels keep between the runs of a call site.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace jo::bridge {

// What one run holds: an object for each type that the kernel asked for.
using States = std::map<const void*, std::unique_ptr<void, void (*)(void*)>>;

// Runs that overlap get States of their own, so that a kernel needs no lock.
class StatePool {
 public:
  States take(int device) {
    std::lock_guard lock(mutex_);
    std::vector<States>& idle = idle_[device];
    if (idle.empty()) return {};
    States states = std::move(idle.back());
    idle.pop_back();
    return states;
  }

  void give_back(int device, States states) {
    std::lock_guard lock(mutex_);
    idle_[device].push_back(std::move(states));
  }

 private:
  std::mutex mutex_;
  std::map<int, std::vector<States>> idle_;
};

}  // namespace jo::bridge
