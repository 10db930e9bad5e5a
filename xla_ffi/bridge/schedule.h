// Shares a call's items out among threads, and sums the `like` results that items share.
#pragma once

#include "frame.h"
#include "run.h"

namespace jo::bridge {

// Runs items [begin, end) of a frame. A `like` result that is broadcast in that frame holds the
// kernel's dtype and is ready to be added to.
using Process = void (*)(const Kernel& kernel, Run& run, const Frame& frame, int64_t begin,
                         int64_t end);

// Ranges start at multiples of `unit` items where they can.
void schedule_items(const Kernel& kernel, Run& run, const Frame& frame, int64_t unit,
                    Process process);

}  // namespace jo::bridge
