// Counts the sectors of global memory that a launch's warps touch.
//
// A request is one execution of an instruction by the lanes of a warp that run it together. Here
// the lanes run one after another, so their accesses are matched afterwards: they are one request
// if they come from one instruction, in the same turn of every loop around it and through the same
// calls. That takes lanes that have parted to rejoin as soon as they can.
#pragma once

#include "thread.h"

namespace sim {

class Traffic {
 public:
  struct Counts {
    u64 requests = 0, sectors = 0;
    u64 bytes = 0;  // Those that a request names, each once.
  };

  void start(const Thread& thread) { paths_[thread.index] = {{{1, 0}, nullptr, 0}}; }
  // Call it before each instruction.
  void follow(const Thread&, const Instruction&);
  void record(const Thread&, Access, u64 address, u64 bytes);
  // Call it once every lane of a warp has exited, or waits for the block.
  void add_up();

  std::array<Counts, 3> counts;  // For each kind of Access.

 private:
  // A call or a turn of a loop that a thread is in.
  struct Turn {
    std::pair<size_t, int> depth;  // In calls, and then in loops.
    const Instruction* start;
    u64 name;  // A hash of this turn and those around it.
  };
  struct Touch {
    u64 request, sector;
    u32 bytes;  // A bit for each.
    Access access;
  };

  std::vector<std::vector<Turn>> paths_{kMostThreads};
  std::vector<Touch> touches_;
};

// Sets what the instructions of a function say of its loops.
void mark_loops(std::vector<Instruction>& code);

}  // namespace sim
