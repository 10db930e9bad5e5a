// The functions of CUDA's driver that the bridge calls. The driver is opened at first use, so the
// bridge builds and imports on machines that have no CUDA.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace jo::bridge {

// As in cuda.h, handles are pointers, a device address has 64 bits and 0 means success.
class CudaApi {
  static constexpr const char* kFile = "libcuda.so.1";
  void* const library_ = dlopen(kFile, RTLD_NOW | RTLD_LOCAL);

  CudaApi() {
    if (!library_) throw std::runtime_error(std::string("cannot open the CUDA driver, ") + kFile);
  }

 public:
  // Throws where there is no driver.
  static const CudaApi& get() {
    static const CudaApi api;
    return api;
  }

  // Whether anything in the process has opened the driver.
  static bool is_in_use() { return dlopen(kFile, RTLD_NOW | RTLD_NOLOAD); }

  // Calling one that the driver lacks throws.
  template <class... Args>
  class Entry {
   public:
    Entry(void* library, const char* name)
        : name_(name), call_(reinterpret_cast<int (*)(Args...)>(dlsym(library, name))) {}

    explicit operator bool() const { return call_; }
    int operator()(Args... args) const {
      if (!call_) throw std::runtime_error(std::string("the CUDA driver lacks ") + name_);
      return call_(args...);
    }

   private:
    const char* name_;
    int (*call_)(Args...);
  };

  std::string describe(int status) const {
    const char* text = nullptr;
    return error_string(status, &text) || !text ? "error " + std::to_string(status) : text;
  }
  void check(int status, const char* what) const {
    if (status) throw std::runtime_error(std::string(what) + " failed: " + describe(status));
  }

  Entry<int, const char**> error_string{library_, "cuGetErrorString"};
  Entry<int*> version{library_, "cuDriverGetVersion"};
  Entry<int*> count_devices{library_, "cuDeviceGetCount"};
  Entry<int*, int> find_device{library_, "cuDeviceGet"};
  Entry<int*, int*, int> capability{library_, "cuDeviceComputeCapability"};

  Entry<int, unsigned*, int*> primary_state{library_, "cuDevicePrimaryCtxGetState"};
  Entry<void**, int> retain_primary{library_, "cuDevicePrimaryCtxRetain"};
  Entry<int> release_primary{library_, "cuDevicePrimaryCtxRelease_v2"};
  Entry<void*, void**> stream_context{library_, "cuStreamGetCtx"};
  Entry<void*> push_context{library_, "cuCtxPushCurrent_v2"};
  Entry<void**> pop_context{library_, "cuCtxPopCurrent_v2"};
  Entry<void**> current_context{library_, "cuCtxGetCurrent"};
  Entry<int*> current_device{library_, "cuCtxGetDevice"};

  Entry<void**, const void*> load_module{library_, "cuModuleLoadData"};
  Entry<void**, void*, const char*> find_function{library_, "cuModuleGetFunction"};
  Entry<uint64_t*, size_t*, void*, const char*> find_global{library_, "cuModuleGetGlobal_v2"};
  Entry<void**, void*> module_of{library_, "cuFuncGetModule"};
  // These three came with CUDA 12.4.
  Entry<unsigned*, void*> count_functions{library_, "cuModuleGetFunctionCount"};
  Entry<void**, unsigned, void*> list_functions{library_, "cuModuleEnumerateFunctions"};
  Entry<void*> load_function{library_, "cuFuncLoad"};

  Entry<void*, int, int> set_attribute{library_, "cuFuncSetAttribute"};
  Entry<uint64_t, const void*, size_t, void*> to_device{library_, "cuMemcpyHtoDAsync_v2"};
  Entry<void*, uint64_t, size_t, void*> to_host{library_, "cuMemcpyDtoHAsync_v2"};
  Entry<void*, const void*, size_t, void*> on_device{library_, "cuMemcpyDtoDAsync_v2"};
  Entry<void*> synchronize{library_, "cuStreamSynchronize"};
  Entry<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
        void**>
      launch{library_, "cuLaunchKernel"};
};

inline void* context_of(void* stream) {
  const CudaApi& api = CudaApi::get();
  void* context = nullptr;
  api.check(api.stream_context(stream, &context), "finding the stream's context");
  return context;
}

// While it lives, a context is the thread's current one.
class InContext {
 public:
  explicit InContext(void* context) {
    CudaApi::get().check(CudaApi::get().push_context(context), "entering the GPU's context");
  }
  InContext(const InContext&) = delete;
  ~InContext() {
    void* left;
    CudaApi::get().pop_context(&left);
  }
};

}  // namespace jo::bridge
