// What XLA lends to one run of a handler. Only this and handlers.cc know XLA's API.
#pragma once

#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jo::bridge {

// Returns false, after freeing the error, if there is one.
bool succeeded(const XLA_FFI_Api* api, XLA_FFI_Error* error);

// Queues a copy on a CUDA stream. Throws if it cannot.
void copy_on_device(void* to, const void* from, int64_t bytes, void* stream);

class Runtime {
 public:
  // With no frame, as at trace time, there is one thread and no device.
  explicit Runtime(const XLA_FFI_CallFrame* frame = nullptr, bool in_graph = false)
      : frame_(frame), in_graph_(in_graph) {}
  Runtime(const Runtime&) = delete;
  ~Runtime();

  int64_t num_threads() const;
  // Returns false if the pool refused.
  bool schedule(void (*task)(void*), void* data) const;
  int32_t device() const;
  void* stream() const;  // Null on a CPU.
  // Freed with the Runtime. XLA's allocator is ordered on the stream, so queued work is safe.
  void* allocate_on_device(int64_t bytes);

 private:
  const XLA_FFI_CallFrame* frame_;
  bool in_graph_;
  std::mutex mutex_;
  std::vector<std::pair<void*, size_t>> device_memory_;
};

}  // namespace jo::bridge
