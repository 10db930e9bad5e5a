// Everything needed to write a back end for jax_ops.optimize_for. See docs/backends.md.
//
//   JO_BACKEND(mine, backend) { backend.option("verbose", false).strategy("fuse", Fuse{}); }
#pragma once

#if __cplusplus < 201703L
#error "jax_ops needs C++17 or later: add -std=c++17"
#endif

#include "graph/backend.h"
