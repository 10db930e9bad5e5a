// For opcheck: runs any CPU handler on copies of its buffers that lie between guard zones, and
// reports what it touched. jax_ops/testing/_guard.py is the other half.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "extension.h"
#include "xla/ffi/api/c_api.h"

namespace jo::bridge {
namespace {

namespace nb = nanobind;

// The last operand of a guarded call, which the handler does not see.
struct Probe {
  int32_t handler;      // An index into `handlers`.
  int32_t result_byte;  // What results hold when the handler starts.
  int32_t zone_byte;    // Or 0, for one that differs among buffers, so that a copied zone shows.

  // As floats of any width these are ordinary numbers, which change one another when added.
  char zone_for(size_t buffer) const { return zone_byte ? zone_byte : 0x3C + buffer % 5; }
};

std::mutex& handlers_mutex = *new std::mutex;
auto& handlers = *new std::vector<XLA_FFI_Handler*>;

size_t bytes_of(const XLA_FFI_Buffer& buffer) {
  size_t bytes = 8;
  switch (buffer.dtype) {
    case XLA_FFI_DataType_PRED:
    case XLA_FFI_DataType_S8:
    case XLA_FFI_DataType_U8: bytes = 1; break;
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16: bytes = 2; break;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32: bytes = 4; break;
    case XLA_FFI_DataType_C128: bytes = 16; break;
    default: break;
  }
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

// The stand-in for one buffer, aligned as XLA's own are.
struct Copy {
  Copy(const XLA_FFI_Buffer& real, char zone_byte)
      : buffer(real),
        real(static_cast<char*>(real.data)),
        size(bytes_of(real)),
        zone_byte(zone_byte) {
    const size_t zone = std::clamp<size_t>(2 * size, 16 << 10, 1 << 20);
    memory.assign(size + 2 * zone, zone_byte);
    buffer.data = data = &memory[zone] - reinterpret_cast<uintptr_t>(&memory[zone]) % 64;
  }

  bool is_intact(const char* begin, const char* end) const {
    return std::all_of(begin, end, [&](char other) { return other == zone_byte; });
  }

  // What the handler did wrong to it, or null.
  const char* fault() const {
    if (!is_intact(memory.data(), data)) return "before";
    if (!is_intact(data + size, memory.data() + memory.size())) return "after";
    return !is_result && !std::equal(real, real + size, data) ? "changed" : nullptr;
  }

  XLA_FFI_Buffer buffer;
  char* real;
  size_t size;
  char zone_byte;
  std::vector<char> memory;
  char* data;
  bool is_result = false;
  std::string label;
};

using Copies = std::vector<std::unique_ptr<Copy>>;

XLA_FFI_Error* run_guarded(XLA_FFI_CallFrame* frame) {
  auto buffer = [](void* opaque) -> XLA_FFI_Buffer& {
    return *static_cast<XLA_FFI_Buffer*>(opaque);
  };
  const int64_t num_args = frame->args.size - 1;
  const Probe probe = *static_cast<Probe*>(buffer(frame->args.args[num_args]).data);
  XLA_FFI_Handler* handler = (std::lock_guard(handlers_mutex), handlers.at(probe.handler));

  auto copies = std::make_unique<Copies>();
  auto add = [&](const XLA_FFI_Buffer& real) -> Copy& {
    return *copies->emplace_back(std::make_unique<Copy>(real, probe.zone_for(copies->size())));
  };
  std::vector<void*> args, results;
  for (int64_t k = 0; k < num_args; ++k) {
    Copy& copy = add(buffer(frame->args.args[k]));
    std::copy_n(copy.real, copy.size, copy.data);
    copy.label = "argument " + std::to_string(k);
    args.push_back(&copy.buffer);
  }
  for (int64_t j = 0; j < frame->rets.size; ++j) {
    const XLA_FFI_Buffer& real = buffer(frame->rets.rets[j]);
    auto aliased = std::find_if(copies->begin(), copies->end(), [&](const auto& copy) {
      return copy->size && bytes_of(real) && copy->real == real.data;
    });
    const bool is_fresh = aliased == copies->end();
    Copy& copy = is_fresh ? add(real) : **aliased;
    if (is_fresh) std::fill_n(copy.data, copy.size, probe.result_byte);
    copy.is_result = true;
    copy.label = "result " + std::to_string(j);
    results.push_back(&copy.buffer);
  }

  // The frame is changed in place, since a newer XLA's may be larger than ours.
  const XLA_FFI_Args real_args = frame->args;
  const XLA_FFI_Rets real_results = frame->rets;
  frame->args.size = num_args;
  frame->args.args = args.data();
  frame->rets.rets = results.data();
  XLA_FFI_Error* error = handler(frame);
  frame->args = real_args;
  frame->rets = real_results;
  if (error) return error;
  if (frame->future) {
    copies.release();  // The handler still uses them, and nothing says for how long.
    throw std::runtime_error("guard: asynchronous");
  }

  for (const auto& copy : *copies) {
    if (const char* fault = copy->fault()) {
      throw std::runtime_error(std::string("guard: ") + fault + " " + copy->label);
    }
    if (copy->is_result) std::copy_n(copy->data, copy->size, copy->real);
  }
  return nullptr;
}

XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) noexcept {
  auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    // XLA asks at registration, and the handler that is being wrapped is the newest.
    std::lock_guard lock(handlers_mutex);
    return handlers.back()(frame);
  }
  try {
    return run_guarded(frame);
  } catch (const std::exception& error) {
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.what(),
                                   XLA_FFI_Error_Code_INVALID_ARGUMENT};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
}

const Extension extension([](nb::module_& m) {
  // Returns the handler's index for a Probe, and the handler to register in its place.
  m.def("guard_handler", [](nb::capsule handler) {
    std::lock_guard lock(handlers_mutex);
    handlers.push_back(reinterpret_cast<XLA_FFI_Handler*>(handler.data()));
    return nb::make_tuple(handlers.size() - 1, nb::capsule(reinterpret_cast<void*>(execute)));
  });
});

}  // namespace
}  // namespace jo::bridge
