// What an `.autodiff()` body notes of its comparisons, since a branch can hide a derivative.
//
// On a CPU it only reports them, and bridge/trials.h chooses what to try at nearby points. A GPU
// thread cannot run its item again, so it refuses what looks like a solver.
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
  T value, tangent;  // The tangent is 0 in reverse mode.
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

struct Notes : JoBranches, Watch {
  double widest;  // Of the numbers whose signs were tested.
};

inline thread_local Notes notes_of_thread;

// Declared const, so that a kernel looks the address up once.
__attribute__((const, noinline)) inline Notes& notes() { return notes_of_thread; }

#if !defined(JO_SIMD_DEVICE)
JO_FN Watch& watch() { return notes(); }
#endif

// Where the bridge takes the reports of a call's items, or null if it takes none.
inline JoBranches* branch_reports(const JoCall& call) {
  const JoValue* found = call.host->lookup(&call, "function branches");
  if (!found || found->kind != JO_VALUE_FUNCTION) return nullptr;
  JoBranches* (*reports)(const JoCall*);
  __builtin_memcpy(&reports, found->data, sizeof(reports));
  return reports(&call);
}

// A tie between two ways to go on is a kink, where either derivative will do. Four kinds of close
// comparison are doubtful: a test of equality that holds, a residual that is exactly 0, a test
// against a tolerance, and the steps of a bisection.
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
  // In whatever units its bound is, a residual of 0 passes.
  if (is_size && least.value == 0 && least.varies()) t.is_doubtful = 1;
  const bool has_constant = !a.live || !b.live;
  double reach = 0;
  if (of_equality) {
    if (a.value != b.value) return;
  } else if (!tests_sign && most <= coarse_tolerance && is_size) {
    reach = most, t.passes += has_constant;
  } else if (!tests_sign && most <= fine_tolerance && !(a.is_argument() && b.is_argument())) {
    // This may be a sum of squares.
    if (least.varies()) reach = min(sqrt(most), fine_tolerance), t.passes += has_constant;
  } else {
    const double scale = tests_sign ? t.widest : most;
    if (!t.closes_in(a, b, scale, 6)) return;
    reach = min(t.window * scale / 32, coarse_tolerance);
  }
  t.is_doubtful = 1, t.tolerance = max(t.tolerance, float(reach));
}

#pragma GCC visibility pop
#endif

// Called for each result that could measure how far a solver has come.
template <class V>
JO_FN void note_size([[maybe_unused]] const V& size, [[maybe_unused]] uint32_t of) {
  if constexpr (is_float<V>) watch().size = size, watch().of = of;
}

// Called for each comparison of dual numbers.
template <class T>
JO_FN void note_comparison(Compared<T> a, Compared<T> b, bool of_equality,
                           [[maybe_unused]] bool outcome) {
  JO_DETAIL_NOTE_CHECK;
  const T gap = abs(a.value - b.value);
  const bool tests_sign = a.is_constant_zero() || b.is_constant_zero();
#if defined(JO_SIMD_DEVICE)
  Watch& w = watch();
  if (of_equality || !(abs(a.tangent - b.tangent) > T(0x1p-7))) return;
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
  Notes& t = notes();
  t.compared |= (a.live | b.live) & ~JO_ARGUMENT_BIT;
  t.digest = t.digest * 0x9E3779B97F4A7C15u + outcome + 1;
  // A solver that converged at the true arguments may never do so at nearby ones.
  if (__builtin_expect(++t.count == t.most, 0)) raise("the body did not end");
  if (tests_sign) t.widest = max(t.widest, double(gap));
  const bool is_close = gap <= t.window * (tests_sign ? t.widest : abs(b.value));
  const bool is_small = abs(a.value) + abs(b.value) <= T(2 * coarse_tolerance);
  if (__builtin_expect(is_close || (!tests_sign && (is_small || t.size == 0)), 0))
    note_close(a, b, of_equality);
#endif
}

}  // namespace jo::detail
