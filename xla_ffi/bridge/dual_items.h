// Runs the body of an `.autodiff()` kernel on some items, whose numbers carry derivatives.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "arena.h"
#include "elements.h"
#include "registry.h"
#include "run.h"

namespace jo::bridge {

// The numbers of jax_ops/dual.h, as abi.h lays them out.
template <class T>
struct Plain {
  T value;
};
template <class T>
struct WithTangent {
  T value, tangent;
  uint32_t live;
};
template <class V>
struct Taped {
  V plain;
  uint32_t live;
};

// The body's host. It lends the tape, keeps the body on this thread, and holds back its error.
struct Host : JoHost {
  static constexpr int64_t kMostItems = 64;  // In one run.

  JoTape lent{};
  JoBranches branches[kMostItems];
  bool reports_branches = false;  // A library of release 0.1.0 fills `lent` in their stead.
  std::string error;

  explicit Host(const JoHost& base) : JoHost(base) {
    tape = [](const JoCall* call) { return &of(call).lent; };
    lookup = [](const JoCall*, const char* name) {
      static JoBranches* (*const reports)(const JoCall*) = [](const JoCall* call) {
        of(call).reports_branches = true;
        return of(call).branches;
      };
      static const JoValue value{JO_VALUE_FUNCTION, 1, &reports};
      return std::strcmp(name, "function branches") == 0 ? &value : nullptr;
    };
    fail = [](const JoCall* call, const char* message) noexcept {
      Run::of(call).guard([&] {
        if (of(call).error.empty()) of(call).error = message;
      });
    };
    num_threads = [](const JoCall*) { return int64_t{1}; };
    parallel_for = [](const JoCall*, int64_t n, int64_t, int (*body)(void*, int64_t, int64_t),
                      void* arg) { return n > 0 ? body(arg, 0, n) : 0; };
  }
  JoBranches branches_of(int64_t item) const {
    if (reports_branches) return branches[item];
    JoBranches all{};
    all.is_doubtful = lent.is_doubtful, all.tolerance = lent.tolerance;
    return all;
  }
  static Host& of(const JoCall* call) {
    return *static_cast<Host*>(const_cast<JoHost*>(call->host));
  }
};

// A kernel's arguments and then its outputs, of which the `mut` arguments are the first.
struct Slots {
  struct Slot {
    bool is_differentiated;
    int source = -1;  // The argument that a `mut` output is the new value of.
  };
  std::vector<Slot> all;
  int num_args;
  bool is_single = false;  // Whether the numbers are float32.

  explicit Slots(const Kernel& kernel) {
    std::vector<Slot> updated, results;
    for (const JoParam& param : kernel.params) {
      const int32_t role = param.role;
      const bool is_sparse = role >= JO_ROLE_CSR_IN && role <= JO_ROLE_ROWS_OUT;
      if (!is_sparse && role > JO_ROLE_KEY) continue;
      const bool is_result = role == JO_ROLE_OUT || role == JO_ROLE_ACC ||
                             role == JO_ROLE_CSR_OUT || role == JO_ROLE_ROWS_OUT;
      const bool numbers = param.is_differentiated;
      if (numbers) is_single = size_of(param.dtype) == 4;
      if (role == JO_ROLE_MUT) updated.push_back({numbers, int(all.size())});
      auto& side = is_result ? results : all;
      side.push_back({numbers});
      side.insert(side.end(), is_sparse ? 3 : 0, Slot{false});
    }
    num_args = all.size();
    all.insert(all.end(), updated.begin(), updated.end());
    all.insert(all.end(), results.begin(), results.end());
  }

  bool is_updated(int slot) const {
    return std::any_of(all.begin(), all.end(), [&](Slot other) { return other.source == slot; });
  }
};

inline int64_t elements_of(const JoArray& array) {
  int64_t size = 1;
  for (int axis = 0; axis < array.rank; ++axis) size *= array.shape[axis];
  return size;
}

inline char* item_of(const JoArray& array, int64_t item) {
  return static_cast<char*>(array.data) + item * array.strides[0];
}

// Some items as the body takes them.
class Items {
 public:
  struct Array {
    int slot, position;
    int argument;   // The slot that an input's values come from.
    int64_t bytes;  // Of one item.
    bool is_numbers, is_input, is_output;
  };

