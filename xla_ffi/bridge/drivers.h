// The loops around the three forms of kernel. They are compiled once, here, so that a library
// compiles only its innermost loop, and only for the types that it computes in.
#pragma once

#include "frame.h"
#include "run.h"

namespace jo::bridge {

void drive(const Kernel& kernel, Run& run, Frame& frame);

void call_kernel(const Kernel& kernel, Run& run, const Frame& frame);
void process_elements(const Kernel& kernel, Run& run, const Frame& frame, int64_t begin,
                      int64_t end);
void process_items(const Kernel& kernel, Run& run, const Frame& frame, int64_t begin, int64_t end);

// The elements that an elementwise kernel takes at a time when arrays must be staged.
inline constexpr int64_t kBlock = 1024;

}  // namespace jo::bridge
