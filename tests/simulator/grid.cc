// Runs a grid: one block at a time, and in a block each thread in turn until it must wait.
#include <cfenv>
#include <span>

#include "thread.h"
#include "traffic.h"

namespace sim {
namespace {

constexpr size_t kDeepestCalls = 256;
constexpr u64 kWindowMask = (1 << kWindowShift) - 1;

u64 window_of(u64 address) { return (u32(address) >> kWindowShift) - 1; }

Region& shared_region(Block& block, u64 number) {
  if (auto found = block.shared.find(number); found != block.shared.end()) return found->second;
  if (number >= block.module->shared.size()) fault("out of bounds of all shared memory");
  const Variable& variable = block.module->shared[number];
  const u64 size = number ? variable.size : block.dynamic_bytes;
  return block.shared.try_emplace(number, variable.name, size).first->second;
}

// XLA's threads flush subnormal numbers to zero, which a GPU does only where the code says so.
class DefaultFloats {
 public:
  DefaultFloats() { fegetenv(&saved_), fesetenv(FE_DFL_ENV); }
  ~DefaultFloats() { fesetenv(&saved_); }

 private:
  fenv_t saved_;
};

class Scheduler {
 public:
  Scheduler(Block& block, std::span<Thread> threads, bool backwards)
      : block_(block), threads_(threads), backwards_(backwards) {}

  void run_block() {
    const size_t warps = (threads_.size() + kWarp - 1) / kWarp;
    do {
      for (size_t k = 0; k < warps; ++k) {
        const size_t first = in_order(k, warps) * kWarp;
        run_warp(threads_.subspan(first, std::min<size_t>(kWarp, threads_.size() - first)));
      }
    } while (open_barrier());
  }

  u64 in_order(u64 k, u64 count) const { return backwards_ ? count - 1 - k : k; }

  const Thread* current = nullptr;  // The one that a fault is due to.

 private:
  void run_warp(std::span<Thread> lanes) {
    do {
      for (size_t k = 0; k < lanes.size(); ++k) run(lanes[in_order(k, lanes.size())]);
    } while (hold_meeting(lanes) || answer_active_mask(lanes));
    if (block_.traffic) block_.traffic->add_up();
  }

  void run(Thread& thread) { block_.traffic ? interpret<true>(thread) : interpret<false>(thread); }

  template <bool Counts>
  void interpret(Thread& thread) {
    current = &thread;
    while (thread.state == Thread::kRunning) {
      const Instruction& instruction = *thread.next++;
      if constexpr (Counts) block_.traffic->follow(thread, instruction);
      if (thread.holds(instruction.guard)) instruction.run(thread, instruction);
    }
  }

  void resume(Thread& thread) {
    current = &thread;
    thread.state = Thread::kRunning;
    if (const Instruction& wait = thread.next[-1]; wait.inner) wait.inner(thread, wait);
  }

  // Finds lanes whose members have all come or exited, and lets them go on.
  bool hold_meeting(std::span<Thread> lanes) {
    for (const Thread& host : lanes) {
      if (host.state != Thread::kAtWarpMeeting) continue;
      u32 present = 0, alive = 0;
      for (u32 lane = 0; lane < lanes.size(); ++lane) {
        const Thread& guest = lanes[lane];
        alive |= u32(guest.state != Thread::kDone) << lane;
        present |= u32(guest.state == host.state && guest.members == host.members &&
                       guest.next[-1].inner == host.next[-1].inner)
                   << lane;
        block_.offers[lane] = guest.offer;
      }
      if (present != (host.members & alive)) continue;
      resume_together(lanes, present);
      return true;
    }
    return false;
  }

  // A GPU may give any of the lanes that are at one instruction. This gives all of them, the
  // earliest instruction first so that its lanes can catch up; and running backwards, only one.
  bool answer_active_mask(std::span<Thread> lanes) {
    const Instruction* earliest = nullptr;
    u32 present = 0;
    for (u32 lane = 0; lane < lanes.size(); ++lane) {
      if (lanes[lane].state != Thread::kAtActiveMask) continue;
      if (!earliest || lanes[lane].next < earliest) earliest = lanes[lane].next, present = 0;
      present |= u32(lanes[lane].next == earliest) << lane;
    }
    if (present) resume_together(lanes, backwards_ ? std::bit_floor(present) : present);
    return present;
  }

  void resume_together(std::span<Thread> lanes, u32 present) {
    block_.lanes_met = present;
    for (u32 lane = 0; lane < lanes.size(); ++lane) {
      if (present >> lane & 1) resume(lanes[lane]);
    }
  }

  // A thread that has exited is not waited for. Returns false once all have.
  bool open_barrier() {
    const Instruction* barrier = nullptr;
    block_.threads_met = block_.true_votes = 0;
    for (const Thread& thread : threads_) {
      if (thread.state == Thread::kDone) continue;
      current = &thread;
      if (thread.state != Thread::kAtBarrier) fault("a deadlock: lanes of its mask never come");
      if (barrier && barrier != thread.next) fault("threads wait at different barriers");
      barrier = thread.next;
      ++block_.threads_met, block_.true_votes += thread.offer;
    }
    block_.clock.barrier = ++block_.clock.now;
    for (Thread& thread : threads_) {
      if (thread.state != Thread::kDone) resume(thread);
    }
    return barrier;
  }

