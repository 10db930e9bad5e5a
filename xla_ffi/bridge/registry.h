// Opens op libraries, and finds the kernel that a custom call names.
#pragma once

#include <jax_ops/abi.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace jo::bridge {

struct Kernel {
  int32_t platform, form, purpose, lanes;
  std::vector<int32_t> dtypes;
  std::vector<JoParam> params;
  int (*run)(const void* functor, const JoCall* call);
  const void* functor;
  uint64_t traits = 0;
  decltype(JoKernel::load) load = nullptr;
};

// One `m.op(...)` of a library.
struct Declaration {
  std::string schema;
  std::vector<Kernel> kernels;
  std::vector<std::pair<std::string, std::string>> properties;
};

// The library stays open for good: compiled programs hold its code.
std::vector<Declaration> open_library(const std::string& path);

// How a program names a kernel. It holds no pointer, so that it means the same in any process.
struct KernelName {
  std::string library, schema;
  std::string variant;  // The purpose and dtypes.
  std::string hash;     // The version of the library, as _native/registry.py writes it.
};

struct Entry {
  Kernel kernel;
  std::vector<int32_t> slot_dtypes;  // What the kernel takes: its arguments, then its results.
};

void register_kernel(const KernelName& name, Entry entry);

// Gives the name of a registered kernel that may serve for one that is not, or throws.
using Resolver = KernelName (*)(const KernelName& wanted, int32_t platform);
void set_resolver(Resolver resolver);

// The kernel of that exact version, else the one that the resolver names.
std::shared_ptr<const Entry> find_kernel(const KernelName& name, int32_t platform);

}  // namespace jo::bridge
