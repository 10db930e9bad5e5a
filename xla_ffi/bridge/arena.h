// Each thread's stack of temporary memory. It is kept between calls, since fresh pages cost a fault
// each, which can take longer than the kernel that uses them.
#pragma once

#include <cstdint>

namespace jo::bridge::arena {

// 64-byte aligned and uninitialised. Throws std::bad_alloc.
char* allocate(int64_t bytes);
int64_t mark();
void release(int64_t mark);

// Frees what this thread allocates while it lives.
class Scope {
 public:
  Scope() : mark_(mark()) {}
  Scope(const Scope&) = delete;
  ~Scope() { release(mark_); }

 private:
  int64_t mark_;
};

}  // namespace jo::bridge::arena
