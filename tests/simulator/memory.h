// The simulated device's memory, and the rule that says when two accesses race.
//
// An address is a space, the number of a region, and an offset. Regions lie far apart, so an
// overrun never lands in a neighbour, and no address is a valid host pointer.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace sim {

using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

[[noreturn]] __attribute__((noinline, cold)) inline void fault(const std::string& problem) {
  throw std::runtime_error(problem);
}

enum class Space : u64 { kGeneric, kGlobal, kShared, kLocal, kParam };

// A global address always has its tag. One in another space has 32 bits until `cvta` tags it.
constexpr int kTagShift = 60, kGlobalShift = 40, kWindowShift = 20;
constexpr u64 tag_of(Space space) { return u64(space) << kTagShift; }
constexpr u64 window_address(u64 region) { return (region + 1) << kWindowShift; }

constexpr int kWarp = 32, kMostThreads = 1024;

// Fills memory that nothing has written. It is a NaN in every float type.
constexpr int kUnwritten = 0xff;

// Who touched a byte, and when. Of several lanes of a warp, it keeps the first and the last.
struct Stamp {
  static constexpr u32 kSeveralWarps = kMostThreads / kWarp;
  u64 time : 47, warp : 6, first_lane : 5, last_lane : 5, atomic : 1;
};

// Time ticks when a launch or a block starts, and when a block or some lanes leave a barrier.
struct Clock {
  u64 now = 0, launch = 0, block = 0, barrier = 0;
  // For a thread and a lane of its warp: what the lane did before this time is in the thread's
  // past.
  u64 heard[kMostThreads][kWarp] = {};
  // A fence can order accesses in ways that this does not follow, so it ends the launch's checks.
  bool fenced = false;

  // Passes a barrier of some lanes, which learn all that any of them has heard.
  void meet(u32 warp, u32 lanes);

  // Whether nothing orders an earlier access before what `thread` does now.
  bool is_concurrent(Stamp earlier, u32 thread) const {
    if (earlier.time < barrier) return earlier.time >= launch && earlier.time < block;
    auto is_unheard = [&](u32 lane) {
      return lane != thread % kWarp && earlier.time >= heard[thread][lane];
    };
    return earlier.warp != thread / kWarp || is_unheard(earlier.first_lane) ||
           is_unheard(earlier.last_lane);
  }
};

enum class Access { kLoad, kStore, kAtomic };

// An array, a workspace or a variable.
class Region {
 public:
  // Memory of the host's.
  Region(std::string name, void* data, u64 size, bool writable)
      : name_(std::move(name)), data_(static_cast<char*>(data)), size_(size), writable_(writable) {}
  // Memory of its own, of which the first `margin` bytes are out of bounds.
  Region(std::string name, u64 size, u64 margin = 0);

  char* at(u64 offset, u64 bytes) const {
    if (offset < margin_ || offset > size_ || bytes > size_ - offset) out_of_bounds(offset, bytes);
    return data_ + offset;
  }
  // As `at`, for a thread. `stored` is the value of a store.
  char* touch(u64 offset, u64 bytes, Access, const void* stored, const Clock&, u32 thread);
  u64 size() const { return size_; }

 private:
  struct History {
    Stamp write, read;
  };

  [[noreturn]] void out_of_bounds(u64 offset, u64 bytes) const;

  std::string name_;
  std::vector<char> own_;
  char* data_;
  u64 size_, margin_ = 0;
  bool writable_ = true;
  std::unique_ptr<History[], decltype(&free)> history_{nullptr, free};
};

// Global memory. `allocate` returns the region's address.
u64 allocate(std::unique_ptr<Region> region);
void release(u64 address);
Region& global_region(u64 address);
inline u64 global_offset(u64 address) { return address & ((u64(1) << kGlobalShift) - 1); }
inline char* global_bytes(u64 address, u64 bytes) {
  return global_region(address).at(global_offset(address), bytes);
}

}  // namespace sim
