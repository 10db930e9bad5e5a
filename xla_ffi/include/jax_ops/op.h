// Everything needed to write ops. See docs/kernels.md.
#pragma once

#if __cplusplus < 201703L
#error "jax_ops needs C++17 or later: add -std=c++17"
#endif

#include "library.h"
#include "math.h"
