// jo::Sym, a number that writes down what is done to it. A generic body run on Sym leaves a text
// from which jax_ops/_core/recorded rebuilds the body in JAX. Recording happens on the host only.
//
// Later releases must read the text of libraries built today, so operations may be added but
// never changed. The first line is "jo-expression 1". Each later line is an operation and its
// operands, separated by spaces. These lines are numbered from 0, and the operands A and B are
// numbers of earlier lines.
//
//   input I           input number I
//   real I, imag I    a part of the complex input number I
//   const BITS        a double, as the 16 hexadecimal digits of its IEEE 754 bits
//   draw KIND         the next random draw
//   NAME A [B [C]]    the jo:: function of that name, or one of the operators
//                     neg add sub mul div eq ne lt le gt ge not and or xor
//   output A [B]      the next output: a number or a mask, or a real and an imaginary part
//   mixed 0           the body asked any() or all(), and was told that the lanes disagree
//   error WORDS       the recording failed for this reason
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "jax_ops/complex.h"
#include "jax_ops/config.h"

// Hidden, so that two libraries in one process share neither a tape nor the code that writes it.
#define JO_LOCAL __attribute__((visibility("hidden")))

namespace jo {
namespace detail {

// A line of a tape, or a constant, which belongs to no tape and is written down when it is used.
struct Term {
  static constexpr int no_line = -1;
  double constant;
  int line;
  unsigned tape;
};

inline constexpr int most_branches = 1000;

struct Recording {
  char* text;  // Null once memory has run out.
  size_t length, capacity;
  int lines, branches;
  const bool* agreeing;  // For each question of any() or all(), whether to say that lanes agree.
  unsigned id;
  Recording* outer;
};

JO_LOCAL inline thread_local Recording* current_recording = nullptr;
JO_LOCAL inline unsigned recordings_begun = 0;

// Appends the line "op operands".
JO_LOCAL __attribute__((noinline)) inline Term write_line(Recording& r, const char* op,
                                                          const char* operands) {
  while (r.text) {
    const size_t room = r.capacity - r.length;
    const size_t needed = snprintf(r.text + r.length, room, "%s %s\n", op, operands);
    if (needed < room) {
      r.length += needed;
      break;
    }
    char* grown = static_cast<char*>(realloc(r.text, r.capacity *= 2));
    if (!grown) free(r.text);
    r.text = grown;
  }
  return {0, r.lines++, r.id};
}

JO_LOCAL __attribute__((noinline)) inline Term write_operation(Recording* r, const char* op,
                                                               int count, const Term* terms) {
  if (!r) return {0, 0, 0};  // No tape has id 0, so a later use of this value is reported.
  char operands[48];
  int length = 0;
  for (int i = 0; i < count; ++i) {
    Term term = terms[i];
    if (term.line == Term::no_line) {
      unsigned long long bits;
      __builtin_memcpy(&bits, &term.constant, sizeof bits);
      char digits[17];
      snprintf(digits, sizeof digits, "%016llx", bits);
      term = write_line(*r, "const", digits);
    } else if (term.tape != r->id) {
      write_line(*r, "error", "it uses a value computed outside this call, such as a static one");
    }
    length += snprintf(operands + length, sizeof operands - length, i ? " %d" : "%d", term.line);
  }
  return write_line(*r, op, operands);
}

// nvcc compiles a JO_FN body for the device too, where it is never run on Sym.
JO_LOCAL JO_HOST_DEVICE __attribute__((noinline)) inline Term record(
    [[maybe_unused]] const char* op, [[maybe_unused]] int count, Term a, Term b = {}, Term c = {}) {
  const Term terms[] = {a, b, c};
#if defined(__CUDA_ARCH__)
  return terms[0];
#else
  return write_operation(current_recording, op, count, terms);
#endif
}

// Whether a mask's lanes are taken to disagree, when a body asks any() or all(). Saying so sends it
// down the path that is right for every input. A loop that runs until they agree has no recording.
JO_LOCAL JO_HOST_DEVICE inline bool assume_mixed_lanes() {
#if !defined(__CUDA_ARCH__)
  if (Recording* r = current_recording) {
    const int question = r->branches++;
    if (question < most_branches) {
      if (r->agreeing && r->agreeing[question]) return false;
      write_line(*r, "mixed", "0");
      return true;
    }
    if (question == most_branches) {
      write_line(*r, "error",
                 "it loops on any() or all(). Give the loop a fixed count, or put it in "
                 "jo::with_slopes");
    }
  }
#endif
  return false;
}

#define JO_SYM_OPERATOR(Result, Operand, symbol, name)        \
  friend JO_FN Result operator symbol(Operand a, Operand b) { \
    return Result(detail::record(name, 2, a.term, b.term));   \
  }

// The result of comparing Syms. It has no value yet, so it cannot steer an `if`: use jo::select.
struct SymMask {
  static constexpr int size = 1;

  Term term;

  JO_FN SymMask() : SymMask(false) {}
  JO_FN explicit SymMask(Term recorded) : term(recorded) {}
  template <class B, EnableIf<is_same<B, bool>> = 0>
  JO_FN SymMask(B constant)
      : term(record("ne", 2, {double(constant), Term::no_line, 0}, {0, Term::no_line, 0})) {}

