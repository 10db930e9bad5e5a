// A thread, and the block that it belongs to.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "program.h"

namespace sim {

class Traffic;

struct Dim {
  u32 x, y, z;

  u64 count() const { return u64(x) * y * z; }
};

// What the threads of the running block share.
struct Block {
  Clock clock;
  const Module* module;
  Region* parameters;
  Traffic* traffic;  // Null unless it is counted.
  u64 dynamic_bytes;
  std::map<u64, Region> shared;  // Each is made at its first use.

  // What the threads that have just met brought: the lanes of a warp, or all at a barrier.
  std::array<u64, kWarp> offers;
  u32 lanes_met, threads_met, true_votes;
};

struct Thread {
  enum State { kRunning, kAtWarpMeeting, kAtActiveMask, kAtBarrier, kDone };

  struct Frame {
    const Function* function;
    const Instruction* resume;  // In the caller.
    size_t first_register, first_local, first_byte;
  };
  struct Local {
    const Variable* variable;
    size_t first_byte;
  };

  // An operand's value. A register may hold anything above the bits of its type.
  template <class T = u64>
  T get(const Operand& operand) const {
    const u64 bits = registers[operand.reg] + operand.constant;
    if constexpr (std::is_floating_point_v<T>) {
      return std::bit_cast<T>(std::conditional_t<sizeof(T) == 4, u32, u64>(bits));
    } else {
      return T(bits);
    }
  }
  bool holds(const Operand& predicate) const { return (get(predicate) & 1) != predicate.negated; }

  template <class T>
  void set(const Operand& operand, T value) {
    if constexpr (std::is_floating_point_v<T>) {
      registers[operand.reg] = std::bit_cast<std::conditional_t<sizeof(T) == 4, u32, u64>>(value);
    } else {
      registers[operand.reg] = value;
    }
  }

  // The bytes at an address, if the thread may touch them now. `stored` is the value of a store.
  char* reach(Space, u64 address, u64 bytes, Access, const void* stored = nullptr);
  char* local_bytes(u64 address, u64 bytes);
  void enter(const Function& function);
  void leave();

  u64* registers;
  const Instruction *next, *code;
  State state;
  u32 index;
  Block* block;
  bool carry;
  u64 jumps;
  u64 offer;    // What it brings to a meeting.
  u32 members;  // The lanes that it waits for.

  std::vector<Frame> frames;
  std::vector<Local> locals;
  std::vector<u64> register_file;
  std::vector<char> stack;
};

// Calls `make` with a value of the C++ type for an integer type or a pattern of bits.
template <class Make>
Action for_integer(Type type, Make make) {
  const bool is_signed = type.kind == 's';
  switch (type.bits * type.count) {
    case 16: return is_signed ? make(int16_t()) : make(uint16_t());
    case 32: return is_signed ? make(int32_t()) : make(u32());
    case 64: return is_signed ? make(i64()) : make(u64());
    default: return nullptr;
  }
}

// The low bits of a value, with the sign of a signed type repeated above them.
inline u64 extended(u64 bits, Type type) {
  const int spare = 64 - type.bits * type.count;
  return type.kind == 's' ? u64(i64(bits << spare) >> spare) : bits << spare >> spare;
}

// The value of a float of any type, and the nearest such float in the current rounding mode.
double real_of(u64 bits, Type type);
u64 bits_of(double value, Type type);

// Finishes `setp`, given how its operands compare. The variant has a bit for each true outcome.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
bool decode_comparison(Words&, Instruction&);
void set_predicates(Thread&, const Instruction&, Outcome);

template <class T>
Outcome compare(T a, T b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

// Runs a kernel to its end, or faults. `backwards` reverses the order of blocks and threads.
void run_grid(Function& kernel, Dim grid, Dim block, u64 dynamic_bytes,
              std::vector<char> parameters, bool backwards, Traffic* traffic);

}  // namespace sim
