// Launches kernels on XLA's stream, and reports what goes wrong.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <string>

#include "../check.h"
#include "../detail/elementwise.h"
#include "../detail/forms.h"
#include "threads.h"

namespace jo {

// Fails the call unless a CUDA runtime function succeeded.
inline void check_cuda(cudaError_t status, const char* what = "a CUDA call") {
  if (status != cudaSuccess) detail::raise(what, " failed: ", cudaGetErrorString(status));
}

namespace detail {

inline cudaStream_t stream_of(const JoCall& call) { return static_cast<cudaStream_t>(call.stream); }

// A copy from pageable memory has read its source when it returns.
inline void upload(const JoCall& call, void* device, const void* host, int64_t bytes) {
  check_cuda(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream_of(call)),
             "copying a list to the device");
}

// Static, as the error record is: each source file reads its own.
[[maybe_unused]] static void raise_device_error(const JoCall& call) {
  DeviceError error;
  cudaStream_t stream = stream_of(call);
  check_cuda(cudaMemcpyFromSymbolAsync(&error, device_error, sizeof(error), 0,
                                       cudaMemcpyDeviceToHost, stream),
             "reading the kernel's checks");
  check_cuda(cudaStreamSynchronize(stream), "the kernel");
  if (!error.raised) return;
  const DeviceError none{};
  check_cuda(
      cudaMemcpyToSymbolAsync(device_error, &none, sizeof(none), 0, cudaMemcpyHostToDevice, stream),
      "clearing the kernel's checks");
  raise(static_cast<const char*>(error.message));
}

// The device code of one source file. CUDA would load each kernel at its first launch, and nothing
// says which ones a `.cuda` function launches. So each file has an empty kernel, by which the
// bridge finds the rest.
class __attribute__((visibility("hidden"))) DeviceCode {
 public:
  explicit DeviceCode(void (*marker)()) : marker_(marker), next_(first_) { first_ = this; }

  // JoKernel::load. Some files may be meant for other GPUs, so it fails only if all do.
  static const char* load_all(const void*, void (*load_module_of)(void*)) {
    bool has_loaded = false;
    cudaError_t status = cudaSuccess;
    for (const DeviceCode* file = first_; file; file = file->next_) {
      cudaFunction_t function;
      status = cudaGetFuncBySymbol(&function, reinterpret_cast<const void*>(file->marker_));
      if (status != cudaSuccess) continue;
      load_module_of(function);
      has_loaded = true;
    }
    if (has_loaded) return nullptr;
    static thread_local std::string reason;
    reason = "code from nvcc " + std::to_string(__CUDACC_VER_MAJOR__) + "." +
             std::to_string(__CUDACC_VER_MINOR__) + " does not load: " + cudaGetErrorString(status);
    return reason.c_str();
  }

 private:
  static inline const DeviceCode* first_ = nullptr;
  void (*marker_)();
  const DeviceCode* next_;
};

static __global__ void mark_file() {}
static const DeviceCode device_code_of_file(mark_file);

// Calls on one device share the error record, so those that read it take turns.
inline std::mutex& checks_mutex(int device) {
  static std::mutex mutexes[64];
  return mutexes[device % 64];
}

// What the bridge holds as the functor of a CUDA kernel.
template <class F>
struct Launcher {
  F functor;
  void (*check)(const JoCall&);  // Null where the file has no JO_CHECK.

  template <class Launch>
  static int run(const void* self, const JoCall* call, Launch launch) {
    return guard(*call, [&] {
      const Launcher& launcher = *static_cast<const Launcher*>(self);
      std::unique_lock<std::mutex> lock;
      if (launcher.check) lock = std::unique_lock(checks_mutex(call->device));
      cudaGetLastError();  // An error left by an earlier call is not this one's.
      launch(launcher.functor);
      check_cuda(cudaGetLastError(), "launching the kernel");
      if (launcher.check) launcher.check(*call);
    });
  }
};

template <class F, class Threads>
__global__ void run_threads(const F f, const Threads threads) {
  threads.run(f, int64_t(blockIdx.x) * blockDim.x + threadIdx.x, int64_t(gridDim.x) * blockDim.x);
}

inline unsigned blocks_for(int64_t work, int block, int64_t most) {
  int64_t blocks = (work + block - 1) / block;
  return unsigned(blocks < most ? blocks : most);
}

inline constexpr int64_t most_blocks = (int64_t(1) << 31) - 1;

// Lists and scratch take memory on the device, and a sparse matrix is checked there.
template <class Entry>
constexpr uint64_t only_launches_with() {
  for (int k = 0; k < Entry::size; ++k) {
    const JoParam& param = Entry::params[k];
    if (param.is_list || param.role == JO_ROLE_SCRATCH || param.role >= JO_ROLE_CSR_IN) return 0;
  }
  return JO_TRAIT_ONLY_LAUNCHES;
}

template <class F, class Step, class S>
struct CudaElementwise : BodyBinder<typename Step::Code, S> {
  static constexpr uint64_t traits =
      JO_TRAIT_WIDE_RESULTS | only_launches_with<BodyBinder<typename Step::Code, S>>();

  static void launch(const F& f, const JoCall& call) {
    const ElementwiseThreads<F, Step, S> threads(call, StepArrays<Step>(call),
                                                 CudaElementwise::attributes({call, true, upload}));
    const unsigned blocks = blocks_for(threads.packets, 256, most_blocks);
    run_threads<<<blocks, 256, 0, stream_of(call)>>>(f, threads);
  }

  static int run(const void* self, const JoCall* call) {
    return Launcher<F>::run(self, call, [&](const F& f) { launch(f, *call); });
  }
};

template <class F, class Form>
struct CudaEach : Form {
  static constexpr uint64_t traits = only_launches_with<Form>();

  static void launch(const F& f, const JoCall& call) {
    const int64_t items = Walk(call, call.index_strides).size();
    // Every thread has scratch of its own, so their number is held to about 256 MiB of it.
    int64_t scratch = 0, most = most_blocks;
    for (int k = 1; k <= Form::count(JO_ROLE_SCRATCH); ++k) {
      scratch += *static_cast<const int64_t*>(call.attrs[call.num_attrs - k].data);
    }
    int64_t threads = scratch ? (int64_t(1) << 25) / scratch + 1 : items;
    if (threads > items) threads = items;
    const int block = threads < each_block ? int(threads) : each_block;
    const unsigned blocks = blocks_for(threads, block, most);
    const EachThreads<F, Form> work{Form::bind({call, true, upload}, int64_t(blocks) * block),
                                    items};
    run_threads<<<blocks, block, 0, stream_of(call)>>>(f, work);
  }

  static int run(const void* self, const JoCall* call) {
    return Launcher<F>::run(self, call, [&](const F& f) { launch(f, *call); });
  }
};

template <class F, class Form, bool OnlyLaunches>
struct CudaWhole : Form {
  static constexpr uint64_t traits = OnlyLaunches ? only_launches_with<Form>() : 0;

  static int run(const void* self, const JoCall* call) {
    return Launcher<F>::run(self, call, [&](const F& f) { Form::call_with(f, *call, true); });
  }
};

}  // namespace detail
}  // namespace jo
