// A module of PTX, in the form that threads run.
#pragma once

#include <map>
#include <string_view>

#include "memory.h"

namespace sim {

struct Thread;
struct Function;
struct Instruction;
using Action = void (*)(Thread&, const Instruction&);

// The registers that every function has before its own.
enum Register : u32 {
  kZero,
  kSink,   // `_`, and a result that the text leaves out.
  kFrame,  // What the addresses of the function's local variables are relative to.
  kTid,
  kNtid = kTid + 3,
  kCtaid = kNtid + 3,
  kNctaid = kCtaid + 3,
  kLaneId = kNctaid + 3,
  kWarpId,
  kFirstDeclared,
};

// Its value is a register's plus a constant, which covers immediates, symbols and addresses too.
struct Operand {
  u32 reg = kZero;
  bool negated = false;  // `!p`
  u64 constant = 0;
};

// kind is one of PTX's b, u, s and f, or p for pred, h for f16 and g for bf16.
struct Type {
  char kind = 0;
  int bits = 0, count = 1;  // f16x2 has a count of 2.

  bool is_float() const { return kind == 'f' || is_half(); }
  bool is_half() const { return kind == 'h' || kind == 'g'; }
};

struct Instruction {
  Action run = nullptr;
  Operand guard{kZero, true};
  std::vector<Operand> operands;  // With those in braces and brackets laid out flat.
  Action inner = nullptr;         // What `run` wraps, or what follows a wait.
  Type type, source;
  Space space = Space::kGeneric;
  int variant = 0;  // A comparison, a shuffle's mode or the like.
  int rounding = 0;
  bool flushes = false, saturates = false, starts_with_vector = false;
  bool starts_loop = false;
  int loops_around = 0;
  Function* callee = nullptr;
  std::string_view name;
};

struct Variable {
  std::string name;
  u64 offset = 0, size = 0;
};

struct Module;

struct Function {
  Module* module;
  std::string name;
  bool is_kernel = false;
  std::vector<Variable> results, parameters;
  u64 parameter_bytes = 0;
  u64 most_threads = kMostThreads, most_dynamic_bytes = 48 << 10;
  size_t body = 0;  // The token that opens it, or 0 if the module only declares the function.

  // These are set by `prepare`. The first local variable holds all that is `.param`.
  std::vector<Instruction> code;
  std::vector<Variable> locals;
  u32 registers = kFirstDeclared;
  u64 local_bytes = 0;

  bool is_loaded = false;
  bool rounds_once = false;  // It has passed the check below.
};

// Faults if ptxas could give one product two values.
void require_one_rounding(Function& kernel);

struct Symbol {
  Operand address;
  Space space = Space::kGeneric;  // Stays so for a register.
  u64 size = 0;
};

struct Module {
  // Reads the variables and the functions' headers.
  explicit Module(std::string ptx);
  // Decodes a function and all that it calls, unless that is done. Faults at what it does not know.
  void prepare(Function& function);

  const std::string text;
  int cuda = 0, arch = 0;  // What it needs, as a Machine has them.
  std::vector<std::string_view> tokens;
  std::map<std::string, Function, std::less<>> functions;
  std::map<std::string, Symbol, std::less<>> symbols;
  std::vector<Variable> shared{{"dynamic shared memory"}};
};

// An instruction's name, split at its dots. Decoding must take every word.
class Words {
 public:
  explicit Words(std::string_view name);

  bool take(std::string_view word);
  // Takes one of the choices, and returns its place among them, or else -1.
  int take_any(std::initializer_list<std::string_view> choices);
  bool all_taken() const { return rest_.empty(); }

  std::string_view opcode;
  Type type, source;

 private:
  std::vector<std::string_view> rest_;
};

Type type_named(std::string_view word);

// Each family of instructions. It returns null for an instruction of another, or an unknown one.
Action decode_transfer(Words&, Instruction&);
Action decode_control(Words&, Instruction&);
Action decode_float(Words&, Instruction&);
Action decode_integer(Words&, Instruction&);

}  // namespace sim
