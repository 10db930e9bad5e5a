// Lets a host compiler build the source that NVRTC gets, for mock_driver.cc to run.
#pragma once

#include <jax_ops/check.h>
#include <math.h>
#include <string.h>

#define __global__ __attribute__((visibility("default")))
#define __device__ __attribute__((visibility("default")))
#define __launch_bounds__(...)
// A reference, so that the driver can call any kernel with the address of its parameter buffer.
#define __grid_constant__ &
// Like shared memory, it is static inside a function and may be declared extern.
#define __shared__ thread_local

struct Dim3 {
  unsigned x, y, z;
};

// The driver sets these before it resumes a thread.
extern "C" {
__device__ Dim3 threadIdx, blockIdx, blockDim, gridDim;
__device__ void (*__syncthreads)();
}

thread_local float dynamic_shared[1 << 14];

// Threads take turns, and change only at a barrier.
template <class T>
T atomicAdd(T* target, T value) {
  return (*target += value) - value;
}

namespace jo::detail {
struct {
  int raised;
  char message[252];
} device_error;

template <class... Parts>
void record(const char* message, const Parts&...) {
  device_error.raised = 1;
  strncpy(device_error.message, message, sizeof(device_error.message) - 1);
}
}  // namespace jo::detail

#undef JO_DETAIL_RAISE
#define JO_DETAIL_RAISE ::jo::detail::record
