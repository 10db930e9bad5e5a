// A sum must not depend on which thread ran what, so its pieces follow from shapes and the pool's
// size alone. The outer batch axes that no sum crosses cut the call into independent groups. With
// many groups, a task takes whole ones. With few, each is cut into parts that have accumulators of
// their own, added up in order at the end. The first part of a large result adds to the result
// itself, and the others are as many as fit in a fixed number of bytes.
#include "schedule.h"

#include <algorithm>
#include <cstring>

#include "arena.h"
#include "elements.h"
#include "parallel.h"

namespace jo::bridge {
namespace {

// Moving this much takes about as long as starting a helper.
constexpr int64_t kBytesWorthAThread = 128 << 10;
// A float32 accumulator is moved into a double one after about this many adds.
constexpr int64_t kAddsPerFlush = 128;
constexpr int64_t kPartsPerThread = 4;
// The most memory for the accumulators of further parts, and for the double ones.
constexpr int64_t kMostCopiedBytes = 256 << 20, kMostCarriedBytes = 128 << 20;
// A result of this size shares few cache lines with its neighbours.
constexpr int64_t kLargeBytes = 4 << 10;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

class Summer {
 public:
  Summer(const Kernel& kernel, Run& run, const Frame& frame, std::vector<size_t> sums, int64_t unit,
         Process process)
      : kernel_(kernel), run_(run), frame_(frame), sums_(sums), unit_(unit), process_(process) {
    for (int axis = 0; axis < frame.call.batch_rank; ++axis) {
      auto crosses = [&](size_t k) { return frame.arrays[k].strides[axis] == 0; };
      if (std::any_of(sums_.begin(), sums_.end(), crosses)) break;
      groups_ *= frame.call.batch_shape[axis];
    }
    group_items_ = frame.items / groups_;
    for (size_t k = 0; k < frame.operands.size(); ++k) {
      if (!frame.is_broadcast(k)) own_elements_ += frame.operands[k].item_size;
    }
    own_elements_ = std::max<int64_t>(own_elements_, 1);
  }

  void run(int64_t plenty) {
    const int64_t parts = count_parts();
    workers_ = std::min(run_.runtime.num_threads(), groups_ * parts);
    if (parts == 1) {
      const int64_t span = divide_up(unit_, group_items_);
      const int64_t per_task = span * group_items_;
      for_ranges_of_unknown_cost(run_, divide_up(groups_, span), divide_up(plenty, per_task),
                                 [&](int64_t begin, int64_t end) {
                                   for (int64_t task = begin; task < end; ++task) {
                                     sum_groups(task * span, std::min(groups_, (task + 1) * span));
                                   }
                                 });
    } else {
      sum_in_parts(parts, plenty);
    }
  }

 private:
  // The elements of a result that belong to one group.
  int64_t slice(size_t k) const { return frame_.operands[k].size / groups_; }
  int32_t dtype(size_t k) const { return frame_.operands[k].kernel_dtype; }
  // How many items add to each element of a result.
  int64_t depth(size_t k) const { return group_items_ * frame_.operands[k].item_size / slice(k); }
  char* result(size_t k, int64_t element) const {
    return static_cast<char*>(frame_.arrays[k].data) + element * size_of(frame_.arrays[k].dtype);
  }

  int64_t count_parts() const {
    const int64_t threads = run_.runtime.num_threads();
    if (threads == 1 || groups_ >= 2 * threads) return 1;
    int64_t parts = std::min(divide_up(kPartsPerThread * threads, groups_), group_items_ / unit_);
    int64_t bytes = 1;
    for (size_t k : sums_) {
      // A part beyond one a thread only evens out the load, so it must cost little beside its work.
      const int64_t work = std::min(depth(k), group_items_ * own_elements_ / slice(k));
      parts = std::min(parts, std::max(std::min(threads, depth(k)), work / 8));
      bytes += groups_ * slice(k) * size_of(dtype(k));
    }
    return std::clamp<int64_t>(parts, 1, 1 + kMostCopiedBytes / bytes);
  }

  void sum_groups(int64_t first, int64_t last) {
    arena::Scope scope;
    std::vector<char*> totals;
    for (size_t k : sums_) {
      const bool in_place = dtype(k) == frame_.arrays[k].dtype;
      totals.push_back(in_place ? result(k, first * slice(k))
                                : arena::allocate((last - first) * slice(k) * size_of(dtype(k))));
    }
    accumulate(totals, first, last - first, first * group_items_, last * group_items_);
    for (size_t s = 0; s < sums_.size(); ++s) {
      const size_t k = sums_[s];
      if (dtype(k) == frame_.arrays[k].dtype) continue;
      convert(result(k, first * slice(k)), frame_.arrays[k].dtype, totals[s], dtype(k),
              (last - first) * slice(k));
    }
  }

