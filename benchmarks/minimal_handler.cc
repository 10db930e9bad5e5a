// The least that a handler on XLA's own C++ API can be: the peer for call and build overhead.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error Relu(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  for (size_t i = 0, n = x.element_count(); i < n; ++i) {
    y->typed_data()[i] = x.typed_data()[i] > 0 ? x.typed_data()[i] : 0;
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    relu, Relu, ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
