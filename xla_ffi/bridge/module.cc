// jax_ops._bridge. Its Python types are in jax_ops/_bridge.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arena.h"
#include "encoding.h"
#include "extension.h"
#include "handlers.h"
#include "registry.h"
#include "run.h"
#include "text.h"

namespace jo::bridge {
namespace {

namespace nb = nanobind;

std::vector<Declaration> open(const nb::bytes& path) {
  std::vector<Declaration> ops;
  try {
    ops = open_library(std::string(path.c_str(), path.size()));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(as_utf8(error.what()));
  }
  for (Declaration& op : ops) {
    op.schema = as_utf8(op.schema);
    for (auto& property : op.properties) property.second = as_utf8(property.second);
  }
  return ops;
}

// Runs a kernel that needs no arrays, and returns what it emits.
nb::list trace(const Kernel& kernel, const std::string& attrs,
               const std::map<std::string, std::string>& named) {
  const Values values(attrs);
  std::map<std::string, Values> known;
  for (const auto& [name, text] : named) known.try_emplace(name, text);

  Runtime runtime;
  StatePool states;
  Run run(runtime, states);
  nb::list emitted;
  run.lookup = [&](const char* name) {
    auto found = known.find(name);
    return found == known.end() ? nullptr : found->second.data();
  };
  run.emit = [&](const char* name, const JoValue& value) {
    if (value.kind == JO_VALUE_TEXT) {
      auto* text = static_cast<const JoText*>(value.data);
      emitted.append(nb::make_tuple(as_utf8(name), as_utf8({text->data, size_t(text->size)})));
    } else {
      auto* ints = static_cast<const int64_t*>(value.data);
      emitted.append(nb::make_tuple(as_utf8(name), std::vector(ints, ints + value.count)));
    }
  };
  JoCall call = run.empty_call();
  call.num_attrs = values.size();
  call.attrs = values.data();
  arena::Scope scope;
  if (kernel.run(kernel.functor, &call)) throw nb::value_error(as_utf8(run.error()).c_str());
  return emitted;
}

nb::dict handlers(int32_t platform, bool for_graphs) {
  const Handlers found = handlers_for(platform, for_graphs);
  nb::dict bundle;
  bundle["instantiate"] = nb::capsule(reinterpret_cast<void*>(found.instantiate));
  if (found.initialize) {
    bundle["initialize"] = nb::capsule(reinterpret_cast<void*>(found.initialize));
  }
  bundle["execute"] = nb::capsule(reinterpret_cast<void*>(found.execute));
  return bundle;
}

}  // namespace

NB_MODULE(_bridge, m) {
  // Ops, and so kernels, live in JAX's caches until the process ends.
  nb::set_leak_warnings(false);
  m.attr("ABI_VERSION") = JO_ABI_VERSION;

  nb::class_<JoParam>(m, "Param")
      .def_ro("role", &JoParam::role)
      .def_ro("dtype", &JoParam::dtype)
      .def_ro("rank", &JoParam::rank)
      .def_ro("is_optional", &JoParam::is_optional)
      .def_ro("is_list", &JoParam::is_list)
      .def_ro("handling", &JoParam::handling);
  nb::class_<Kernel>(m, "Kernel")
      .def_ro("platform", &Kernel::platform)
      .def_ro("form", &Kernel::form)
      .def_ro("purpose", &Kernel::purpose)
      .def_ro("traits", &Kernel::traits)
      .def_ro("dtypes", &Kernel::dtypes)
      .def_ro("params", &Kernel::params);
  nb::class_<Declaration>(m, "Declaration")
      .def(nb::init<std::string, std::vector<Kernel>>())
      .def_ro("schema", &Declaration::schema)
      .def_ro("kernels", &Declaration::kernels)
      .def_ro("properties", &Declaration::properties);

  m.def("open_library", open);
  m.def("trace", trace);
  m.def("handlers", handlers, nb::arg("platform"), nb::arg("for_graphs") = false);
  m.def("register_kernel",
        [](std::string library, std::string schema, std::string variant, std::string hash,
           const Kernel& kernel, std::vector<int32_t> slot_dtypes) {
          register_kernel({library, schema, variant, hash}, {kernel, slot_dtypes});
        });
  for (Extension::Define define : Extension::all()) define(m);
}

}  // namespace jo::bridge