  // `from(slot)` gives the arrays of a slot, and a number takes the room of `width` elements.
  template <class From>
  Items(const JoCall& base, Host& host, const Slots& slots, From from, int width) : call_(base) {
    for (int s = 0; s < int(slots.all.size()); ++s) {
      const auto [is_numbers, source] = slots.all[s];
      const bool is_output = s >= slots.num_args;
      const bool is_input = is_output ? source >= 0 : !slots.is_updated(s);
      const JoSlot slot = from(s);
      slots_.push_back({slot.count, nullptr});
      for (int i = 0; i < slot.count; ++i) {
        const JoArray& view = views.emplace_back(slot.arrays[i]);
        const int64_t bytes = elements_of(view) * size_of(view.dtype) * (is_numbers ? width : 1);
        arrays.push_back({s, i, is_output ? source : s, bytes,
                          is_numbers && (is_input || is_output), is_input, is_output});
      }
    }
    call_.host = &host;
    call_.num_args = slots.num_args;
    call_.num_results = slots.all.size() - slots.num_args;
  }

  // Gives memory of its own to each array that a run or a perturbation changes.
  void allocate() {
    for (size_t k = 0; k < arrays.size(); ++k) {
      if (is_staged(k)) views[k].data = arena::allocate(arrays[k].bytes);
    }
  }
  void allocate_outputs() {
    for (size_t k = 0; k < arrays.size(); ++k) {
      if (arrays[k].is_output) views[k].data = arena::allocate(arrays[k].bytes);
    }
  }
  bool is_staged(size_t k) const { return arrays[k].is_numbers || arrays[k].is_output; }

  void move_to(const JoCall& base, int64_t item) {
    call_.index = base.index + item * base.index_strides[0];
  }

  // Takes the item of `start`: copies its outputs, and reads its other arrays where they lie.
  void start_from(const Items& start) {
    call_.index = start.call_.index;
    for (size_t k = 0; k < arrays.size(); ++k) {
      if (!arrays[k].is_output) views[k].data = start.views[k].data;
      if (arrays[k].is_output) std::memcpy(views[k].data, start.views[k].data, arrays[k].bytes);
    }
  }

  template <class Number, class Visit>
  void for_outputs(Visit visit) const {
    for (size_t k = 0; k < arrays.size(); ++k) {
      if (!arrays[k].is_numbers || !arrays[k].is_output) continue;
      const auto* numbers = static_cast<const Number*>(views[k].data);
      std::for_each(numbers, numbers + arrays[k].bytes / sizeof(Number), visit);
    }
  }

  bool try_run(const Kernel& kernel, int64_t count = 1, uint64_t most_comparisons = 0) {
    const JoArray* next = views.data();
    for (JoSlot& slot : slots_) slot.arrays = next, next += slot.count;
    call_.args = slots_.data();
    call_.results = slots_.data() + call_.num_args;
    call_.batch_shape[0] = count;
    Host& host = Host::of(&call_);
    host.error.clear();
    host.lent.is_doubtful = 0, host.lent.tolerance = 0;
    std::fill_n(host.branches, count, JoBranches{most_comparisons, uint32_t(host.lent.next)});
    arena::Scope scope;
    return kernel.run(kernel.functor, &call_) == 0;
  }
  void run(const Kernel& kernel, int64_t count = 1) {
    if (!try_run(kernel, count)) throw std::runtime_error(Host::of(&call_).error);
  }

  std::vector<Array> arrays;
  std::vector<JoArray> views;

 private:
  JoCall call_;
  std::vector<JoSlot> slots_;
};

}  // namespace jo::bridge
