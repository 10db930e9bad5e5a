// What the stand-ins for CUDA's driver, for its runtime and for XLA's GPU back end share.
#pragma once

#include <mutex>
#include <utility>

#include "thread.h"

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace sim {

// The driver's numbers. The runtime passes them on, so both describe them alike.
enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kNotInitialized = 3,
  kDriverTooOld = 35,
  kNoDevice = 100,
  kInvalidImage = 200,
  kNoImageForGpu = 209,
  kPtxTooNew = 222,
  kNotFound = 500,
  kLaunchFailed = 719,
};

// What the driver says of itself and of its GPU. Its address is the handle of the GPU's context.
struct Machine {
  // Code that looks for GPUs finds none, and so compiles to PTX.
  bool is_visible = false;
  int driver = 99000;  // 1000 times CUDA's major version, and 10 times the minor one.
  int arch = 990;

  Status accepts(const Module& module) const {
    return module.cuda > driver ? kPtxTooNew : module.arch > arch ? kNoImageForGpu : kSuccess;
  }
};

// Work is done as it is queued, on the one stream, whose handle is the Device's address.
struct Device {
  std::recursive_mutex mutex;
  std::string last_fault;
  bool backwards = false, counts_traffic = false, recording_graph = false;
  bool checks_rounding = false, is_executing = false;
  const Machine usual, *machine = &usual;
  std::string log;  // A line for each event, until Python takes them.

  // Runs `work` under the mutex, and turns a fault into a status.
  template <class Work>
  Status attempt(Work work) {
    std::lock_guard lock(mutex);
    try {
      return work();
    } catch (const std::runtime_error& error) {
      last_fault = std::string("simulated GPU: ") + error.what();
      return kLaunchFailed;
    }
  }

  Status launch(Function& kernel, Dim grid, Dim block, u64 shared_bytes, void* stream,
                std::vector<char> parameters);
  Status copy(u64 to, bool to_device, u64 from, bool from_device, u64 bytes, void* stream);
  Status wait(void* stream);
  const char* describe(int status) const;
  void require_own(void* stream) const;
  void require_may_load() const;
  void load(Function& kernel) const;
};

// It is never destroyed, since libraries may call it while the process exits.
inline Device& device() {
  static Device& only = *new Device;
  return only;
}

}  // namespace sim