  void sum_in_parts(int64_t parts, int64_t plenty) {
    // Padded, so that no two threads write to one cache line.
    auto pitch = [&](size_t k) { return divide_up(slice(k) * size_of(dtype(k)), 128) * 128; };
    auto in_place = [&](size_t k) {
      return dtype(k) == frame_.arrays[k].dtype && pitch(k) >= kLargeBytes;
    };
    std::vector<char*> copies;
    for (size_t k : sums_) {
      copies.push_back(arena::allocate(groups_ * (parts - in_place(k)) * pitch(k)));
    }
    auto partial = [&](size_t s, int64_t group, int64_t part) {
      const size_t k = sums_[s];
      if (part == 0 && in_place(k)) return result(k, group * slice(k));
      return copies[s] + ((part - in_place(k)) * groups_ + group) * pitch(k);
    };

    const int64_t part_items = divide_up(divide_up(group_items_, parts), unit_) * unit_;
    auto run_parts = [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        std::vector<char*> totals;
        const int64_t group = task / parts, start = group * group_items_;
        for (size_t s = 0; s < sums_.size(); ++s) totals.push_back(partial(s, group, task % parts));
        accumulate(totals, group, 1, start + std::min(task % parts * part_items, group_items_),
                   start + std::min((task % parts + 1) * part_items, group_items_));
      }
    };
    for_ranges_of_unknown_cost(run_, groups_ * parts, divide_up(plenty, part_items), run_parts);

    for (size_t s = 0; s < sums_.size(); ++s) {
      const size_t k = sums_[s];
      const int64_t size = size_of(dtype(k));
      for (int64_t group = 0; group < groups_; ++group) {
        for_ranges(run_, 0, slice(k), kBytesWorthAThread / size, [&](int64_t begin, int64_t end) {
          char* total = partial(s, group, 0) + begin * size;
          for (int64_t part = 1; part < parts; ++part) {
            add_elements(total, partial(s, group, part) + begin * size, dtype(k), end - begin);
          }
          if (in_place(k)) return;
          convert(result(k, group * slice(k) + begin), frame_.arrays[k].dtype, total, dtype(k),
                  end - begin);
        });
      }
    }
  }

  // Sets `totals`, which cover `count` groups from `first` on, to the sums over items [begin, end).
  void accumulate(const std::vector<char*>& totals, int64_t first, int64_t count, int64_t begin,
                  int64_t end) {
    struct Carry {
      float* recent;
      double* older;
      int64_t size, interval, pending;
    };
    arena::Scope scope;
    std::vector<Carry> carries;
    int64_t stride = end - begin, room = kMostCarriedBytes / workers_;
    Frame frame(frame_);
    for (size_t s = 0; s < sums_.size(); ++s) {
      const size_t k = sums_[s];
      const int64_t size = size_of(dtype(k)), elements = count * slice(k);
      zero(run_, totals[s], elements * size);
      JoArray& array = frame.arrays[k];
      for (int64_t& step : array.strides) step = step / size_of(array.dtype) * size;
      array.dtype = dtype(k);
      array.data =
          reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(totals[s]) - first * slice(k) * size);

      const int64_t slots = elements / frame.operands[k].item_size;
      // An item of a scatter touches little of a large result, and a flush touches all of it.
      const int64_t items = std::max(kAddsPerFlush * slots, elements / own_elements_);
      const int64_t interval = divide_up(items, unit_) * unit_;
      if ((dtype(k) != JO_FLOAT32 && dtype(k) != JO_COMPLEX64) || end - begin <= interval) continue;
      const int64_t floats = elements * size / sizeof(float);
      if ((room -= floats * sizeof(double)) < 0) continue;
      auto* older = reinterpret_cast<double*>(arena::allocate(floats * sizeof(double)));
      std::fill_n(older, floats, 0.0);
      carries.push_back({reinterpret_cast<float*>(totals[s]), older, floats, interval, 0});
      stride = std::min(stride, interval);
    }

    for (int64_t at = begin; at < end && !run_.failed(); at += stride) {
      process_(kernel_, run_, frame, at, std::min(at + stride, end));
      for (Carry& carry : carries) {
        if ((carry.pending += stride) < carry.interval) continue;
        carry.pending = 0;
        for (int64_t i = 0; i < carry.size; ++i) carry.older[i] += carry.recent[i];
        std::fill_n(carry.recent, carry.size, 0.0f);
      }
    }
    for (const Carry& carry : carries) {
      for (int64_t i = 0; i < carry.size; ++i) carry.recent[i] += carry.older[i];
    }
  }

  const Kernel& kernel_;
  Run& run_;
  const Frame& frame_;
  const std::vector<size_t> sums_;
  const int64_t unit_;
  const Process process_;
  int64_t groups_ = 1, group_items_;
  int64_t own_elements_ = 0;  // What an item shares with no other: the least work that it does.
  int64_t workers_ = 1;
};

}  // namespace

void schedule_items(const Kernel& kernel, Run& run, const Frame& frame, int64_t unit,
                    Process process) {
  std::vector<size_t> sums;
  int64_t item_bytes = 1;
  for (size_t k = 0; k < frame.operands.size(); ++k) {
    const Frame::Operand& operand = frame.operands[k];
    item_bytes += operand.item_size * size_of(operand.kernel_dtype);
    if (operand.use == Use::kSum && frame.is_broadcast(k)) sums.push_back(k);
  }
  const int64_t plenty = divide_up(kBytesWorthAThread, item_bytes);
  if (!sums.empty()) return Summer(kernel, run, frame, sums, unit, process).run(plenty);

  for_ranges_of_unknown_cost(
      run, divide_up(frame.items, unit), divide_up(plenty, unit), [&](int64_t begin, int64_t end) {
        process(kernel, run, frame, begin * unit, std::min(end * unit, frame.items));
      });
}

}  // namespace jo::bridge
