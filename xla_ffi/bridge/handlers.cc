#include "handlers.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string_view>

#include "cuda_loading.h"
#include "drivers.h"
#include "elements.h"
#include "text.h"

namespace jo::bridge {
namespace {

std::string_view attribute(const XLA_FFI_CallFrame* frame, std::string_view name) {
  const XLA_FFI_Attrs& attrs = frame->attrs;
  for (int64_t i = 0; i < attrs.size; ++i) {
    if (std::string_view(attrs.names[i]->ptr, attrs.names[i]->len) != name) continue;
    if (attrs.types[i] != XLA_FFI_AttrType_STRING) break;
    auto* text = static_cast<const XLA_FFI_ByteSpan*>(attrs.attrs[i]);
    return {text->ptr, text->len};
  }
  return {};
}

// One custom call of one executable. XLA makes it at compile time, and destroys it with the
// executable.
struct Site {
  Site(const XLA_FFI_CallFrame* frame, int32_t platform)
      : layout(attribute(frame, "layout")),
        attrs(attribute(frame, "attrs")),
        entry(find_kernel(
            {std::string(attribute(frame, "library")), std::string(attribute(frame, "schema")),
             std::string(attribute(frame, "variant")), std::string(attribute(frame, "hash"))},
            platform)) {
    std::vector<int64_t> sources;
    int64_t extra = 0;
    for (size_t slot = 0; slot < layout.slots.size(); ++slot) {
      const auto [count, use] = layout.slots[slot];
      int64_t& next = int64_t(slot) < layout.num_args ? num_args : num_results;
      for (int64_t i = 0; i < count; ++i, ++next) {
        if (use == Use::kAliased) sources.push_back(next);
        if (use != Use::kInOut) continue;
        const size_t k = starts.size();
        starts.push_back({k < sources.size() ? sources[k] : num_args + extra++, next});
      }
    }
    num_operands = num_args + extra;
  }

  // A result that starts with the values of an operand: a `mut` argument, or one past the
  // arguments.
  struct Start {
    int64_t operand, result;
  };

