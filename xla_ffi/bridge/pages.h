// Asks for huge pages. A large buffer is often fresh from the system, and a fault for each 4 kB
// page then costs several times what a kernel does.
#pragma once

#include <cstdint>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace jo::bridge {

// The advice changes no contents. It is rounded outwards, since XLA's temporaries lie side by side
// in one allocation.
inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kPage = 2 << 20;
  if (bytes < kPage) return;
  const auto address = reinterpret_cast<intptr_t>(data);
  const intptr_t begin = address / kPage * kPage,
                 end = (address + bytes + kPage - 1) / kPage * kPage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jo::bridge
