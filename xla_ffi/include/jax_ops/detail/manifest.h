// The one symbol that a library exports, and the list of JO_LIBRARY blocks behind it.
#pragma once

// A generated kernel may be built with no exceptions, and so with no C++ library.
#if defined(__cpp_exceptions)
#include <exception>
#endif

#include "../abi.h"

// Hidden whatever the flags, so that two libraries never share a list.
#pragma GCC visibility push(hidden)
namespace jo::detail {

struct Block {
  void (*declare)(const JoRegistry&);
  Block* next = nullptr;
  static inline Block* first = nullptr;

  explicit Block(void (*declare)(const JoRegistry&)) : declare(declare) {
    Block** end = &first;
    while (*end) end = &(*end)->next;
    *end = this;
  }
};

inline void run_blocks(const JoRegistry& registry) {
  for (const Block* block = Block::first; block; block = block->next) block->declare(registry);
}

inline void declare_all(const JoRegistry* registry) {
#if defined(__cpp_exceptions)
  try {
    run_blocks(*registry);
  } catch (const std::exception& error) {
    registry->fail(registry, error.what());
  } catch (...) {
    registry->fail(registry, "an exception that is not a std::exception");
  }
#else
  run_blocks(*registry);
#endif
}

}  // namespace jo::detail
#pragma GCC visibility pop

extern "C" __attribute__((weak, used, visibility("default")))
const JoManifest jo_manifest = {JO_MAGIC, JO_ABI_VERSION,
                                ""
#if defined(__SSE4_2__)
                                " sse4_2"
#endif
#if defined(__AVX__)
                                " avx"
#endif
#if defined(__AVX2__)
                                " avx2"
#endif
#if defined(__FMA__)
                                " fma"
#endif
#if defined(__F16C__)
                                " f16c"
#endif
#if defined(__BMI2__)
                                " bmi2"
#endif
#if defined(__AVX512F__)
                                " avx512f"
#endif
#if defined(__AVX512BW__)
                                " avx512bw"
#endif
#if defined(__AVX512DQ__)
                                " avx512dq"
#endif
#if defined(__AVX512VL__)
                                " avx512vl"
#endif
#if defined(__AVX512VBMI__)
                                " avx512vbmi"
#endif
#if defined(__AVX512BF16__)
                                " avx512_bf16"
#endif
#if defined(__AVX512FP16__)
                                " avx512_fp16"
#endif
#if defined(__ARM_FEATURE_SVE)
                                " sve"
#endif
#if defined(__ARM_FEATURE_SVE2)
                                " sve2"
#endif
                                ,
                                jo::detail::declare_all};