  Block& block_;
  std::span<Thread> threads_;
  bool backwards_;
};

void set_coordinates(u64* registers, u64 index, Dim size) {
  registers[0] = index % size.x;
  registers[1] = index / size.x % size.y;
  registers[2] = index / size.x / size.y;
}

void start(Thread& thread, const Function& kernel, u64 block_index, Dim grid, Dim size) {
  thread.frames.clear(), thread.locals.clear();
  thread.state = Thread::kRunning, thread.jumps = 0;
  thread.enter(kernel);
  u64* registers = thread.registers;
  set_coordinates(registers + kTid, thread.index, size);
  set_coordinates(registers + kCtaid, block_index, grid);
  registers[kNtid] = size.x, registers[kNtid + 1] = size.y, registers[kNtid + 2] = size.z;
  registers[kNctaid] = grid.x, registers[kNctaid + 1] = grid.y, registers[kNctaid + 2] = grid.z;
  registers[kLaneId] = thread.index % kWarp, registers[kWarpId] = thread.index / kWarp;
}

}  // namespace

void Thread::enter(const Function& function) {
  if (frames.size() == kDeepestCalls) fault("calls nest too deeply");
  Frame frame{&function, next, 0, locals.size(), 0};
  if (!frames.empty()) {
    const Frame& caller = frames.back();
    frame.first_register = caller.first_register + caller.function->registers;
    frame.first_byte = caller.first_byte + caller.function->local_bytes;
  }
  frames.push_back(frame);

  register_file.resize(std::max(register_file.size(), frame.first_register + function.registers));
  registers = register_file.data() + frame.first_register;
  std::memmove(registers, register_file.data(), kFirstDeclared * sizeof(u64));
  registers[kFrame] = frame.first_local << kWindowShift;

  stack.resize(frame.first_byte);
  stack.resize(frame.first_byte + function.local_bytes, char(kUnwritten));
  for (const Variable& local : function.locals) {
    locals.push_back({&local, frame.first_byte + local.offset});
  }
  next = code = function.code.data();
}

void Thread::leave() {
  next = frames.back().resume;
  locals.resize(frames.back().first_local);
  frames.pop_back();
  registers = register_file.data() + frames.back().first_register;
  code = frames.back().function->code.data();
}

char* Thread::local_bytes(u64 address, u64 bytes) {
  const u64 number = window_of(address), offset = address & kWindowMask;
  if (number >= locals.size() || offset + bytes > locals[number].variable->size) {
    fault("out of bounds of a thread's local memory");
  }
  return stack.data() + locals[number].first_byte + offset;
}

char* Thread::reach(Space space, u64 address, u64 bytes, Access access, const void* stored) {
  if (address & (bytes - 1)) fault("a misaligned access of " + std::to_string(bytes) + " bytes");
  if (space == Space::kGeneric) space = Space(address >> kTagShift);
  switch (space) {
    case Space::kLocal: return local_bytes(address, bytes);
    case Space::kParam:
      return block->parameters->touch(u32(address) - window_address(0), bytes, access, stored,
                                      block->clock, index);
    case Space::kShared:
      return shared_region(*block, window_of(address))
          .touch(address & kWindowMask, bytes, access, stored, block->clock, index);
    default:
      if (block->traffic) block->traffic->record(*this, access, address, bytes);
      return global_region(address).touch(global_offset(address), bytes, access, stored,
                                          block->clock, index);
  }
}

void run_grid(Function& kernel, Dim grid, Dim size, u64 dynamic_bytes, std::vector<char> parameters,
              bool backwards, Traffic* traffic) {
  // The clock outlives a launch, as the stamps on global variables do.
  static Block& block = *new Block();
  static Thread* const threads = new Thread[kMostThreads]();

  kernel.module->prepare(kernel);
  Region parameter_space("the kernel's parameters", parameters.data(), parameters.size(), false);
  block.module = kernel.module, block.parameters = &parameter_space;
  block.dynamic_bytes = dynamic_bytes, block.traffic = traffic;
  Clock& clock = block.clock;
  clock.launch = ++clock.now, clock.fenced = false;

  const DefaultFloats floats;
  Scheduler scheduler(block, {threads, size.count()}, backwards);
  for (u64 k = 0; k < grid.count(); ++k) {
    const u64 index = scheduler.in_order(k, grid.count());
    block.shared.clear();
    clock.block = clock.barrier = ++clock.now;
    for (u32 t = 0; t < size.count(); ++t) {
      threads[t].index = t, threads[t].block = &block;
      start(threads[t], kernel, index, grid, size);
      if (traffic) traffic->start(threads[t]);
    }
    try {
      scheduler.run_block();
    } catch (const std::runtime_error& error) {
      const Thread& thread = *scheduler.current;
      fault(error.what() + (", at `" + std::string(thread.next[-1].name)) + "` in thread " +
            std::to_string(thread.index) + " of block " + std::to_string(index));
    }
  }
}

}  // namespace sim
