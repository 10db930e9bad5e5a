#include "runtime.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda_api.h"

namespace jo::bridge {

bool succeeded(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  if (!error) return true;
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  api->XLA_FFI_Error_Destroy(&args);
  return false;
}

void copy_on_device(void* to, const void* from, int64_t bytes, void* stream) {
  const CudaApi& api = CudaApi::get();
  api.check(api.on_device(to, from, bytes, stream), "copying a result's starting values");
}

Runtime::~Runtime() {
  for (auto [data, size] : device_memory_) {
    XLA_FFI_DeviceMemory_Free_Args args{XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr,
                                        frame_->ctx, size, data};
    succeeded(frame_->api, frame_->api->XLA_FFI_DeviceMemory_Free(&args));
  }
}

int64_t Runtime::num_threads() const {
  if (!frame_) return 1;
  int64_t count = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr,
                                          frame_->ctx, &count};
  const bool has_pool = succeeded(frame_->api, frame_->api->XLA_FFI_ThreadPool_NumThreads(&args));
  return has_pool ? std::max<int64_t>(count, 1) : 1;
}

bool Runtime::schedule(void (*task)(void*), void* data) const {
  XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                        frame_->ctx, task, data};
  return succeeded(frame_->api, frame_->api->XLA_FFI_ThreadPool_Schedule(&args));
}

int32_t Runtime::device() const {
  XLA_FFI_DeviceOrdinal_Get_Args args{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                      frame_->ctx, 0};
  succeeded(frame_->api, frame_->api->XLA_FFI_DeviceOrdinal_Get(&args));
  return args.device_ordinal;
}

void* Runtime::stream() const {
  XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame_->ctx, nullptr};
  succeeded(frame_->api, frame_->api->XLA_FFI_Stream_Get(&args));
  return args.stream;
}

void* Runtime::allocate_on_device(int64_t bytes) {
  // A graph would replay its launches after the memory has been freed.
  if (in_graph_) throw std::runtime_error("it takes workspace, so it cannot be jo::only_launches");
  // XLA refuses an alignment above 16, and abi.h promises 64.
  const size_t size = size_t(std::max<int64_t>(bytes, 1)) + 48;
  XLA_FFI_DeviceMemory_Allocate_Args args{
      XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE, nullptr, frame_->ctx, size, 16, nullptr};
  if (!succeeded(frame_->api, frame_->api->XLA_FFI_DeviceMemory_Allocate(&args))) {
    throw std::runtime_error("no room on the device for a workspace of " + std::to_string(bytes) +
                             " bytes");
  }
  std::lock_guard lock(mutex_);
  device_memory_.emplace_back(args.data, size);
  return reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(args.data) + 63) / 64 * 64);
}

}  // namespace jo::bridge
