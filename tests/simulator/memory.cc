#include "memory.h"

#include <algorithm>
#include <cstring>

namespace sim {
namespace {

constexpr u64 kMostRegions = 1 << 16;
Region* regions[kMostRegions];

u64 number_of(u64 address) { return (address - tag_of(Space::kGlobal)) >> kGlobalShift; }

// One stamp that is concurrent with whatever either access is.
Stamp merged(Stamp earlier, Stamp next, const Clock& clock, u32 thread) {
  if (!clock.is_concurrent(earlier, thread)) return next;
  if (earlier.time < clock.block) return earlier;
  if (earlier.warp != next.warp) next.warp = Stamp::kSeveralWarps;
  next.first_lane = std::min<u32>(earlier.first_lane, next.first_lane);
  next.last_lane = std::max<u32>(earlier.last_lane, next.last_lane);
  return next;
}

std::string author(Stamp stamp, const Clock& clock) {
  if (stamp.time < clock.block) return "another block";
  const bool is_one = stamp.warp != Stamp::kSeveralWarps && stamp.first_lane == stamp.last_lane;
  return is_one ? "thread " + std::to_string(stamp.warp * kWarp + stamp.first_lane)
                : "other threads";
}

}  // namespace

void Clock::meet(u32 warp, u32 lanes) {
  ++now;
  u64 pooled[kWarp] = {};
  for (int lane = 0; lane < kWarp; ++lane) {
    if (!(lanes >> lane & 1)) continue;
    const u64* own = heard[warp * kWarp + lane];
    for (int other = 0; other < kWarp; ++other) pooled[other] = std::max(pooled[other], own[other]);
    pooled[lane] = now;
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    if (lanes >> lane & 1) std::memcpy(heard[warp * kWarp + lane], pooled, sizeof(pooled));
  }
}

Region::Region(std::string name, u64 size, u64 margin)
    : name_(std::move(name)),
      own_(margin + size, char(kUnwritten)),
      data_(own_.data()),
      size_(margin + size),
      margin_(margin) {}

void Region::out_of_bounds(u64 offset, u64 bytes) const {
  fault("out of bounds: " + std::to_string(bytes) + " bytes at offset " +
        std::to_string(i64(offset - margin_)) + " of " + name_ + ", which has " +
        std::to_string(size_ - margin_));
}

// Two concurrent accesses race if one is a write, unless both are atomic. A store that changes
// nothing races with no earlier access, and counts as a read for later ones.
char* Region::touch(u64 offset, u64 bytes, Access access, const void* stored, const Clock& clock,
                    u32 thread) {
  char* data = at(offset, bytes);
  if (!writable_ && access != Access::kLoad) fault("a write to " + name_ + ", which is read-only");
  if (!writable_ || clock.fenced) return data;
  if (!history_) history_.reset(static_cast<History*>(calloc(size_, sizeof(History))));

  const bool idle = access == Access::kStore && std::memcmp(data, stored, bytes) == 0;
  const Stamp stamp{clock.now, thread / kWarp, thread % kWarp, thread % kWarp,
                    access == Access::kAtomic};
  auto require_order = [&](Stamp earlier, const char* deed) {
    if (!clock.is_concurrent(earlier, thread) || (earlier.atomic && stamp.atomic)) return;
    fault("a race at offset " + std::to_string(offset - margin_) + " of " + name_ + ", which " +
          author(earlier, clock) + deed + " with no barrier between");
  };
  for (History *byte = &history_[offset], *end = byte + bytes; byte < end; ++byte) {
    if (!idle) require_order(byte->write, " wrote");
    if (idle || access == Access::kLoad) {
      byte->read = merged(byte->read, stamp, clock, thread);
    } else {
      require_order(byte->read, " read");
      byte->write = merged(byte->write, stamp, clock, thread);
    }
  }
  return data;
}

// Numbers are used in turn, so that an address stays invalid long after its release.
u64 allocate(std::unique_ptr<Region> region) {
  static u64 last;
  do last = (last + 1) % kMostRegions;
  while (regions[last]);
  regions[last] = region.release();
  return tag_of(Space::kGlobal) | last << kGlobalShift;
}

void release(u64 address) {
  delete &global_region(address);
  regions[number_of(address)] = nullptr;
}

Region& global_region(u64 address) {
  if (address < tag_of(Space::kGlobal)) fault("a null or host pointer, used on the device");
  const u64 number = number_of(address);
  if (number >= kMostRegions || !regions[number]) fault("out of bounds of every device array");
  return *regions[number];
}

}  // namespace sim
