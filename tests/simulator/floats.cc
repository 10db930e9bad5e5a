// Instructions on floats, and conversions to and from them. An `.approx` one is exact here.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "thread.h"

namespace sim {
namespace {

struct HalfFormat {
  explicit HalfFormat(Type type) : fraction(type.kind == 'h' ? 10 : 7) {}

  int fraction;  // Its number of bits.
  int bias = (1 << (14 - fraction)) - 1;
  u32 infinity = (2 * bias + 1) << fraction;
};

double widen_half(u32 bits, HalfFormat format) {
  const u32 magnitude = bits & 0x7fff;
  const int exponent = std::max<int>(magnitude >> format.fraction, 1);
  const u32 digits = magnitude - ((exponent - 1) << format.fraction);
  double value = std::ldexp(digits, exponent - format.bias - format.fraction);
  if (magnitude >= format.infinity) value = magnitude == format.infinity ? INFINITY : NAN;
  return bits & 0x8000 ? -value : value;
}

u32 narrow_to_half(double value, HalfFormat format) {
  if (std::isnan(value)) return 0x7fff;
  const u32 sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | format.infinity;
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  // Digits that round up to a power of two carry into the exponent.
  const u32 digits = std::fabs(std::nearbyint(std::ldexp(value, format.fraction - exponent)));
  const u32 magnitude = ((exponent + format.bias - 1) << format.fraction) + digits;
  const int mode = fegetround();
  const bool overflows = mode == FE_TONEAREST || mode == (sign ? FE_DOWNWARD : FE_UPWARD);
  return sign | std::min(magnitude, format.infinity - !overflows);
}

template <class T>
T flushed(T x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(T(0), x) : x;
}

double flushed(double x, Type type) {
  const double least = type.bits == 64 ? 0x1p-1022 : type.kind == 'h' ? 0x1p-14 : 0x1p-126;
  return std::fabs(x) < least ? std::copysign(0.0, x) : x;
}

template <class T>
T saturated(T x) {
  return x > 0 ? std::min(x, T(1)) : 0;
}

// F of as many of the operands after the first as it takes.
template <class F, class Read>
auto evaluate(Read read) {
  if constexpr (std::is_invocable_v<F, float>) {
    return F()(read(1));
  } else if constexpr (std::is_invocable_v<F, float, float>) {
    return F()(read(1), read(2));
  } else {
    return F()(read(1), read(2), read(3));
  }
}

template <class T, class F>
void on_floats(Thread& t, const Instruction& in) {
  T y = evaluate<F>([&](int k) {
    const T x = t.get<T>(in.operands[k]);
    return in.flushes ? flushed(x) : x;
  });
  if (in.flushes) y = flushed(y);
  t.set(in.operands[0], in.saturates ? saturated(y) : y);
}

double read_real(u64 bits, Type type, bool flushes) {
  return flushes ? flushed(real_of(bits, type), type) : real_of(bits, type);
}

u64 result_bits(double y, const Instruction& in, bool flushes) {
  if (in.saturates) y = saturated(y);
  const u64 bits = bits_of(y, in.type);
  return flushes ? bits_of(read_real(bits, in.type, true), in.type) : bits;
}

template <class F>
void on_halves(Thread& t, const Instruction& in) {
  u64 both = 0;
  for (int shift = 0; shift < 16 * in.type.count; shift += 16) {
    const double y = evaluate<F>(
        [&](int k) { return read_real(t.get(in.operands[k]) >> shift, in.type, in.flushes); });
    both |= result_bits(y, in, in.flushes) << shift;
  }
  t.set(in.operands[0], both);
}

template <class F>
Action by_precision(Type type, F) {
  return type.is_half()    ? on_halves<F>
         : type.bits == 32 ? on_floats<float, F>
                           : on_floats<double, F>;
}

// Of two zeros the negative one is the smaller, and a NaN loses to a number.
template <class T>
T smaller(T a, T b) {
  return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? a : b;
}

template <class T>
T larger(T a, T b) {
  return -smaller(-a, -b);
}

void compare_floats(Thread& t, const Instruction& in) {
  auto read = [&](int k) { return read_real(t.get(in.operands[k]), in.type, in.flushes); };
  set_predicates(t, in, compare(read(2), read(3)));
}

void classify(Thread& t, const Instruction& in) {
  const double x = real_of(t.get(in.operands[1]), in.type);
  const bool subnormal = flushed(x, in.type) != x && !std::isnan(x);
  const bool answers[] = {std::isfinite(x), std::isinf(x), !std::isnan(x),
                          std::isnan(x),    subnormal,     std::isfinite(x) && !subnormal};
  t.set(in.operands[0], answers[in.variant]);
}

// Values out of range are clamped. A NaN gives 0, or the top bit alone where a type has 64 bits.
u64 to_integer(double whole, Type type, Type source) {
  if (std::isnan(whole)) {
    return type.bits == 64 || source.bits == 64 ? extended(u64(1) << (type.bits - 1), type) : 0;
  }
  const bool is_signed = type.kind == 's';
  const double end = std::ldexp(1, type.bits - is_signed);
  if (whole >= end) return ~u64(0) >> (64 - type.bits + is_signed);
  return is_signed ? u64(i64(std::max(whole, -end))) : u64(std::max(whole, 0.0));
}

// The variant says whether it rounds to a whole number. Of two sources, the first goes on top.
void convert_float(Thread& t, const Instruction& in) {
  auto is_single = [](Type type) { return type.kind == 'f' && type.bits == 32; };
  u64 result = 0;
  for (int k = 1; k <= in.type.count; ++k) {
    double x = read_real(t.get(in.operands[k]), in.source, in.flushes && is_single(in.source));
    if (in.variant) x = std::nearbyint(x);
    result =
        result << 16 | (in.type.is_float() ? result_bits(x, in, in.flushes && is_single(in.type))
                                           : to_integer(x, in.type, in.source));
  }
  t.set(in.operands[0], result);
}

// A long double holds any integer, so there is one rounding.
void convert_to_float(Thread& t, const Instruction& in) {
  const u64 bits = extended(t.get(in.operands[1]), in.source);
  const auto x = in.source.kind == 's' ? static_cast<long double>(i64(bits)) : bits;
  t.set(in.operands[0], result_bits(in.type.bits == 32 ? double(float(x)) : double(x), in, false));
}

void with_rounding(Thread& t, const Instruction& in) {
  fesetround(in.rounding);
  in.inner(t, in);
  fesetround(FE_TONEAREST);
}

Action decode_operation(Words& words, Instruction& in) {
  const std::string_view op = words.opcode;
  const Type type = in.type;
  if (op == "cvt") return in.source.is_float() ? convert_float : convert_to_float;
  if (op == "setp")
    return type.count == 1 && decode_comparison(words, in) ? compare_floats : nullptr;
  if (op == "testp") {
    in.variant =
        words.take_any({"finite", "infinite", "number", "notanumber", "subnormal", "normal"});
    return classify;
  }
  if (op == "add") return by_precision(type, [](auto a, auto b) { return a + b; });
  if (op == "sub") return by_precision(type, [](auto a, auto b) { return a - b; });
  if (op == "mul") return by_precision(type, [](auto a, auto b) { return a * b; });
  if (op == "div") return by_precision(type, [](auto a, auto b) { return a / b; });
  if (op == "fma" || op == "mad") {
    return by_precision(type, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  }
  if (op == "neg") return by_precision(type, [](auto a) { return -a; });
  if (op == "abs") return by_precision(type, [](auto a) { return std::fabs(a); });
  if (op == "copysign")
    return by_precision(type, [](auto a, auto b) { return std::copysign(b, a); });
  if (op == "min" && words.take("NaN")) {
    return by_precision(type,
                        [](auto a, auto b) { return a != a || b != b ? NAN : smaller(a, b); });
  }
  if (op == "max" && words.take("NaN")) {
    return by_precision(type, [](auto a, auto b) { return a != a || b != b ? NAN : larger(a, b); });
  }
  if (op == "min") return by_precision(type, [](auto a, auto b) { return smaller(a, b); });
  if (op == "max") return by_precision(type, [](auto a, auto b) { return larger(a, b); });
  if (op == "rcp") return by_precision(type, [](auto a) { return 1 / a; });
  if (op == "sqrt") return by_precision(type, [](auto a) { return std::sqrt(a); });
  if (op == "rsqrt") return by_precision(type, [](auto a) { return 1 / std::sqrt(double(a)); });
  if (op == "ex2") return by_precision(type, [](auto a) { return std::exp2(a); });
  if (op == "lg2") return by_precision(type, [](auto a) { return std::log2(a); });
  if (op == "sin") return by_precision(type, [](auto a) { return std::sin(a); });
  if (op == "cos") return by_precision(type, [](auto a) { return std::cos(a); });
  if (op == "tanh") return by_precision(type, [](auto a) { return std::tanh(a); });
  return nullptr;
}

}  // namespace

double real_of(u64 bits, Type type) {
  if (type.is_half()) return widen_half(bits, HalfFormat(type));
  return type.bits == 32 ? std::bit_cast<float>(u32(bits)) : std::bit_cast<double>(bits);
}

u64 bits_of(double value, Type type) {
  if (type.is_half()) return narrow_to_half(value, HalfFormat(type));
  return type.bits == 32 ? std::bit_cast<u32>(float(value)) : std::bit_cast<u64>(value);
}

Action decode_float(Words& words, Instruction& in) {
  if (!in.type.is_float() && !in.source.is_float()) return nullptr;
  words.take_any({"approx", "full"});
  in.flushes = words.take("ftz"), in.saturates = words.take("sat");
  const int to_whole = words.take_any({"rni", "rzi", "rmi", "rpi"});
  const int mode = std::max(to_whole, words.take_any({"rn", "rz", "rm", "rp"}));
  in.variant = to_whole >= 0;
  in.inner = decode_operation(words, in);
  if (!in.inner || mode <= 0) return in.inner;
  in.rounding = std::array{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[mode];
  return with_rounding;
}

}  // namespace sim
