// Loads the code that NVRTC compiled, and launches it. Every failure throws.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cuda_api.h"

namespace jo::bridge {

struct Geometry {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
};

// One program, which is loaded into each context that runs it and stays there for good.
class CudaModule {
 public:
  // The first of `images`, each a cubin or PTX, that a GPU takes is the one that it runs.
  explicit CudaModule(std::vector<std::string> images) : images_(std::move(images)) {}

  // Loads the program and one of its kernels into the thread's current context.
  void load(const std::string& symbol);

 private:
  friend class CudaStream;

  struct Function {
    void* handle = nullptr;
    unsigned shared_bytes = 0;  // The most that the driver has been told to allow.
  };
  struct Loaded {
    // The caller holds `mutex`.
    Function& function(const std::string& symbol);

    void* handle = nullptr;
    uint64_t error_pointer = 0;  // Holds the address at which JO_CHECK writes, if there is one.
    std::atomic<uint64_t> error_record{0};  // That address, once it has been read.
    std::mutex mutex;                       // For the functions.
    std::map<std::string, Function> functions;
  };

  Loaded& in_current_context();
  void* load_image() const;

  const std::vector<std::string> images_;
  // All GPUs share it, so it is never held while the driver works: the driver may wait for a
  // collective, which waits for another GPU's thread.
  std::mutex mutex_;
  std::map<void*, std::unique_ptr<Loaded>> by_context_;
};

// A module's work on one stream. While it lives, the stream's context is the thread's current one.
class CudaStream {
 public:
  CudaStream(CudaModule& module, void* stream)
      : stream_(stream), entered_(context_of(stream)), module_(module.in_current_context()) {}

  void upload(void* device, const void* host, size_t bytes);
  void launch(const std::string& symbol, const Geometry& geometry, std::vector<char>& parameters);
  // Where the program has a JO_CHECK, waits for the stream and throws the message of one that
  // failed.
  void raise_failed_check();

 private:
  void fetch(void* host, uint64_t device, size_t bytes);

  const CudaApi& api_ = CudaApi::get();
  void* const stream_;
  const InContext entered_;
  CudaModule::Loaded& module_;
};

}  // namespace jo::bridge
