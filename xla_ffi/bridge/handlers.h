// The XLA FFI handlers through which every op runs.
#pragma once

#include <cstdint>

#include "xla/ffi/api/c_api.h"

namespace jo::bridge {

struct Handlers {
  XLA_FFI_Handler* instantiate;
  XLA_FFI_Handler* execute;
};

// `platform` is a JoPlatform.
Handlers handlers_for(int32_t platform);

}  // namespace jo::bridge
