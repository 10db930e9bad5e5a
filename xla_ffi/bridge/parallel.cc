// A handler may itself be running on a pool thread, with every other one busy or waiting likewise.
// So the caller never waits for a task to start: it claims ranges from a counter as the helpers do,
// and waits only for ranges that a running thread has claimed. That cannot deadlock, however calls
// nest or overlap. A helper that starts late finds nothing to claim, and touches only the Job.
#include "parallel.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <memory>

#include "arena.h"

namespace jo::bridge {
namespace {

using Clock = std::chrono::steady_clock;

// Enough ranges that a thread which wakes late, or runs slowly, leaves little for the end.
constexpr int64_t kRangesPerThread = 16;
constexpr int64_t kZeroGrain = 256 << 10;
constexpr auto kWorthAThread = std::chrono::microseconds(15);
constexpr auto kSpin = std::chrono::microseconds(200);

void run_range(Run& run, RangeFunction body, int64_t begin, int64_t end) {
  if (run.failed() || begin >= end) return;
  arena::Scope scope;
  run.guard([&] { body(begin, end); });
}

struct Job {
  Run& run;
  RangeFunction body;
  int64_t begin, size, ranges;
  Gate* gate = Gate::current();
  std::atomic<int64_t> claimed{0}, finished{0};
  std::mutex mutex;
  std::condition_variable all_finished;

  Job(Run& run, RangeFunction body, int64_t begin, int64_t size, int64_t ranges)
      : run(run), body(body), begin(begin), size(size), ranges(ranges) {}

  int64_t bound(int64_t range) const {
    return begin + size / ranges * range + std::min(range, size % ranges);
  }

  void work() {
    for (int64_t range; (range = claimed.fetch_add(1, std::memory_order_relaxed)) < ranges;) {
      const Gate::Use use(gate);
      run_range(run, body, bound(range), bound(range + 1));
      if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 < ranges) continue;
      std::lock_guard lock(mutex);
      all_finished.notify_one();
    }
  }

  // The last ranges usually end within microseconds, sooner than a sleeping thread would wake.
  void wait() {
    auto done = [&] { return finished.load(std::memory_order_acquire) == ranges; };
    for (const auto until = Clock::now() + kSpin; Clock::now() < until;) {
      if (done()) return;
    }
    std::unique_lock lock(mutex);
    all_finished.wait(lock, done);
  }
};

void help(void* data) {
  const std::unique_ptr<std::shared_ptr<Job>> job(static_cast<std::shared_ptr<Job>*>(data));
  (*job)->work();
}

}  // namespace

void for_ranges(Run& run, int64_t begin, int64_t end, int64_t grain, RangeFunction body) {
  const int64_t most = (end - begin) / std::max<int64_t>(grain, 1);
  const int64_t threads = most > 1 ? std::min(most, run.runtime.num_threads()) : 1;
  if (threads == 1) return run_range(run, body, begin, end);

  auto job = std::make_shared<Job>(run, body, begin, end - begin,
                                   std::min(most, threads * kRangesPerThread));
  for (int64_t helper = 1; helper < threads; ++helper) {
    auto* share = new (std::nothrow) std::shared_ptr<Job>(job);
    if (share && !run.runtime.schedule(help, share)) delete share;
  }
  job->work();
  job->wait();
}

void for_ranges_of_unknown_cost(Run& run, int64_t n, int64_t plenty, RangeFunction body) {
  if (n <= 1 || n >= 2 * plenty) return for_ranges(run, 0, n, plenty, body);
  const auto start = Clock::now();
  run_range(run, body, 0, 1);
  const auto cost = std::max(Clock::now() - start, Clock::duration(1));
  for_ranges(run, 1, n, kWorthAThread / cost + 1, body);
}

void zero(Run& run, void* data, int64_t bytes) {
  for_ranges(run, 0, bytes, kZeroGrain, [&](int64_t begin, int64_t end) {
    std::memset(static_cast<char*>(data) + begin, 0, end - begin);
  });
}

}  // namespace jo::bridge
