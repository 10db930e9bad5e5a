// What the numbers of an `.autodiff()` body write down as it runs: the tape of reverse mode, and
// whether a comparison may have hidden a dependence. bridge/autodiff.cc reads both.
#pragma once

#include "../abi.h"
#include "../check.h"
#include "../math.h"

namespace jo::detail {

// A bound on any number counts as a tolerance up to the first of these, and a bound on a size, such
// as abs(x), up to the second.
inline constexpr double fine_tolerance = 0x1p-10, coarse_tolerance = 0x1p-5;

// What a comparison knows of one side.
template <class T>
struct Compared {
  T value;
  uint32_t live;

  JO_FN bool varies() const { return live & ~JO_ARGUMENT_BIT; }
  JO_FN bool is_argument() const { return live & JO_ARGUMENT_BIT; }
  JO_FN bool is_constant_zero() const { return value == 0 && !varies(); }
};

// What the comparisons of one item remember.
struct Watch {
  double size;       // The latest result of abs, sqrt, hypot or max.
  double arguments;  // The sum of those in the latest close comparison.
  float window;      // Two numbers are close if they differ by less than this part of their scale.
  int streak;        // How many close comparisons in a row have halved their bound on the gap.
  uint32_t of;       // The `live` of what abs was taken of, if `size` came from that.
  int others;        // On a GPU, the comparisons since the last close one.

  static JO_FN Watch fresh() { return {-1, 0, 0.25f, 0, 0, 0}; }

  // The steps of a bisection close in for as long as it runs, and chance seldom does. Each broken
  // streak narrows the window, so that a body with many near ties is not slowed by them.
  template <class T>
  JO_FN bool closes_in(Compared<T> a, Compared<T> b, double scale, int steps) {
    const double gap = abs(a.value - b.value);
    if (gap == 0 || gap > window * scale) return false;
    // A search in a table closes in too, but meets another element of an argument at each step.
    const double met = (a.is_argument() ? a.value : 0.0) + (b.is_argument() ? b.value : 0.0);
    const bool searches = met != arguments && streak > 0;
    arguments = met;
    if (!searches && gap * (1 << streak) <= window * scale)
      return (streak += streak < steps) == steps;
    streak = 0, window = max(window / 2, 0x1p-14f);
    return false;
  }
};

// The most threads in a block of an `.each` kernel.
inline constexpr int each_block = 128;

#if defined(JO_SIMD_DEVICE)
JO_FN Watch& watch() {
  __shared__ Watch all[each_block];
  return all[threadIdx.x % each_block];
}
#endif

#if !defined(__CUDACC_RTC__)
#pragma GCC visibility push(hidden)

struct Notes : JoTape, Watch {
  int64_t first_node;  // Lower ids are those of arguments.
};

inline thread_local Notes notes_of_thread;

// These two are declared const, so that a kernel looks the address up once.
__attribute__((const, noinline)) inline Notes& notes() { return notes_of_thread; }

// Counts the times that a thread with no tape has asked for one.
inline unsigned strays = 0;

__attribute__((const, noinline)) inline JoTape& tape() {
  if (notes_of_thread.nodes) return notes_of_thread;
  __atomic_add_fetch(&strays, 1, __ATOMIC_RELAXED);
  alignas(8) static thread_local char one_node[64];
  static thread_local JoTape spare;
  spare.nodes = one_node;
  return spare;
}

#if !defined(JO_SIMD_DEVICE)
JO_FN Watch& watch() { return notes(); }
#endif

// Returns the id of a number with these slopes by the numbers a and b. With no branch and no call
// here, a loop keeps the tape's fields in registers. That is worth a node for a constant.
template <class V>
JO_INLINE uint32_t write_node(const V& slope_a, const V& slope_b, uint32_t a, uint32_t b) {
  struct Node {
    V slope_a, slope_b;
    uint32_t a, b;
  };
  if (__builtin_constant_p(a | b) && !(a | b)) return 0;
  JoTape& t = tape();
  const int64_t id = t.next++;
  static_cast<Node*>(t.nodes)[id & t.mask] = {slope_a, slope_b, a, b};
  return uint32_t(id);
}

// A tie between two ways to go on is a kink, where either derivative will do. Three kinds of close
// comparison are not: a test of equality that holds, a test against a tolerance, and the steps of
// a bisection.
template <class T>
__attribute__((noinline)) void note_close(Compared<T> a, Compared<T> b, bool of_equality) {
  if (!a.varies() && !b.varies()) return;
  Notes& t = notes();
  if (a.live && a.live < t.first_node) a.live |= JO_ARGUMENT_BIT;
  if (b.live && b.live < t.first_node) b.live |= JO_ARGUMENT_BIT;
  const Compared<T> least = a.value < b.value ? a : b;
  const double most = max(abs(a.value), abs(b.value));
  const bool tests_sign = a.is_constant_zero() || b.is_constant_zero() || most == 0;
  // The size of an argument itself is no residual, as in a hard threshold.
  const bool is_size =
      least.value == t.size && !(t.of & JO_ARGUMENT_BIT) && !(t.of && t.of < t.first_node);
  double reach = 0;
  if (of_equality) {
    if (a.value != b.value) return;
  } else if (!tests_sign && most <= coarse_tolerance && is_size) {
    reach = most;
  } else if (!tests_sign && most <= fine_tolerance && !(a.is_argument() && b.is_argument())) {
    // This may be a sum of squares.
    if (least.varies()) reach = min(sqrt(most), fine_tolerance);
  } else {
    const double scale = tests_sign ? 1 : most;
    if (!t.closes_in(a, b, scale, 6)) return;
    reach = min(t.window * scale / 32, coarse_tolerance);
  }
  t.is_doubtful = 1, t.tolerance = max(t.tolerance, float(reach));
}

// The entry point of a kernel on such numbers.
template <class Form>
struct WithTape : Form {
  // Kept apart, so that the body asks for its tape after that has been lent.
  __attribute__((noinline)) static int run_body(const void* functor, const JoCall* call) {
    return Form::run(functor, call);
  }

