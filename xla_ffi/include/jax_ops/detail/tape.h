// What the numbers of an `.autodiff()` body write down as it runs: the tape of reverse mode, and
// whether a comparison may have hidden a dependence. bridge/autodiff.cc reads both.
#pragma once

#include "../abi.h"
#include "../check.h"
#include "../math.h"

namespace jo::detail {

// Two numbers are close if they differ by less than this, absolutely or relatively.
inline constexpr double close_gap = 0x1p-10;

#if !defined(__CUDACC_RTC__)
#pragma GCC visibility push(hidden)

// Declared const, so that a kernel looks the address up once.
__attribute__((const, noinline)) inline JoTape& tape() {
  static thread_local JoTape mine;
  return mine;
}

// Counts the nodes that threads with no tape were asked to write.
inline unsigned stray_nodes = 0;

__attribute__((noinline, cold)) inline bool make_room(JoTape& tape, bool varies) {
  if (tape.grow) return tape.grow(&tape) == 0;
  __atomic_add_fetch(&stray_nodes, varies, __ATOMIC_RELAXED);
  return false;
}

// Returns the id of a number with these slopes by the numbers a and b.
template <class V>
JO_INLINE uint32_t write_node(const V& slope_a, const V& slope_b, uint32_t a, uint32_t b) {
  struct Node {
    V slope_a, slope_b;
    uint32_t a, b;
  };
  JoTape& t = tape();
  if (__builtin_expect(t.next >= t.capacity, 0) && !make_room(t, a | b)) return 0;
  // The node of a constant is written too, and then overwritten. That is cheaper than a branch.
  const int64_t id = t.next;
  const bool varies = a | b;
  static_cast<Node*>(t.nodes)[id] = {slope_a, slope_b, a, b};
  t.next = id + varies;
  return varies ? uint32_t(id) : 0;
}

// A tie between two ways to go on is a kink, where either derivative will do. Three kinds of close
// comparison are not: a test of equality that holds, a test against a small tolerance, and the
// steps of a bisection, which come closer and closer.
__attribute__((noinline)) inline void note_close(double a, double b, bool a_varies, bool b_varies,
                                                 bool of_equality) {
  JoTape& t = tape();
  const double gap = abs(a - b), size = max(abs(a), abs(b));
  const bool tests_sign = (!a_varies && a == 0) || (!b_varies && b == 0) || size == 0;
  const bool closer = gap > 0 && gap <= close_gap / 8 * (tests_sign ? 1 : size);
  t.streak = closer ? t.streak + 1 : 0;
  t.is_doubtful |= of_equality ? gap == 0 : (size <= close_gap && !tests_sign) || t.streak >= 4;
}

// The entry point of a kernel on such numbers.
template <class Form>
struct WithTape : Form {
  static int run(const void* functor, const JoCall* call) {
    if (!call->host->tape) return Form::run(functor, call);
    JoTape* lent = call->host->tape(call);
    const unsigned strays = __atomic_load_n(&stray_nodes, __ATOMIC_RELAXED);
    tape() = *lent;
    const int status = Form::run(functor, call);
    *lent = tape(), tape() = {};
    if (strays == __atomic_load_n(&stray_nodes, __ATOMIC_RELAXED)) return status;
    call->host->fail(call,
                     "reverse mode cannot follow the threads that its body starts. Use "
                     "ctx.parallel_for, or add a rule with def_vjp or .vjp");
    return 1;
  }
};

#pragma GCC visibility pop
#endif

// Called for each comparison of dual numbers with the plain values a and b. `gap_slope` is the
// tangent of a - b, where there is one.
template <class T>
JO_FN void note_comparison(T a, T b, bool a_varies, bool b_varies, bool of_equality,
                           [[maybe_unused]] T gap_slope) {
  JO_DETAIL_NOTE_CHECK;
#if defined(JO_SIMD_DEVICE)
  // A GPU thread cannot run its item again to find out, so it refuses what looks wrong.
  const bool is_tolerance = max(abs(a), abs(b)) <= T(close_gap) && (a_varies ? b : a) != 0;
  if (!of_equality && (a_varies || b_varies) && is_tolerance && abs(gap_slope) > T(0x1p-7)) {
    JO_DETAIL_RAISE(
        "a test against a tolerance passed before the derivative had converged. Give the solver "
        "its exact rule, with jo::with_slopes or def_jvp, or test jo::value_of(x)");
  }
#else
  if (__builtin_expect(abs(a - b) <= T(close_gap) * (1 + abs(b)), 0) && (a_varies || b_varies)) {
    note_close(a, b, a_varies, b_varies, of_equality);
  }
#endif
}

}  // namespace jo::detail
