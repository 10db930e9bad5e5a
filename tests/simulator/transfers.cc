// Instructions that move bits: between registers, and to and from memory.
#include "thread.h"

namespace sim {
namespace {

void move(Thread& t, const Instruction& in) { t.set(in.operands[0], t.get(in.operands[1])); }

void pack(Thread& t, const Instruction& in) {
  const int parts = in.operands.size() - 1, width = in.type.bits / parts;
  u64 whole = 0;
  for (int k = 0; k < parts; ++k) {
    whole |= extended(t.get(in.operands[k + 1]), {'u', width}) << k * width;
  }
  t.set(in.operands[0], whole);
}

void unpack(Thread& t, const Instruction& in) {
  const int parts = in.operands.size() - 1, width = in.type.bits / parts;
  const u64 whole = t.get(in.operands.back());
  for (int k = 0; k < parts; ++k) t.set(in.operands[k], whole >> k * width);
}

void select(Thread& t, const Instruction& in) {
  t.set(in.operands[0], t.get(in.operands[t.holds(in.operands[3]) ? 1 : 2]));
}

void to_generic(Thread& t, const Instruction& in) {
  t.set(in.operands[0], t.get<u32>(in.operands[1]) | tag_of(in.space));
}

void from_generic(Thread& t, const Instruction& in) {
  t.set(in.operands[0], t.get<u32>(in.operands[1]));
}

void is_in_space(Thread& t, const Instruction& in) {
  t.set(in.operands[0], Space(t.get(in.operands[1]) >> kTagShift) == in.space);
}

// For both, the variant is the Access.
template <class T>
void load(Thread& t, const Instruction& in) {
  const size_t count = in.operands.size() - 1;
  const char* from =
      t.reach(in.space, t.get(in.operands[count]), count * sizeof(T), Access(in.variant));
  for (size_t k = 0; k < count; ++k) {
    T value;
    std::memcpy(&value, from + k * sizeof(T), sizeof(T));
    t.set(in.operands[k], value);
  }
}

template <class T>
void store(Thread& t, const Instruction& in) {
  const size_t count = in.operands.size() - 1, bytes = count * sizeof(T);
  T values[4];
  for (size_t k = 0; k < count; ++k) values[k] = t.get<T>(in.operands[k + 1]);
  char* to = t.reach(in.space, t.get(in.operands[0]), bytes, Access(in.variant), values);
  std::memcpy(to, values, bytes);
}

enum Update { kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange, kSwapIfEqual, kIncrement, kDecrement };

u64 updated(const Thread& t, const Instruction& in, u64 old) {
  const u64 x = extended(t.get(in.operands[2]), in.type);
  const bool less = in.type.kind == 's' ? i64(x) < i64(old) : x < old;
  switch (Update(in.variant)) {
    case kAdd:
      if (!in.type.is_float()) return old + x;
      return bits_of(real_of(old, in.type) + real_of(x, in.type), in.type);
    case kMin: return less ? x : old;
    case kMax: return less ? old : x;
    case kAnd: return old & x;
    case kOr: return old | x;
    case kXor: return old ^ x;
    case kExchange: return x;
    case kSwapIfEqual: return old == x ? t.get(in.operands[3]) : old;
    case kIncrement: return old >= x ? 0 : old + 1;
    default: return old == 0 || less ? x : old - 1;
  }
}

void update(Thread& t, const Instruction& in) {
  const int bytes = in.type.bits / 8;
  char* target = t.reach(in.space, t.get(in.operands[1]), bytes, Access::kAtomic);
  u64 old = 0;
  std::memcpy(&old, target, bytes);
  old = extended(old, in.type);
  const u64 next = updated(t, in, old);
  std::memcpy(target, &next, bytes);
  t.set(in.operands[0], old);
}

// Constant memory is global here.
Space take_space(Words& words) {
  if (words.take("const")) return Space::kGlobal;
  if (words.take("shared::cta")) return Space::kShared;
  if (words.take_any({"param::entry", "param::func"}) >= 0) return Space::kParam;
  return Space(words.take_any({"global", "shared", "local", "param"}) + 1);
}

Action decode_access(Words& words, Instruction& in, bool loads) {
  in.space = take_space(words);
  words.take("nc");
  words.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  const size_t count = size_t(1) << (words.take_any({"v2", "v4"}) + 1);
  if (in.operands.size() != count + 1) return nullptr;
  words.take("volatile");
  in.variant = int(loads ? Access::kLoad : Access::kStore);
  auto make = [&]<class T>(T) -> Action { return loads ? load<T> : store<T>; };
  if (in.type.bits != 8) return for_integer(in.type, make);
  return in.type.kind == 's' ? make(int8_t()) : make(uint8_t());
}

Action decode_update(Words& words, Instruction& in) {
  if (words.opcode == "red") in.operands.insert(in.operands.begin(), {kSink});
  in.space = take_space(words);
  words.take("relaxed"), words.take("noftz"), words.take_any({"cta", "gpu", "sys"});
  in.variant =
      words.take_any({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
  const bool known = in.type.is_float() ? in.variant == kAdd : in.variant >= 0;
  return known && in.type.count == 1 ? update : nullptr;
}

}  // namespace

Action decode_transfer(Words& words, Instruction& in) {
  const std::string_view opcode = words.opcode;
  if (opcode == "mov")
    return in.operands.size() == 2 ? move : in.starts_with_vector ? unpack : pack;
  if (opcode == "selp") return select;
  if (opcode == "ld" || opcode == "ldu") return decode_access(words, in, true);
  if (opcode == "st") return decode_access(words, in, false);
  if (opcode == "atom" || opcode == "red") return decode_update(words, in);
  if (opcode != "cvta" && opcode != "isspacep") return nullptr;
  in.space = take_space(words);
  if (opcode == "isspacep") return is_in_space;
  const bool leaves_generic = words.take("to");
  return in.space == Space::kGlobal ? move : leaves_generic ? from_generic : to_generic;
}

}  // namespace sim
