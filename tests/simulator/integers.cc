// Instructions on integers, patterns of bits and predicates.
#include <algorithm>
#include <limits>

#include "thread.h"

namespace sim {
namespace {

using u128 = unsigned __int128;

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

// Sets the first operand to F of the next ones: as many as F takes, each as a T.
template <class T, class F>
void on_integers(Thread& t, const Instruction& in) {
  const Operand* x = in.operands.data();
  if constexpr (std::is_invocable_v<F, T>) {
    t.set(x[0], F()(t.get<T>(x[1])));
  } else if constexpr (std::is_invocable_v<F, T, T>) {
    t.set(x[0], F()(t.get<T>(x[1]), t.get<T>(x[2])));
  } else if constexpr (std::is_invocable_v<F, T, T, u64>) {
    t.set(x[0], F()(t.get<T>(x[1]), t.get<T>(x[2]), t.get(x[3])));
  } else {
    t.set(x[0], F()(t.get<T>(x[1]), t.get<T>(x[2]), t.get(x[3]), t.get(x[4])));
  }
}

template <class F>
Action by_type(Type type, F) {
  return for_integer(type, []<class T>(T) -> Action { return on_integers<T, F>; });
}

// For an operation whose low bits depend on neither the width nor the sign.
template <class F>
Action for_any_type(F) {
  return on_integers<u64, F>;
}

template <class T>
u64 high_product(T a, T b) {
  return u128(a) * u128(b) >> kBits<T>;
}

template <class T>
std::make_unsigned_t<T> plain_bits(T a) {
  return a;
}

u64 low_bits(u64 count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(0); }

// Dividing by zero does not fault on a GPU, and compilers divide before they know the need.
template <class T>
u64 quotient(T a, T b) {
  return b == 0 ? ~u64(0) : std::is_signed_v<T> && b == T(-1) ? -u64(a) : u64(a / b);
}

template <class T>
u64 extract_field(T a, u32 first, u32 length) {
  if (length == 0) return 0;
  const u64 shifted = first < kBits<T> ? u64(a >> first) : a < 0 ? ~u64(0) : 0;
  return extended(shifted, {std::is_signed_v<T> ? 's' : 'u', int(std::min(length, 64u))});
}

// Each of four nibbles picks one of eight bytes, or with its top bit that byte's sign.
u32 permute_bytes(u32 low, u32 high, u64 choices) {
  u32 result = 0;
  for (int k = 0; k < 4; ++k, choices >>= 4) {
    const int8_t byte = (u64(high) << 32 | low) >> 8 * (choices & 7);
    result |= u32(uint8_t(choices & 8 ? byte >> 7 : byte)) << 8 * k;
  }
  return result;
}

template <class T>
void shift(Thread& t, const Instruction& in) {
  const T a = t.get<T>(in.operands[1]);
  const u32 count = t.get<u32>(in.operands[2]);
  const bool left = in.variant;
  if (count >= kBits<T>) return t.set(in.operands[0], !left && a < 0 ? -1 : 0);
  t.set(in.operands[0], left ? u64(a) << count : u64(a >> count));
}

void funnel_shift(Thread& t, const Instruction& in) {
  const u64 both = t.get(in.operands[2]) << 32 | t.get<u32>(in.operands[1]);
  const u32 asked = t.get<u32>(in.operands[3]);
  const u32 count = in.saturates ? std::min(asked, 32u) : asked % 32;
  t.set(in.operands[0], in.variant ? both << count >> 32 : both >> count);
}

void look_up_bits(Thread& t, const Instruction& in) {
  const u64 a = t.get(in.operands[1]), b = t.get(in.operands[2]), c = t.get(in.operands[3]);
  u64 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (t.get(in.operands[4]) >> row & 1) {
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
  }
  t.set(in.operands[0], result);
}

enum Carrying {
  kCarriesIn = 1,
  kCarriesOut = 2,
  kSubtracts = 4,
  kLowProduct = 8,
  kHighProduct = 16
};

template <class T>
void add_with_carry(Thread& t, const Instruction& in) {
  const T a = t.get<T>(in.operands[1]), b = t.get<T>(in.operands[2]);
  const T first = in.variant & kLowProduct    ? T(u64(a) * u64(b))
                  : in.variant & kHighProduct ? T(high_product(a, b))
                                              : a;
  const u128 second =
      u128(plain_bits(t.get<T>(in.operands.back()))) + (in.variant & kCarriesIn && t.carry);
  const u128 total = plain_bits(first) + (in.variant & kSubtracts ? -second : second);
  if (in.variant & kCarriesOut) t.carry = total >> kBits<T> & 1;
  t.set(in.operands[0], u64(total));
}

template <class T>
void compare_integers(Thread& t, const Instruction& in) {
  set_predicates(t, in, compare(t.get<T>(in.operands[2]), t.get<T>(in.operands[3])));
}

void convert_integer(Thread& t, const Instruction& in) {
  t.set(in.operands[0], extended(extended(t.get(in.operands[1]), in.source), in.type));
}

Action decode_carrying(Words& words, Instruction& in, bool carries_out) {
  const int half = words.take_any({"lo", "hi"});
  in.variant = words.opcode.ends_with('c') * kCarriesIn | carries_out * kCarriesOut |
               words.opcode.starts_with("sub") * kSubtracts | (half == 0) * kLowProduct |
               (half == 1) * kHighProduct;
  return for_integer(in.type, []<class T>(T) -> Action { return add_with_carry<T>; });
}

Action decode_product(Words& words, Type type) {
  const bool adds = words.opcode == "mad";
  if (words.take("hi")) {
    if (adds) return by_type(type, [](auto a, auto b, u64 c) { return high_product(a, b) + c; });
    return by_type(type, [](auto a, auto b) { return high_product(a, b); });
  }
  if (words.take_any({"lo", "wide"}) < 0) return nullptr;
  if (adds) return by_type(type, [](auto a, auto b, u64 c) { return u64(a) * u64(b) + c; });
  return by_type(type, [](auto a, auto b) { return u64(a) * u64(b); });
}

Action decode_arithmetic(Words& words, Instruction& in) {
  const std::string_view op = words.opcode;
  const Type type = in.type;
  const bool carries_out = words.take("cc");
  if (carries_out || op == "addc" || op == "subc" || op == "madc") {
    return decode_carrying(words, in, carries_out);
  }
  if (op == "add") return for_any_type([](u64 a, u64 b) { return a + b; });
  if (op == "sub") return for_any_type([](u64 a, u64 b) { return a - b; });
  if (op == "neg") return for_any_type([](u64 a) { return -a; });
  if (op == "mul" || op == "mad") return decode_product(words, type);
  if (op == "div") return by_type(type, [](auto a, auto b) { return quotient(a, b); });
  if (op == "rem") return by_type(type, [](auto a, auto b) { return a - quotient(a, b) * b; });
  if (op == "abs") return by_type(type, [](auto a) { return a < 0 ? -u64(a) : u64(a); });
  if (op == "min") return by_type(type, [](auto a, auto b) { return std::min(a, b); });
  if (op == "max") return by_type(type, [](auto a, auto b) { return std::max(a, b); });
  if (op == "cvt") return convert_integer;
  if (op == "setp" && decode_comparison(words, in)) {
    return for_integer(type, []<class T>(T) -> Action { return compare_integers<T>; });
  }
  return nullptr;
}

Action decode_bitwise(Words& words, Instruction& in) {
  const std::string_view op = words.opcode;
  const Type type = in.type;
  if (op == "and") return for_any_type([](u64 a, u64 b) { return a & b; });
  if (op == "or") return for_any_type([](u64 a, u64 b) { return a | b; });
  if (op == "xor") return for_any_type([](u64 a, u64 b) { return a ^ b; });
  if (op == "not") return for_any_type([](u64 a) { return ~a; });
  if (op == "lop3") return look_up_bits;
  if (op == "prmt") {
    return for_any_type([](u64 a, u64 b, u64 c) { return permute_bytes(a, b, c); });
  }
  if (op == "shl" || op == "shr") {
    in.variant = op == "shl";
    return for_integer(type, []<class T>(T) -> Action { return shift<T>; });
  }
  if (op == "shf") {
    in.variant = words.take_any({"r", "l"});
    in.saturates = words.take_any({"wrap", "clamp"}) == 1;
    return funnel_shift;
  }
  if (op == "popc") return by_type(type, [](auto a) { return std::popcount(plain_bits(a)); });
  if (op == "clz") return by_type(type, [](auto a) { return std::countl_zero(plain_bits(a)); });
  if (op == "bfind" && type.kind == 'u') {
    if (!words.take("shiftamt")) {
      return by_type(type, [](auto a) { return int(std::bit_width(plain_bits(a))) - 1; });
    }
    return by_type(type, [](auto a) { return a ? std::countl_zero(plain_bits(a)) : -1; });
  }
  if (op == "brev") {
    return by_type(type, []<class T>(T a) {
      u64 reversed = 0;
      for (u32 k = 0; k < kBits<T>; ++k) reversed = reversed << 1 | (a >> k & 1);
      return reversed;
    });
  }
  if (op == "bfe") {
    return by_type(type, [](auto a, auto first, u64 length) {
      return extract_field(a, first & 255, length & 255);
    });
  }
  if (op == "bfi") {
    return for_any_type([](u64 field, u64 into, u64 first, u64 length) {
      if ((first &= 255) >= 64) return into;
      const u64 mask = low_bits(length & 255) << first;
      return (into & ~mask) | (field << first & mask);
    });
  }
  return nullptr;
}

// Above the outcomes in the variant of a `setp`: how it joins a third operand.
enum Joining { kJoinsByAnd = 16, kJoinsByOr = 32, kJoinsByXor = 64 };

}  // namespace

bool decode_comparison(Words& words, Instruction& in) {
  // Each list is in the order of the sets of outcomes.
  int outcomes = 1 + words.take_any({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                                     "leu", "gtu", "neu", "geu"});
  if (!outcomes) outcomes = 1 + words.take_any({"lo", "eq", "ls", "hi", "ne", "hs"});
  const int joining = words.take_any({"and", "or", "xor"});
  in.variant = outcomes | (joining < 0 ? 0 : kJoinsByAnd << joining);
  return outcomes;
}

void set_predicates(Thread& t, const Instruction& in, Outcome outcome) {
  auto joined = [&](bool value) {
    if (in.variant < kJoinsByAnd) return value;
    const bool other = t.holds(in.operands[4]);
    if (in.variant & kJoinsByAnd) return value && other;
    return in.variant & kJoinsByOr ? value || other : value != other;
  };
  const bool first = joined(in.variant & outcome), second = joined(!(in.variant & outcome));
  t.set(in.operands[0], first);
  t.set(in.operands[1], second);
}

Action decode_integer(Words& words, Instruction& in) {
  if (in.type.is_float() || in.source.is_float()) return nullptr;
  const Action action = decode_bitwise(words, in);
  return action ? action : decode_arithmetic(words, in);
}

}  // namespace sim
