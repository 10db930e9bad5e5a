#include "arena.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "pages.h"

namespace jo::bridge::arena {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kSmallestBlock = 1 << 20;
constexpr int64_t kMostKept = int64_t{128} << 20;

// Blocks lie end to end in a virtual range, so that a mark is one number.
struct Block {
  std::unique_ptr<char, decltype(&std::free)> data;
  int64_t begin, end;
};

struct Stack {
  std::vector<Block> blocks;
  int64_t top = 0;
};

thread_local Stack stack;

}  // namespace

char* allocate(int64_t bytes) {
  if (bytes < 0 || bytes > int64_t{1} << 48) throw std::bad_alloc();
  bytes = (bytes / kAlignment + 1) * kAlignment;
  auto& [blocks, top] = stack;
  for (const Block& block : blocks) {
    const int64_t begin = std::max(top, block.begin);
    if (begin + bytes > block.end) continue;
    top = begin + bytes;
    return block.data.get() + (begin - block.begin);
  }
  while (!blocks.empty() && blocks.back().begin >= top) blocks.pop_back();
  const int64_t begin = blocks.empty() ? 0 : blocks.back().end;
  const int64_t size = std::max({bytes, kSmallestBlock, std::min(begin, kMostKept / 4)});
  char* data = static_cast<char*>(std::aligned_alloc(kAlignment, size));
  if (!data) throw std::bad_alloc();
  ask_for_huge_pages(data, size);
  blocks.push_back({{data, &std::free}, begin, begin + size});
  top = begin + bytes;
  return data;
}

int64_t mark() { return stack.top; }

void release(int64_t mark) {
  auto& [blocks, top] = stack;
  top = mark;
  if (top > 0) return;
  while (!blocks.empty() && blocks.back().end > kMostKept) blocks.pop_back();
}

}  // namespace jo::bridge::arena