  friend JO_FN SymMask operator!(SymMask a) { return SymMask(record("not", 1, a.term)); }
  friend JO_FN SymMask operator~(SymMask a) { return !a; }
  JO_SYM_OPERATOR(SymMask, SymMask, &, "and")
  JO_SYM_OPERATOR(SymMask, SymMask, &&, "and")
  JO_SYM_OPERATOR(SymMask, SymMask, |, "or")
  JO_SYM_OPERATOR(SymMask, SymMask, ||, "or")
  JO_SYM_OPERATOR(SymMask, SymMask, ^, "xor")
  JO_FN SymMask& operator&=(SymMask b) { return *this = *this & b; }
  JO_FN SymMask& operator|=(SymMask b) { return *this = *this | b; }
  JO_FN SymMask& operator^=(SymMask b) { return *this = *this ^ b; }

  JO_FN bool any() const { return assume_mixed_lanes(); }
  JO_FN bool all() const { return !assume_mixed_lanes(); }
};

}  // namespace detail

// One recording serves every dtype: constants are kept as doubles and rounded when it is run.
struct Sym {
  using Scalar = double;
  using Mask = detail::SymMask;
  static constexpr int size = 1;

  detail::Term term;

  JO_FN constexpr Sym() : Sym(0) {}
  JO_FN constexpr explicit Sym(detail::Term recorded) : term(recorded) {}
  template <class S, detail::EnableIf<detail::is_scalar<S>> = 0>
  JO_FN constexpr Sym(S constant) : term{double(constant), detail::Term::no_line, 0} {}

  friend JO_FN Sym operator+(Sym x) { return x; }
  friend JO_FN Sym operator-(Sym x) { return Sym(detail::record("neg", 1, x.term)); }
  JO_SYM_OPERATOR(Sym, Sym, +, "add")
  JO_SYM_OPERATOR(Sym, Sym, -, "sub")
  JO_SYM_OPERATOR(Sym, Sym, *, "mul")
  JO_SYM_OPERATOR(Sym, Sym, /, "div")
  JO_SYM_OPERATOR(Mask, Sym, ==, "eq")
  JO_SYM_OPERATOR(Mask, Sym, !=, "ne")
  JO_SYM_OPERATOR(Mask, Sym, <, "lt")
  JO_SYM_OPERATOR(Mask, Sym, <=, "le")
  JO_SYM_OPERATOR(Mask, Sym, >, "gt")
  JO_SYM_OPERATOR(Mask, Sym, >=, "ge")
  JO_FN Sym& operator+=(Sym b) { return *this = *this + b; }
  JO_FN Sym& operator-=(Sym b) { return *this = *this - b; }
  JO_FN Sym& operator*=(Sym b) { return *this = *this * b; }
  JO_FN Sym& operator/=(Sym b) { return *this = *this / b; }
};
#undef JO_SYM_OPERATOR

// Records what its thread does to Syms for as long as it lives. Keep it on the stack: the newest
// tape of a thread is the one that records.
class Tape {
 public:
  JO_LOCAL explicit Tape(const bool* agreeing = nullptr) {
    constexpr size_t capacity = 1024;
    const unsigned id = __atomic_add_fetch(&detail::recordings_begun, 1, __ATOMIC_RELAXED);
    char* text = static_cast<char*>(malloc(capacity));
    recording_ = {text, 0, capacity, -1, 0, agreeing, id, detail::current_recording};
    detail::write_line(recording_, "jo-expression", "1");
    detail::current_recording = &recording_;
  }
  JO_LOCAL ~Tape() {
    detail::current_recording = recording_.outer;
    free(recording_.text);
  }
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  JO_LOCAL Sym input(int i) { return leaf("input", i); }
  JO_LOCAL Complex<Sym> complex_input(int i) { return {leaf("real", i), leaf("imag", i)}; }
  // The next random draw, a constant for differentiation. `kind` is one word, such as "uniform".
  JO_LOCAL Sym draw(const char* kind) { return Sym(detail::write_line(recording_, "draw", kind)); }

  JO_LOCAL void output(Sym y) { detail::write_operation(&recording_, "output", 1, &y.term); }
  JO_LOCAL void output(Sym::Mask y) { detail::write_operation(&recording_, "output", 1, &y.term); }
  template <class S, detail::EnableIf<detail::is_scalar<S>> = 0>
  JO_LOCAL void output(S y) {
    output(Sym(y));
  }
  JO_LOCAL void output(const Complex<Sym>& y) {
    const detail::Term parts[] = {y.re.term, y.im.term};
    detail::write_operation(&recording_, "output", 2, parts);
  }

  // How often the body has asked any() or all().
  JO_LOCAL int branches() const { return recording_.branches; }

  // Valid until the next operation on this tape, or its end.
  JO_LOCAL const char* text() const {
    return recording_.text ? recording_.text : "jo-expression 1\nerror out of memory\n";
  }

