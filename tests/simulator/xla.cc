// Stands between XLA's CPU back end and the bridge's CUDA handler, to which it gives a stream, an
// allocator and arrays on the simulated device.
#include <deque>

#include "device.h"
#include "xla/ffi/api/c_api.h"

namespace sim {
namespace {

u64 bytes_of(const XLA_FFI_Buffer& buffer) {
  u64 bytes = 1;
  switch (buffer.dtype) {
    case XLA_FFI_DataType_C128: bytes = 16; break;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
    case XLA_FFI_DataType_C64: bytes = 8; break;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32: bytes = 4; break;
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16: bytes = 2; break;
    default: break;
  }
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

// A call's arrays, lent to the device. An operand is read-only unless a result takes its memory.
class LentArrays {
 public:
  explicit LentArrays(const XLA_FFI_CallFrame& frame) {
    for (int64_t k = 0; k < frame.rets.size; ++k) results.push_back(lend(frame.rets.rets, k, true));
    for (int64_t k = 0; k < frame.args.size; ++k) {
      operands.push_back(lend(frame.args.args, k, false));
    }
    for (const auto& [data, loan] : loans_) {
      if (!loan.is_operand) std::memset(data, kUnwritten, global_region(loan.address).size());
    }
  }
  ~LentArrays() {
    for (const auto& [data, loan] : loans_) release(loan.address);
  }

  std::vector<void*> operands, results;

 private:
  struct Loan {
    u64 address = 0;
    bool is_operand = false;
  };

  XLA_FFI_Buffer* lend(void** all, int64_t k, bool is_result) {
    const auto& original = *static_cast<XLA_FFI_Buffer*>(all[k]);
    XLA_FFI_Buffer& buffer = *buffers_.emplace_back(std::make_unique<XLA_FFI_Buffer>(original));
    buffer.data = nullptr;
    if (const u64 bytes = bytes_of(buffer)) {
      Loan& loan = loans_[original.data];
      const std::string name = (is_result ? "result " : "operand ") + std::to_string(k);
      if (!loan.address) {
        loan.address = allocate(std::make_unique<Region>(name, original.data, bytes, is_result));
      }
      loan.is_operand |= !is_result;
      buffer.data = reinterpret_cast<void*>(loan.address);
    }
    return &buffer;
  }

  std::map<void*, Loan> loans_;
  std::vector<std::unique_ptr<XLA_FFI_Buffer>> buffers_;
};

XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = &device();
  return nullptr;
}

// The memory is aligned as asked, and no better.
XLA_FFI_Error* allocate_workspace(XLA_FFI_DeviceMemory_Allocate_Args* args) {
  device().log += "allocate\n";
  const u64 address =
      allocate(std::make_unique<Region>("a workspace", args->size, args->alignment));
  args->data = reinterpret_cast<void*>(address + args->alignment);
  return nullptr;
}

XLA_FFI_Error* free_workspace(XLA_FFI_DeviceMemory_Free_Args* args) {
  release(u64(args->data));
  return nullptr;
}

// Whether the kernel is built in or generated, as _native/registry.py writes that in a program.
// Whether the products of any other may be fused is its author's choice.
bool is_of_jax_ops(const XLA_FFI_Attrs& attrs) {
  for (int64_t k = 0; k < attrs.size; ++k) {
    if (std::string_view(attrs.names[k]->ptr, attrs.names[k]->len) != "hash") continue;
    const auto* text = static_cast<const XLA_FFI_ByteSpan*>(attrs.attrs[k]);
    const std::string_view version(text->ptr, text->len);
    return version.ends_with(":builtin") || version.ends_with(":generated");
  }
  return false;
}

struct Stages {
  XLA_FFI_Handler *initialize, *execute;
};

template <bool InGraph>
Stages wrapped;

template <bool InGraph>
XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
  const auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata)
    return wrapped<InGraph>.execute(frame);

  std::lock_guard lock(device().mutex);
  device().recording_graph = InGraph;
  device().checks_rounding = is_of_jax_ops(frame->attrs);
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = get_stream;
  api.XLA_FFI_DeviceMemory_Allocate = allocate_workspace;
  api.XLA_FFI_DeviceMemory_Free = free_workspace;
  LentArrays arrays(*frame);
  XLA_FFI_CallFrame on_device = *frame;
  on_device.api = &api;
  on_device.args.args = arrays.operands.data();
  on_device.rets.rets = arrays.results.data();
  // XLA's CPU back end lacks this stage.
  if (XLA_FFI_Error* error = wrapped<InGraph>.initialize(&on_device)) return error;
  device().is_executing = true;
  XLA_FFI_Error* error = wrapped<InGraph>.execute(&on_device);
  device().is_executing = false;
  return error;
}

}  // namespace

// Returns the handler to register for the CPU in place of those for CUDA.
SIM_EXPORT XLA_FFI_Handler* simulator_wrap(XLA_FFI_Handler* initializer, XLA_FFI_Handler* executor,
                                           bool in_graph) {
  (in_graph ? wrapped<true> : wrapped<false>) = {initializer, executor};
  return in_graph ? execute<true> : execute<false>;
}

SIM_EXPORT void simulator_run_backwards(bool backwards) { device().backwards = backwards; }

SIM_EXPORT void simulator_count_traffic(bool counts) { device().counts_traffic = counts; }

// Each machine has a context of its own, in which nothing is loaded. A driver of 0 is the usual
// one.
SIM_EXPORT void simulator_report(int driver, int arch) {
  static auto& machines = *new std::deque<Machine>;
  std::lock_guard lock(device().mutex);
  device().machine = driver ? &machines.emplace_back(Machine{true, driver, arch}) : &device().usual;
}

// The text lasts until the next call.
SIM_EXPORT const char* simulator_take_log() {
  static std::string taken;
  std::lock_guard lock(device().mutex);
  taken = std::exchange(device().log, {});
  return taken.c_str();
}

}  // namespace sim
