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
  kNoDevice = 100,
  kInvalidImage = 200,
  kNotFound = 500,
  kLaunchFailed = 719,
};

// Work is done as it is queued, on the one stream, whose handle is the Device's address.
struct Device {
  std::recursive_mutex mutex;
  std::string last_fault;
  bool backwards = false, recording_graph = false;
  bool checks_rounding = false;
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
};

// It is never destroyed, since libraries may call it while the process exits.
inline Device& device() {
  static Device& only = *new Device;
  return only;
}

}  // namespace sim
