// Instructions that jump, call, or wait for other threads.
#include "thread.h"

namespace sim {
namespace {

// Threads take turns only where they wait, so one that spins on another's write would never end.
constexpr u64 kMostJumps = u64(1) << 28;

void go_to(Thread& t, const Operand& label) {
  if (++t.jumps == kMostJumps) fault("a loop does not end");
  t.next = t.code + label.constant;
}

void branch(Thread& t, const Instruction& in) { go_to(t, in.operands[0]); }

void branch_by_index(Thread& t, const Instruction& in) {
  const u64 choice = u64(t.get<u32>(in.operands[0])) + 1;
  if (choice >= in.operands.size()) fault("a jump out of its table");
  go_to(t, in.operands[choice]);
}

// Copies between variables of the running function and the `operands` of the call to it.
void pass(Thread& t, const std::vector<Variable>& variables, const Operand* operands, bool in) {
  const u64 callers_frame = t.frames.end()[-2].first_local << kWindowShift;
  for (const Variable& variable : variables) {
    const u64 address = t.registers[kFrame] + window_address(0) + variable.offset;
    char* ours = t.local_bytes(address, variable.size);
    char* theirs = t.local_bytes(callers_frame + operands++->constant, variable.size);
    std::memcpy(in ? ours : theirs, in ? theirs : ours, variable.size);
  }
}

void call(Thread& t, const Instruction& in) {
  const Function& callee = *in.callee;
  if (callee.code.empty()) fault("a call of " + callee.name + ", which the module does not define");
  t.enter(callee);
  pass(t, callee.parameters, in.operands.data() + callee.results.size(), true);
}

void exit_thread(Thread& t, const Instruction&) { t.state = Thread::kDone; }

void return_to_caller(Thread& t, const Instruction& in) {
  if (t.frames.size() == 1) return exit_thread(t, in);
  const Thread::Frame& frame = t.frames.back();
  pass(t, frame.function->results, frame.resume[-1].operands.data(), false);
  t.leave();
}

void trap(Thread&, const Instruction&) { fault("the kernel trapped"); }

void fence(Thread& t, const Instruction&) { t.block->clock.fenced = true; }

// A barrier that reduces has a predicate last, and one that does not ignores the offer.
void wait_for_block(Thread& t, const Instruction& in) {
  t.offer = t.holds(in.operands.back());
  t.state = Thread::kAtBarrier;
}

void count_votes_of_block(Thread& t, const Instruction& in) {
  const Block& block = *t.block;
  const u32 results[] = {block.true_votes, block.true_votes == block.threads_met,
                         block.true_votes > 0};
  t.set(in.operands[0], results[in.variant]);
}

// The mask of members is the last operand, and `Offered` is the place of the lane's value.
template <int Offered>
void wait_for_lanes(Thread& t, const Instruction& in) {
  const Operand& offered = in.operands[Offered];
  t.offer = t.get<u32>(offered) ^ offered.negated;
  t.members = t.get<u32>(in.operands.back());
  if (!(t.members >> t.index % kWarp & 1)) fault("a lane is not in its own mask");
  t.state = Thread::kAtWarpMeeting;
}

void order_warp(Thread& t, const Instruction&) {
  const bool is_first = t.index % kWarp == u32(std::countr_zero(t.block->lanes_met));
  if (is_first) t.block->clock.meet(t.index / kWarp, t.members);
}

enum Shuffle { kUp, kDown, kButterfly, kIndex };

// shfl d|p, value, b, c, mask. `c` holds the last lane of a segment, and above it the bits that
// number the segments. What a lane that takes no part offers is undefined, and so is a NaN here.
void shuffle(Thread& t, const Instruction& in) {
  const int lane = t.index % kWarp, b = t.get(in.operands[3]) % kWarp;
  const int c = t.get(in.operands[4]), segment = c >> 8 & 31;
  const int limit = (lane & segment) | (c & 31 & ~segment);
  const int sources[] = {lane - b, lane + b, lane ^ b, (lane & segment) | (b & ~segment)};
  const int source = sources[in.variant];
  const bool in_range = in.variant == kUp ? source >= limit : source <= limit;
  const int from = in_range ? source : lane;
  t.set(in.operands[0], t.block->lanes_met >> from & 1 ? t.block->offers[from] : ~u64(0));
  t.set(in.operands[1], in_range);
}

void vote(Thread& t, const Instruction& in) {
  const u32 met = t.block->lanes_met;
  u32 ballot = 0;
  for (int lane = 0; lane < kWarp; ++lane) ballot |= u32(t.block->offers[lane] & 1) << lane;
  ballot &= met;
  const u32 results[] = {ballot == met, ballot != 0, ballot == met || ballot == 0, ballot};
  t.set(in.operands[0], results[in.variant]);
}

void wait_for_active_lanes(Thread& t, const Instruction&) { t.state = Thread::kAtActiveMask; }

void active_mask(Thread& t, const Instruction& in) { t.set(in.operands[0], t.block->lanes_met); }

// Barriers for part of a block, which have a count of threads, are not known.
Action decode_barrier(Words& words, Instruction& in) {
  if (words.take("warp") && words.take("sync")) {
    in.inner = order_warp;
    return wait_for_lanes<0>;
  }
  words.take("cta"), words.take("aligned");
  if (words.take("sync")) return in.operands.size() == 1 ? wait_for_block : nullptr;
  in.variant = words.take_any({"popc", "and", "or"});
  in.inner = count_votes_of_block;
  return words.take("red") && in.operands.size() == 3 ? wait_for_block : nullptr;
}

}  // namespace

Action decode_control(Words& words, Instruction& in) {
  const std::string_view opcode = words.opcode;
  if (opcode == "bar" || opcode == "barrier") return decode_barrier(words, in);
  if (opcode == "shfl" && words.take("sync")) {
    in.variant = words.take_any({"up", "down", "bfly", "idx"}), in.inner = shuffle;
    return wait_for_lanes<2>;
  }
  if (opcode == "vote" && words.take("sync")) {
    in.variant = words.take_any({"all", "any", "uni", "ballot"}), in.inner = vote;
    return wait_for_lanes<1>;
  }
  if (opcode == "activemask") {
    in.inner = active_mask;
    return wait_for_active_lanes;
  }
  if (opcode == "membar" || opcode == "fence") {
    words.take_any({"sc", "acq_rel"}), words.take_any({"cta", "gl", "gpu", "sys"});
    return fence;
  }
  words.take("uni");
  if (opcode == "bra") return branch;
  if (opcode == "brx" && words.take("idx")) return branch_by_index;
  if (opcode == "call") return call;
  if (opcode == "ret") return return_to_caller;
  if (opcode == "exit") return exit_thread;
  if (opcode == "trap") return trap;
  return nullptr;
}

}  // namespace sim
