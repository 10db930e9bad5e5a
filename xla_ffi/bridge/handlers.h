// The XLA FFI handlers through which every op runs.
#pragma once

#include <cstdint>

#include "xla/ffi/api/c_api.h"

namespace jo::bridge {

struct Handlers {
  XLA_FFI_Handler* instantiate;
  XLA_FFI_Handler* initialize;  // Null for a CPU.
  XLA_FFI_Handler* execute;
};

// `platform` is a JoPlatform.
// Those `for_graphs` tell XLA that a CUDA graph may record them, and take only kernels that allow
// it.
Handlers handlers_for(int32_t platform, bool for_graphs);

}  // namespace jo::bridge
