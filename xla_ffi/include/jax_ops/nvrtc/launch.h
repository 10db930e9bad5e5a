// The one parameter of every kernel that jax_ops compiles with NVRTC. The bridge packs it.
// This folder serves the sources that jax_ops generates, and is not for a library to include.
#pragma once

// First, since under NVRTC it has the integer types that abi.h uses.
#include "../config.h"

#include "../abi.h"

namespace jo::detail {

// An attribute or a size. `count` is -1 for None.
struct PackedValue {
  union {
    int64_t integer;  // Also a bool or a JoDType.
    double real;
    const void* items;  // Of a list, on the device and in the type that the kernel takes.
  };
  int64_t count;
};

struct LaunchHeader {
  JoCall call;      // For its batch axes. Its pointers mean nothing on the device.
  int64_t first;    // The item that this launch starts at.
  void* workspace;  // Of a generated kernel: `item_bytes` for each item that runs at once.
  int64_t phase;    // Which of an item's launches this is.
};

// An array that is absent is all zeros. The last value only keeps that member from being empty.
template <int Args, int Results, int Values>
struct Launch : LaunchHeader {
  JoArray arrays[Args + Results];
  PackedValue values[Values + 1];

  JO_FN const JoArray& result(int j) const { return arrays[Args + j]; }
};

static_assert(sizeof(Launch<1, 1, 0>) ==
                  sizeof(LaunchHeader) + 2 * sizeof(JoArray) + sizeof(PackedValue),
              "the bridge packs the members with no gaps");

}  // namespace jo::detail
