#include "traffic.h"

#include <algorithm>

namespace sim {
namespace {

constexpr u64 kSector = 32;

// SplitMix64's last step.
u64 mixed(u64 name, const Instruction* at) {
  u64 x = name + u64(at);
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

std::vector<size_t> successors(const std::vector<Instruction>& code, size_t at) {
  const Instruction& in = code[at];
  const std::string_view opcode = Words(in.name).opcode;
  const bool jumps = opcode == "bra" || opcode == "brx";
  const bool ends = opcode == "ret" || opcode == "exit" || opcode == "trap";
  std::vector<size_t> found;
  for (size_t k = opcode == "brx"; jumps && k < in.operands.size(); ++k) {
    found.push_back(in.operands[k].constant);
  }
  if (in.guard.reg != kZero || !(jumps || ends)) found.push_back(at + 1);
  return found;
}

}  // namespace

// The order of the text does not tell: a rare branch may lie at the end, and jump back. In a
// depth-first search, a loop starts at an instruction that one of its descendants leads to, and
// holds the descendants from which that can be reached.
void mark_loops(std::vector<Instruction>& code) {
  struct Node {
    std::vector<size_t> unvisited, predecessors;
    size_t entered = 0, left = 0;
    size_t last_loop = SIZE_MAX;
  };
  std::vector<Node> nodes(code.size());
  std::vector<size_t> stack;
  size_t time = 0;
  auto enter = [&](size_t at) {
    nodes[at].entered = ++time, nodes[at].unvisited = successors(code, at);
    stack.push_back(at);
  };
  for (enter(0); !stack.empty();) {
    const size_t at = stack.back();
    if (nodes[at].unvisited.empty()) {
      nodes[at].left = ++time, stack.pop_back();
      continue;
    }
    const size_t next = nodes[at].unvisited.back();
    nodes[at].unvisited.pop_back();
    nodes[next].predecessors.push_back(at);
    if (!nodes[next].entered) enter(next);
  }

  for (size_t start = 0; start < code.size(); ++start) {
    for (stack = nodes[start].predecessors; !stack.empty();) {
      const size_t at = stack.back();
      stack.pop_back();
      Node& node = nodes[at];
      const bool descends = node.entered >= nodes[start].entered && node.left <= nodes[start].left;
      if (!descends || node.last_loop == start) continue;
      node.last_loop = start;
      ++code[at].loops_around;
      code[start].starts_loop = true;
      stack.insert(stack.end(), node.predecessors.begin(), node.predecessors.end());
    }
  }
}

void Traffic::follow(const Thread& thread, const Instruction& in) {
  std::vector<Turn>& path = paths_[thread.index];
  const std::pair depth{thread.frames.size(), in.loops_around};
  while (path.back().depth > depth) path.pop_back();
  if (in.starts_loop) {
    if (path.back().depth == depth && path.back().start != &in) path.pop_back();
    if (path.back().depth != depth) path.push_back({depth, &in, path.back().name});
    path.back().name = mixed(path.back().name, &in);
  }
  if (in.callee) path.push_back({{depth.first + 1, 0}, &in, mixed(path.back().name, &in)});
}

// An access is aligned to its size, so it lies in one sector.
void Traffic::record(const Thread& thread, Access access, u64 address, u64 bytes) {
  const Instruction& in = thread.next[-1];
  if (in.name.find(".const") != in.name.npos) return;  // It has a cache of its own.
  const u32 touched = ((u64(1) << bytes) - 1) << address % kSector;
  touches_.push_back(
      {mixed(~paths_[thread.index].back().name, &in), address / kSector, touched, access});
}

void Traffic::add_up() {
  std::sort(touches_.begin(), touches_.end(), [](const Touch& a, const Touch& b) {
    return std::pair(a.request, a.sector) < std::pair(b.request, b.sector);
  });
  const Touch* last = nullptr;
  u32 counted = 0;  // The bytes of the last sector.
  for (const Touch& touch : touches_) {
    Counts& total = counts[int(touch.access)];
    const bool same_request = last && last->request == touch.request;
    total.requests += !same_request;
    if (!same_request || last->sector != touch.sector) ++total.sectors, counted = 0;
    total.bytes += std::popcount(touch.bytes & ~counted);
    counted |= touch.bytes, last = &touch;
  }
  touches_.clear();
}

}  // namespace sim
