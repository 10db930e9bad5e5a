// The tape of reverse mode, on which the numbers of an `.autodiff()` body list each operation as it
// runs. bridge/autodiff.cc reads it backwards.
#pragma once

#include "../abi.h"
#include "../config.h"

namespace jo::detail {

#if !defined(__CUDACC_RTC__)
#pragma GCC visibility push(hidden)

inline thread_local JoTape tape_of_thread;

// Counts the times that a thread with no tape has asked for one.
inline unsigned strays = 0;

// Declared const, so that a kernel looks the address up once.
__attribute__((const, noinline)) inline JoTape& tape() {
  if (tape_of_thread.nodes) return tape_of_thread;
  __atomic_add_fetch(&strays, 1, __ATOMIC_RELAXED);
  alignas(8) static thread_local char one_node[64];
  static thread_local JoTape spare;
  spare.nodes = one_node;
  return spare;
}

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
    tape_of_thread = *lent;
    const int status = run_body(functor, call);
    *lent = tape_of_thread, tape_of_thread = {};
    if (before == __atomic_load_n(&strays, __ATOMIC_RELAXED)) return status;
    call->host->fail(call,
                     "reverse mode cannot follow the threads that its body starts. Use "
                     "ctx.parallel_for, or add a rule with def_vjp or .vjp");
    return 1;
  }
};

#pragma GCC visibility pop
#endif

}  // namespace jo::detail
