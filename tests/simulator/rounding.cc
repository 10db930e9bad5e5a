// Finds products that a GPU may round in one place and not in another.
//
// ptxas may make one FMA of a `mul` and an `add` or `sub` that name no rounding mode. That sum then
// has the exact product, and any other use the rounded one. So x*s - max(x*s) need not be 0 at the
// maximum, though it is here, where each instruction runs as written.
#include <set>

#include "program.h"

namespace sim {
namespace {

bool is_loose(const Instruction& in, std::string_view opcode) {
  Words words(in.name);
  return words.opcode == opcode && in.type.is_float() &&
         words.take_any({"rn", "rz", "rm", "rp"}) < 0;
}

// ptxas sees through a copy and a change of sign.
bool passes_on(const Instruction& in) {
  const std::string_view opcode = Words(in.name).opcode;
  return (opcode == "mov" || opcode == "neg") && in.operands.size() == 2;
}

using Readers = std::vector<std::vector<const Instruction*>>;  // For each register.

void add_uses(u32 reg, const Readers& readers, std::set<u32>& seen,
              std::vector<const Instruction*>& uses) {
  if (!seen.insert(reg).second) return;
  for (const Instruction* reader : readers[reg]) {
    if (passes_on(*reader)) {
      add_uses(reader->operands[0].reg, readers, seen, uses);
    } else {
      uses.push_back(reader);
    }
  }
}

void check(const Function& function, std::set<const Function*>& checked) {
  if (!checked.insert(&function).second) return;
  Readers readers(function.registers);
  for (const Instruction& in : function.code) {
    if (in.callee) check(*in.callee, checked);
    // The first operand is a result or an address.
    for (size_t k = 1; k < in.operands.size(); ++k) readers[in.operands[k].reg].push_back(&in);
  }
  for (const Instruction& product : function.code) {
    if (!is_loose(product, "mul")) continue;
    std::set<u32> seen;
    std::vector<const Instruction*> uses;
    add_uses(product.operands[0].reg, readers, seen, uses);
    if (uses.size() < 2) continue;
    for (const Instruction* use : uses) {
      if (!is_loose(*use, "add") && !is_loose(*use, "sub")) continue;
      fault("a product may get two roundings: in " + function.name + ", ptxas may fuse a `" +
            std::string(product.name) + "` that has another use into a `" + std::string(use->name) +
            "`. Compile with --fmad=false");
    }
  }
}

}  // namespace

void require_one_rounding(Function& kernel) {
  if (kernel.rounds_once) return;
  kernel.module->prepare(kernel);
  std::set<const Function*> checked;
  check(kernel, checked);
  kernel.rounds_once = true;
}

}  // namespace sim
