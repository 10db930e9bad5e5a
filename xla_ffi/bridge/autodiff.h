// Runs the kernels that `.each(f).autodiff()` makes.
#pragma once

#include "frame.h"
#include "run.h"

namespace jo::bridge {

bool is_differentiating(const Kernel& kernel);

// Stands in for call_kernel, on a frame with one batch axis.
void differentiate_items(const Kernel& kernel, Run& run, const Frame& frame);

}  // namespace jo::bridge
