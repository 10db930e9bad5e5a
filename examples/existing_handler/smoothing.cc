// A pybind11 module with a plain XLA FFI handler. It knows nothing of jax_ops, and takes one
// vector.
#include <pybind11/pybind11.h>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// y[i] = decay * y[i - 1] + (1 - decay) * x[i], from the front or from the back.
ffi::Error Smooth(ffi::BufferR1<ffi::F32> x, float decay, bool reverse,
                  ffi::ResultBufferR1<ffi::F32> y) {
  const size_t n = x.element_count();
  float average = 0;
  for (size_t step = 0; step < n; ++step) {
    const size_t i = reverse ? n - 1 - step : step;
    y->typed_data()[i] = average = decay * average + (1 - decay) * x.typed_data()[i];
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(SmoothHandler, Smooth,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Attr<float>("decay")
                                  .Attr<bool>("reverse")
                                  .Ret<ffi::BufferR1<ffi::F32>>());

PYBIND11_MODULE(smoothing, m) {
  m.def("handler", [] { return pybind11::capsule(reinterpret_cast<void*>(SmoothHandler)); });
}
