// Plain XLA FFI handlers, which refuse any rank, dtype or attribute but their own.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using ffi::F32;

template <ffi::DataType T>
ffi::Error dot(ffi::BufferR1<T> x, ffi::BufferR1<T> w, ffi::ResultBufferR0<T> y) {
  *y->typed_data() = 0;
  for (size_t i = 0; i < x.element_count(); ++i) {
    *y->typed_data() += x.typed_data()[i] * w.typed_data()[i];
  }
  return ffi::Error::Success();
}

#define DOT(name, T)             \
  XLA_FFI_DEFINE_HANDLER_SYMBOL( \
      name, dot<T>,              \
      ffi::Ffi::Bind().Arg<ffi::BufferR1<T>>().Arg<ffi::BufferR1<T>>().Ret<ffi::BufferR0<T>>())
DOT(DotFloat, F32);
DOT(DotInt, ffi::S32);

// The product of two matrices' elements, which must be equally many.
ffi::Error multiply(ffi::BufferR2<F32> x, ffi::BufferR2<F32> w, ffi::ResultBufferR2<F32> y) {
  if (x.element_count() != w.element_count()) return ffi::Error::InvalidArgument("sizes differ");
  for (size_t i = 0; i < x.element_count(); ++i) {
    y->typed_data()[i] = x.typed_data()[i] * w.typed_data()[i];
  }
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    MultiplyRows, multiply,
    ffi::Ffi::Bind().Arg<ffi::BufferR2<F32>>().Arg<ffi::BufferR2<F32>>().Ret<ffi::BufferR2<F32>>());

// Adds to its result, which must hold the first argument already.
ffi::Error accumulate(ffi::BufferR0<F32>, ffi::RemainingArgs rest, float scale, int32_t shift,
                      ffi::Span<const int64_t> list, std::string_view text,
                      ffi::ResultBufferR0<F32> total) {
  if (text == "fail") return ffi::Error::InvalidArgument("asked to fail");
  float& sum = *total->typed_data();
  for (size_t k = 0; k < rest.size(); ++k) {
    sum += scale * *rest.get<ffi::BufferR0<F32>>(k)->typed_data();
  }
  for (int64_t item : list) sum += item;
  sum += shift;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Accumulate, accumulate,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR0<F32>>()
                                  .RemainingArgs()
                                  .Attr<float>("scale")
                                  .Attr<int32_t>("shift")
                                  .Attr<ffi::Span<const int64_t>>("list")
                                  .Attr<std::string_view>("text")
                                  .Ret<ffi::BufferR0<F32>>());

ffi::Error first_word(ffi::BufferR0<F32>, ffi::BufferR1<ffi::U32> key,
                      ffi::ResultBufferR0<ffi::U32> word) {
  *word->typed_data() = *key.typed_data();
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(FirstWord, first_word,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR0<F32>>()
                                  .Arg<ffi::BufferR1<ffi::U32>>()
                                  .Ret<ffi::BufferR0<ffi::U32>>());

struct Offset {
  static ffi::TypeId id asm("OffsetId");  // A name that ctypes can find.
  double by;
};

ffi::TypeId Offset::id = {};
ffi::TypeInfo OffsetInfo = ffi::MakeTypeInfo<Offset>();

ffi::ErrorOr<std::unique_ptr<Offset>> make_offset(double by) {
  return std::make_unique<Offset>(Offset{by});
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(MakeOffset, make_offset,
                              ffi::Ffi::BindInstantiate().Attr<double>("by"));

ffi::Error add_offset(Offset* offset, ffi::BufferR0<F32> x, ffi::ResultBufferR0<F32> y) {
  *y->typed_data() = *x.typed_data() + offset->by;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    AddOffset, add_offset,
    ffi::Ffi::Bind().Ctx<ffi::State<Offset>>().Arg<ffi::BufferR0<F32>>().Ret<ffi::BufferR0<F32>>());
