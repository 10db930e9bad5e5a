// A CUDA driver that runs kernels on the CPU, and XLA's side of a GPU call: a stream and memory.
// It is compiled against the real cuda.h, so the bridge must have its names and constants right.
// An image is the path of a library that was built with host_cuda.h.
#include <cuda.h>
#include <dlfcn.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

struct Dim3 {
  unsigned x, y, z;
};

struct Function {
  void* module;
  void (*run)(const void* parameters);
  unsigned shared_limit = 48 << 10;
};

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[1 << 18]};
  bool done;
};

int stream_tag, context_tag;
thread_local int depth = 0;
std::mutex launch_mutex;
std::deque<Function> functions;
std::deque<Thread> threads;
std::string launches, taken;

ucontext_t scheduler;
Thread* current;
const Function* running;
const void* parameters;

void yield() { swapcontext(&current->context, &scheduler); }

void thread_main() {
  running->run(parameters);
  current->done = true;
}

Dim3 unravel(size_t i, Dim3 size) {
  return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

template <class T>
T& variable(const char* name) {
  return *static_cast<T*>(dlsym(running->module, name));
}

// Each thread runs up to its next barrier in turn. The last goes first, to expose a missing one.
void run_block(Dim3 block, Dim3& index) {
  const size_t count = block.x * block.y * block.z;
  while (threads.size() < count) threads.emplace_back();
  for (size_t t = 0; t < count; ++t) {
    getcontext(&threads[t].context);
    threads[t].context.uc_stack = {threads[t].stack.get(), 0, 1 << 18};
    threads[t].context.uc_link = &scheduler;
    threads[t].done = false;
    makecontext(&threads[t].context, thread_main, 0);
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (size_t t = count; t-- > 0;) {
      if ((current = &threads[t])->done) continue;
      index = unravel(t, block);
      swapcontext(&scheduler, &current->context);
      waiting |= !current->done;
    }
  }
}

CUresult in_context(CUstream stream) {
  if (depth != 1) return CUDA_ERROR_INVALID_CONTEXT;
  return static_cast<void*>(stream) == &stream_tag ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

}  // namespace

EXPORT CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_NO_BINARY_FOR_GPU ? "no kernel image" : "invalid argument";
  return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamGetCtx(CUstream, CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&context_tag);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPushCurrent(CUcontext context) {
  depth += static_cast<void*>(context) == &context_tag;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPopCurrent(CUcontext*) {
  --depth;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (depth != 1) return CUDA_ERROR_INVALID_CONTEXT;
  *module = static_cast<CUmodule>(dlopen(static_cast<const char*>(image), RTLD_NOW));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  std::lock_guard lock(launch_mutex);
  functions.push_back({module, reinterpret_cast<void (*)(const void*)>(dlsym(module, name))});
  *function = reinterpret_cast<CUfunction>(&functions.back());
  return functions.back().run ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

EXPORT CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t*, CUmodule module,
                                  const char* name) {
  *address = reinterpret_cast<CUdeviceptr>(dlsym(module, name));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

EXPORT CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > 64 << 10) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  reinterpret_cast<Function*>(function)->shared_limit = value;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  std::memcpy(reinterpret_cast<void*>(to), from, size);
  return in_context(stream);
}

EXPORT CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  std::memcpy(to, reinterpret_cast<void*>(from), size);
  return in_context(stream);
}

EXPORT CUresult cuStreamSynchronize(CUstream stream) { return in_context(stream); }

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz,
                               unsigned bx, unsigned by, unsigned bz, unsigned shared,
                               CUstream stream, void** params, void** extra) {
  if (CUresult status = in_context(stream)) return status;
  std::lock_guard lock(launch_mutex);
  running = reinterpret_cast<Function*>(function);
  const size_t blocks = size_t(gx) * gy * gz;
  if (params || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != CU_LAUNCH_PARAM_END || !blocks ||
      !(bx && by && bz) || std::max(gy, gz) > 65535 || shared > running->shared_limit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const size_t bytes = *static_cast<size_t*>(extra[3]);
  for (size_t number : std::initializer_list<size_t>{gx, gy, gz, bx, by, bz, shared, bytes}) {
    launches += std::to_string(number) + " ";
  }
  launches += "\n";

  parameters = extra[1];
  variable<void (*)()>("__syncthreads") = yield;
  variable<Dim3>("gridDim") = {gx, gy, gz};
  variable<Dim3>("blockDim") = {bx, by, bz};
  Dim3 &block = variable<Dim3>("blockIdx"), &thread = variable<Dim3>("threadIdx");
  for (size_t b = 0; b < blocks; ++b) {
    block = unravel(b, {gx, gy, gz});
    run_block({bx, by, bz}, thread);
  }
  return CUDA_SUCCESS;
}

// One line for each launch since the last call: grid, block, shared bytes and parameter bytes.
EXPORT const char* take_launches() {
  taken = std::move(launches);
  launches.clear();
  return taken.c_str();
}

// The bridge's handler for CUDA, which `execute` calls as XLA's GPU client would.
EXPORT XLA_FFI_Handler* cuda_handler;
XLA_FFI_Handler* cuda_handler;

EXPORT XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
  if (!frame->api) return cuda_handler(frame);
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = &stream_tag;
    return nullptr;
  };
  // XLA refuses an alignment above 16, and this gives no more than that.
  static const XLA_FFI_Api* const real = frame->api;
  api.XLA_FFI_DeviceMemory_Allocate = [](XLA_FFI_DeviceMemory_Allocate_Args* args) {
    if (args->alignment > 16) return real->XLA_FFI_DeviceMemory_Allocate(args);
    args->data = static_cast<char*>(operator new(args->size + 16, std::align_val_t(64))) + 16;
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
  api.XLA_FFI_DeviceMemory_Free = [](XLA_FFI_DeviceMemory_Free_Args* args) {
    operator delete(static_cast<char*>(args->data) - 16, std::align_val_t(64));
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
  XLA_FFI_CallFrame on_gpu = *frame;
  on_gpu.api = &api;
  return cuda_handler(&on_gpu);
}
