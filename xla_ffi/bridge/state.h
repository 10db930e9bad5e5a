// The objects that kernels keep between the runs of a call site.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace jo::bridge {

struct State {
  void* object;
  void (*destroy)(void*);
};

// Lets one constructor or destructor of a state run at a time, since the library behind it may not
// be thread-safe. The process has one gate, which all op libraries share.
//
// It cannot deadlock. A constructor opens a gate of its own for the states that it asks for, on its
// thread or in the ranges of its parallel_for, so it never waits at the gate that it holds. And a
// destructor never waits at all: if the gate is held, the holder runs it on leaving.
class Gate {
 public:
  // The gate that constructors on this thread must pass.
  static Gate*& current();

  // Makes a gate this thread's for as long as it lives.
  class Use {
   public:
    explicit Use(Gate* gate);
    Use(const Use&) = delete;
    ~Use() { current() = before_; }

   private:
    Gate* before_;
  };

  void lock();
  void unlock();
  // Destroys the states, last first.
  void retire(std::vector<State> states);

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  bool held_ = false;
  std::vector<State> retired_;
};

// What one run holds: an object for each tag that the kernel asked for.
class States {
 public:
  using Entry = std::pair<const void* const, void*>;

  States() = default;
  States(const States&) = delete;
  ~States();

  const Entry* find(const void* tag) const;
  const Entry* add(const void* tag, State state);

 private:
  std::map<const void*, void*> by_tag_;
  std::vector<State> in_order_;  // A state may use those that were finished before it.
};

// Runs that overlap get States of their own, so that a kernel needs no lock.
class StatePool {
 public:
  std::unique_ptr<States> take(int device);
  void give_back(int device, std::unique_ptr<States> states);

 private:
  std::mutex mutex_;
  std::map<int, std::vector<std::unique_ptr<States>>> idle_;
};

}  // namespace jo::bridge