 private:
  JO_LOCAL Sym leaf(const char* op, int i) {
    char digits[12];
    snprintf(digits, sizeof digits, "%d", i);
    return Sym(detail::write_line(recording_, op, digits));
  }

  detail::Recording recording_;
};
#undef JO_LOCAL

namespace detail {

// Sym, if the types are Sym and numbers and not numbers alone. Otherwise the overload drops out.
template <class... Ts>
using SymOf = EnableIf<is_any<Sym, Ts...> && ((is_same<Ts, Sym> || is_scalar<Ts>) && ...), Sym>;

}  // namespace detail

#define JO_SYM_UNARY(Result, name)                   \
  template <class X, class = detail::SymOf<X>>       \
  JO_FN Result name(const X& x) {                    \
    return Result(detail::record(#name, 1, x.term)); \
  }
#define JO_SYM_BINARY(name)                                         \
  template <class A, class B>                                       \
  JO_FN detail::SymOf<A, B> name(const A& a, const B& b) {          \
    return Sym(detail::record(#name, 2, Sym(a).term, Sym(b).term)); \
  }
JO_SYM_UNARY(Sym, value_of)
JO_SYM_UNARY(Sym, abs)
JO_SYM_UNARY(Sym, sign)
JO_SYM_UNARY(Sym, floor)
JO_SYM_UNARY(Sym, ceil)
JO_SYM_UNARY(Sym, trunc)
JO_SYM_UNARY(Sym, round)
JO_SYM_UNARY(Sym, sqrt)
JO_SYM_UNARY(Sym, rsqrt)
JO_SYM_UNARY(Sym, cbrt)
JO_SYM_UNARY(Sym, exp)
JO_SYM_UNARY(Sym, exp2)
JO_SYM_UNARY(Sym, expm1)
JO_SYM_UNARY(Sym, log)
JO_SYM_UNARY(Sym, log2)
JO_SYM_UNARY(Sym, log10)
JO_SYM_UNARY(Sym, log1p)
JO_SYM_UNARY(Sym, sin)
JO_SYM_UNARY(Sym, cos)
JO_SYM_UNARY(Sym, tan)
JO_SYM_UNARY(Sym, asin)
JO_SYM_UNARY(Sym, acos)
JO_SYM_UNARY(Sym, atan)
JO_SYM_UNARY(Sym, sinh)
JO_SYM_UNARY(Sym, cosh)
JO_SYM_UNARY(Sym, tanh)
JO_SYM_UNARY(Sym, asinh)
JO_SYM_UNARY(Sym, acosh)
JO_SYM_UNARY(Sym, atanh)
JO_SYM_UNARY(Sym, erf)
JO_SYM_UNARY(Sym, erfc)
JO_SYM_UNARY(Sym, erfinv)
JO_SYM_UNARY(Sym, lgamma)
JO_SYM_UNARY(Sym, digamma)
JO_SYM_UNARY(Sym, i0e)
JO_SYM_UNARY(Sym, i1e)
JO_SYM_UNARY(Sym, sigmoid)
JO_SYM_UNARY(Sym, softplus)
JO_SYM_UNARY(Sym::Mask, isnan)
JO_SYM_UNARY(Sym::Mask, isinf)
JO_SYM_UNARY(Sym::Mask, isfinite)
JO_SYM_UNARY(Sym::Mask, signbit)
JO_SYM_BINARY(min)
JO_SYM_BINARY(max)
JO_SYM_BINARY(copysign)
JO_SYM_BINARY(hypot)
JO_SYM_BINARY(pow)
JO_SYM_BINARY(atan2)
JO_SYM_BINARY(fmod)
JO_SYM_BINARY(polygamma)
JO_SYM_BINARY(zeta)
#undef JO_SYM_UNARY
#undef JO_SYM_BINARY

template <class X, class = detail::SymOf<X>>
JO_FN Sym exp_nonpositive(const X& x) {
  return exp(x);
}

// What jo::with_slopes gives, since its function need not run on a Sym.
template <class... Xs>
JO_FN Sym unrecorded(const Xs&...) {
#if !defined(__CUDA_ARCH__)
  if (detail::Recording* r = detail::current_recording) {
    return Sym(detail::write_line(*r, "error", "jo::with_slopes gives it first derivatives only"));
  }
#endif
  return Sym();
}

JO_FN bool any(Sym::Mask mask) { return mask.any(); }
JO_FN bool all(Sym::Mask mask) { return mask.all(); }

template <class A, class B>
JO_FN detail::SymOf<Sym, A, B> select(Sym::Mask mask, const A& a, const B& b) {
  return Sym(detail::record("select", 3, mask.term, Sym(a).term, Sym(b).term));
}

template <class A, class B>
JO_FN detail::SymOf<A, B> select(bool condition, const A& a, const B& b) {
  return condition ? Sym(a) : Sym(b);
}

template <class A, class B, class C>
JO_FN detail::SymOf<A, B, C> clamp(const A& x, const B& low, const C& high) {
  return jo::min(jo::max(Sym(x), low), high);
}

template <class A, class B, class C>
JO_FN detail::SymOf<A, B, C> fma(const A& a, const B& b, const C& c) {
  return Sym(a) * b + c;
}

}  // namespace jo