  const Layout layout;
  const Values attrs;
  const std::shared_ptr<const Entry> entry;
  int64_t num_args = 0, num_operands = 0, num_results = 0;
  std::vector<Start> starts;
  StatePool states;
};

// Registering a type from Python before the back end starts breaks jax.devices(), so the first
// compilation does it. The CUDA plugin has a registry of its own, hence one id for each platform.
template <int32_t Platform>
XLA_FFI_TypeId* site_type(const XLA_FFI_Api* api) {
  static XLA_FFI_TypeId id = [api] {
    constexpr std::string_view name = Platform == JO_PLATFORM_CPU ? "jax_ops.cpu" : "jax_ops.cuda";
    static const XLA_FFI_TypeInfo info{XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                                       [](void* site) { delete static_cast<Site*>(site); }};
    XLA_FFI_TypeId made = XLA_FFI_UNKNOWN_TYPE_ID;
    XLA_FFI_Type_Register_Args args{
        XLA_FFI_Type_Register_Args_STRUCT_SIZE, nullptr, {name.data(), name.size()}, &made, &info};
    if (!succeeded(api, api->XLA_FFI_Type_Register(&args))) {
      throw std::runtime_error("XLA refused to register the type of jax_ops' call sites");
    }
    return made;
  }();
  return &id;
}

int32_t dtype_of(XLA_FFI_DataType dtype) {
  switch (dtype) {
    case XLA_FFI_DataType_PRED: return JO_BOOL;
    case XLA_FFI_DataType_S8: return JO_INT8;
    case XLA_FFI_DataType_S16: return JO_INT16;
    case XLA_FFI_DataType_S32: return JO_INT32;
    case XLA_FFI_DataType_S64: return JO_INT64;
    case XLA_FFI_DataType_U8: return JO_UINT8;
    case XLA_FFI_DataType_U16: return JO_UINT16;
    case XLA_FFI_DataType_U32: return JO_UINT32;
    case XLA_FFI_DataType_U64: return JO_UINT64;
    case XLA_FFI_DataType_F16: return JO_FLOAT16;
    case XLA_FFI_DataType_BF16: return JO_BFLOAT16;
    case XLA_FFI_DataType_F32: return JO_FLOAT32;
    case XLA_FFI_DataType_F64: return JO_FLOAT64;
    case XLA_FFI_DataType_C64: return JO_COMPLEX64;
    case XLA_FFI_DataType_C128: return JO_COMPLEX128;
    default: throw std::runtime_error("an array has a dtype that jax_ops does not know");
  }
}

std::vector<Buffer> buffers_of(const XLA_FFI_CallFrame* frame, const Site& site) {
  if (frame->args.size != site.num_operands || frame->rets.size != site.num_results) {
    throw std::runtime_error("the custom call's arrays do not match its layout");
  }
  std::vector<Buffer> buffers;
  buffers.reserve(site.num_args + site.num_results);
  auto add = [&](const void* opaque) {
    auto* buffer = static_cast<const XLA_FFI_Buffer*>(opaque);
    buffers.push_back({buffer->data, dtype_of(buffer->dtype), buffer->rank, buffer->dims});
  };
  std::for_each(frame->args.args, frame->args.args + site.num_args, add);
  std::for_each(frame->rets.rets, frame->rets.rets + site.num_results, add);
  return buffers;
}

// Such a result aliases its operand, but XLA's partitioner drops the alias when it splits a call.
template <int32_t Platform>
void start_results(const XLA_FFI_CallFrame* frame, const Site& site, void* stream) {
  for (const Site::Start& start : site.starts) {
    auto* from = static_cast<const XLA_FFI_Buffer*>(frame->args.args[start.operand]);
    auto* to = static_cast<const XLA_FFI_Buffer*>(frame->rets.rets[start.result]);
    if (from->data == to->data) continue;
    int64_t bytes = size_of(dtype_of(to->dtype));
    for (int64_t axis = 0; axis < to->rank; ++axis) bytes *= to->dims[axis];
    if (bytes == 0) continue;
    if (Platform == JO_PLATFORM_CPU) {
      std::memcpy(to->data, from->data, bytes);
    } else {
      copy_on_device(to->data, from->data, bytes, stream);
    }
  }
}

template <int32_t Platform, bool ForGraphs>
XLA_FFI_Error* instantiate(XLA_FFI_CallFrame* frame) {
  auto site = std::make_unique<Site>(frame, Platform);
  if (ForGraphs && !(site->entry->kernel.traits & JO_TRAIT_ONLY_LAUNCHES)) {
    throw std::runtime_error(
        "the program was made with JAX_OPS_CUDA_GRAPHS=1, but the loaded kernel cannot join a CUDA "
        "graph. Load the version of the library that the program was made with");
  }
  XLA_FFI_State_Set_Args args{
      XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr,   frame->ctx, XLA_FFI_ExecutionStage_INSTANTIATE,
      site_type<Platform>(frame->api),    site.get()};
  XLA_FFI_Error* error = frame->api->XLA_FFI_State_Set(&args);
  if (!error) site.release();
  return error;
}

// Runs a later stage with the site that `instantiate` made.
template <int32_t Platform, void (*Stage)(XLA_FFI_CallFrame*, Site&)>
XLA_FFI_Error* with_site(XLA_FFI_CallFrame* frame) {
  XLA_FFI_State_Get_Args args{
      XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr, frame->ctx, XLA_FFI_ExecutionStage_INSTANTIATE,
      site_type<Platform>(frame->api),    nullptr};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_State_Get(&args)) return error;
  Stage(frame, *static_cast<Site*>(args.state));
  return nullptr;
}

// On a GPU, XLA runs this for every call of a program before it executes any.
void initialize(XLA_FFI_CallFrame* frame, Site& site) {
  load_kernel(site.entry->kernel, Runtime(frame, false).stream());
}

template <int32_t Platform, bool ForGraphs>
void execute(XLA_FFI_CallFrame* frame, Site& site) {
  Runtime runtime(frame, ForGraphs);
  Run run(runtime, site.states);
  JoCall call = run.empty_call();
  call.device = runtime.device();
  if (Platform == JO_PLATFORM_CUDA) call.stream = runtime.stream();
  call.num_attrs = site.attrs.size();
  call.attrs = site.attrs.data();
  Frame arrays(call, site.layout, *site.entry, buffers_of(frame, site));
  start_results<Platform>(frame, site, call.stream);
  run.guard([&] { drive(site.entry->kernel, run, arrays); });
  if (run.failed()) throw std::runtime_error(run.error());
}

// XLA first calls a handler to ask for its version. An exception that escaped would crash it.
template <XLA_FFI_Handler* Stage, bool ForGraphs>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) noexcept {
  auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                             XLA_FFI_API_MINOR};
    metadata->traits = ForGraphs ? XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE : 0;
    return nullptr;
  }
  try {
    return Stage(frame);
  } catch (const std::exception& error) {
    const std::string message = as_utf8(std::string(attribute(frame, "op")) + ": " + error.what());
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                   XLA_FFI_Error_Code_INVALID_ARGUMENT};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
}

template <int32_t Platform, bool ForGraphs = false>
constexpr Handlers kHandlers{
    handle<instantiate<Platform, ForGraphs>, ForGraphs>,
    Platform == JO_PLATFORM_CPU ? nullptr : handle<with_site<Platform, initialize>, ForGraphs>,
    handle<with_site<Platform, execute<Platform, ForGraphs>>, ForGraphs>};

}  // namespace

Handlers handlers_for(int32_t platform, bool for_graphs) {
  if (platform == JO_PLATFORM_CPU) return kHandlers<JO_PLATFORM_CPU>;
  return for_graphs ? kHandlers<JO_PLATFORM_CUDA, true> : kHandlers<JO_PLATFORM_CUDA>;
}

}  // namespace jo::bridge
