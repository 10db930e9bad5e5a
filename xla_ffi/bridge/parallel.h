// Splits work over XLA's thread pool.
#pragma once

#include <cstdint>

#include "run.h"

namespace jo::bridge {

// A borrowed callable that takes [begin, end).
class RangeFunction {
 public:
  template <class F>
  RangeFunction(const F& f)
      : object_(&f), call_([](const void* object, int64_t begin, int64_t end) {
          (*static_cast<const F*>(object))(begin, end);
        }) {}

  void operator()(int64_t begin, int64_t end) const { call_(object_, begin, end); }

 private:
  const void* object_;
  void (*call_)(const void*, int64_t, int64_t);
};

// Covers [begin, end) with ranges of at least `grain`. It stops early if the run fails.
void for_ranges(Run& run, int64_t begin, int64_t end, int64_t grain, RangeFunction body);

// The same for [0, n), where the cost of an index is unknown. `plenty` indices are worth a thread
// for their size alone. With fewer it times the first one, and shares out only slow work.
void for_ranges_of_unknown_cost(Run& run, int64_t n, int64_t plenty, RangeFunction body);

void zero(Run& run, void* data, int64_t bytes);

}  // namespace jo::bridge
