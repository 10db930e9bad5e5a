// Loads compiled CUDA code and launches it, through the driver API. The driver is opened at first
// use, so the bridge builds and imports on machines that have no CUDA. Every failure throws.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace jo::bridge {

struct CudaApi;

struct Geometry {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
};

// One program, which is loaded into each context that runs it and stays there for good.
class CudaModule {
 public:
  // The first of `images`, each a cubin or PTX, that a GPU takes is the one that it runs.
  CudaModule(std::string driver, std::vector<std::string> images)
      : driver_(std::move(driver)), images_(std::move(images)) {}

 private:
  friend class CudaStream;

  struct Function {
    void* handle = nullptr;
    unsigned shared_bytes = 0;  // The most that the driver has been told to allow.
  };
  struct Loaded {
    void* handle = nullptr;
    uint64_t error_record = 0;  // Where JO_CHECK writes, if the program has one.
    std::mutex mutex;           // For the functions.
    std::map<std::string, Function> functions;
  };

  const CudaApi& api();
  void* load();

  const std::string driver_;
  const std::vector<std::string> images_;
  // All GPUs share it, so it is never held while the driver works: the driver may wait for a
  // collective, which waits for another GPU's thread.
  std::mutex mutex_;
  std::shared_ptr<const CudaApi> api_;
  std::map<void*, std::unique_ptr<Loaded>> by_context_;
};

// A module's work on one stream. While it lives, the stream's context is the thread's current one.
class CudaStream {
 public:
  CudaStream(CudaModule& module, void* stream);
  CudaStream(const CudaStream&) = delete;
  ~CudaStream();

  void upload(void* device, const void* host, size_t bytes);
  void launch(const std::string& symbol, const Geometry& geometry, std::vector<char>& parameters);
  // Where the program has a JO_CHECK, waits for the stream and throws the message of one that
  // failed.
  void raise_failed_check();

 private:
  CudaModule::Loaded& loaded();

  CudaModule& module_;
  const CudaApi& api_;
  void* const stream_;
  void* context_ = nullptr;
};

}  // namespace jo::bridge