  static int run(const void* functor, const JoCall* call) {
    if (!call->host->tape) return run_body(functor, call);
    JoTape* lent = call->host->tape(call);
    const unsigned before = __atomic_load_n(&strays, __ATOMIC_RELAXED);
    notes() = {*lent, {}, lent->next};
    const int status = run_body(functor, call);
    *lent = notes(), notes() = {};
    if (before == __atomic_load_n(&strays, __ATOMIC_RELAXED)) return status;
    call->host->fail(call,
                     "reverse mode cannot follow the threads that its body starts. Use "
                     "ctx.parallel_for, or add a rule with def_vjp or .vjp");
    return 1;
  }
};

#pragma GCC visibility pop
#endif

// Called for each result that could measure how far a solver has come.
template <class V>
JO_FN void note_size([[maybe_unused]] const V& size, [[maybe_unused]] uint32_t of) {
  if constexpr (is_float<V>) watch().size = size, watch().of = of;
}

// Called for each comparison of dual numbers. `gap_slope` is the tangent of a - b, if there is one.
template <class T>
JO_FN void note_comparison(Compared<T> a, Compared<T> b, bool of_equality,
                           [[maybe_unused]] T gap_slope) {
  JO_DETAIL_NOTE_CHECK;
  Watch& w = watch();
  const T gap = abs(a.value - b.value);
#if defined(JO_SIMD_DEVICE)
  // A GPU thread cannot run its item again to find out, so it refuses what looks wrong.
  if (of_equality || !(abs(gap_slope) > T(0x1p-7))) return;
  const bool tests_sign = a.is_constant_zero() || b.is_constant_zero();
  const T most = max(abs(a.value), abs(b.value)), scale = tests_sign ? 1 : most;
  const bool is_size = min(a.value, b.value) == w.size && !(w.of & JO_ARGUMENT_BIT);
  const double bound = is_size ? coarse_tolerance : fine_tolerance;
  w.others = gap <= w.window * scale ? 0 : w.others + (w.streak > 0);
  if (w.others > 8) w.streak = 0;
  // Two arguments that lie close together are no test of a residual.
  const bool is_test =
      !tests_sign && !(a.is_argument() && b.is_argument()) && (a.varies() ? b : a).value != 0;
  if ((most <= bound && is_test) || w.closes_in(a, b, scale, 8)) {
    JO_DETAIL_RAISE(
        "a test against a tolerance passed, or a bisection closed in, before the derivative had "
        "converged. Give the solver its exact rule, with jo::with_slopes or def_jvp. If it is no "
        "solver, compare jo::value_of(x)");
  }
#else
  const bool is_small = abs(a.value) + abs(b.value) <= T(2 * coarse_tolerance);
  if (__builtin_expect(gap <= w.window * (1 + abs(b.value)) ||
                           (is_small && !a.is_constant_zero() && !b.is_constant_zero()),
                       0)) {
    note_close(a, b, of_equality);
  }
#endif
}

}  // namespace jo::detail
