// Runs CUDA kernels on the host, one block at a time, with a coroutine for each thread. A thread
// runs until it must wait, so a missing barrier shows as a wrong value, and a divergent one as an
// error.
#pragma once

#include <jax_ops/op.h>
#include <math.h>
#include <ucontext.h>

#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#define __global__
#define __device__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 0, unsigned y = 1) : x(x), y(y) {}
};
inline dim3 threadIdx, blockIdx, blockDim;

class SimulatedGpu {
 public:
  template <class Kernel, class... Args>
  static void launch(jo::Context&, Kernel kernel, int64_t blocks, dim3 block, const Args&... args) {
    run(blocks, block, [&] { kernel(args...); });
  }
  static int multiprocessors(jo::Context&) { return 2; }

  static void meet_block() { meet(whole_, blockDim.x * blockDim.y); }

  static double exchange(double value, int distance) {
    offered_[current_] = value;
    meet(warps_[current_ / 32], 32);
    value = offered_[current_ ^ distance];
    meet(warps_[current_ / 32], 32);
    return value;
  }

 private:
  static constexpr int kMost = 1024, kStack = 64 << 10;
  struct Barrier {
    int waiting, round;
  };

  static void meet(Barrier& barrier, int members) {
    const int round = barrier.round;
    moved_ = true;
    if (++barrier.waiting == members) barrier = {0, round + 1};
    while (barrier.round == round) swapcontext(&threads_[current_], &scheduler_);
  }

  static void start() {
    body_();
    done_[current_] = moved_ = true;
  }

  static void run(int64_t blocks, dim3 block, std::function<void()> body) {
    static std::mutex busy;
    static const std::unique_ptr<char[]> stacks(new char[kMost * kStack]);
    const std::lock_guard lock(busy);
    const int count = block.x * block.y;
    if (blocks < 1 || count > kMost || count % 32) throw std::runtime_error("a bad launch");
    body_ = body, blockDim = block;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (int t = 0; t < count; ++t) {
        getcontext(&threads_[t]);
        threads_[t].uc_stack.ss_sp = &stacks[t * kStack], threads_[t].uc_stack.ss_size = kStack;
        threads_[t].uc_link = &scheduler_;
        makecontext(&threads_[t], start, 0);
        done_[t] = false;
      }
      for (int left = count; left > 0;) {
        moved_ = false;
        for (int t = 0; t < count; ++t) {
          // Blocks take turns at the two orders, so that no order is relied on.
          current_ = blockIdx.x % 2 ? count - 1 - t : t;
          if (done_[current_]) continue;
          threadIdx = dim3(current_ % block.x, current_ / block.x);
          swapcontext(&scheduler_, &threads_[current_]);
          left -= done_[current_];
        }
        if (!moved_) throw std::runtime_error("threads wait at a barrier that others never reach");
      }
    }
  }

  inline static std::function<void()> body_;
  inline static ucontext_t scheduler_, threads_[kMost];
  inline static Barrier whole_, warps_[kMost / 32];
  inline static double offered_[kMost];
  inline static bool done_[kMost], moved_;
  inline static int current_;
};

inline void __syncthreads() { SimulatedGpu::meet_block(); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return T(SimulatedGpu::exchange(value, distance));
}
