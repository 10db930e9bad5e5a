// Runs the bodies of bodies.inc, which conftest.py writes, on each number type.
#include <jax_ops/complex.h>
#include <jax_ops/dual.h>
#include <jax_ops/symbolic.h>

#include <type_traits>

static_assert(std::is_trivially_copyable_v<jo::complex64> && sizeof(jo::complex64) == 8);
static_assert(std::is_trivially_copyable_v<jo::Complex<jo::Vec<float>>>);

namespace {

// `in` has the rows x, y and z. `out` has the value, then the partials by x, y and z.
template <class Body, class T>
void run_vec_dual(const T* in, T* out, int n) {
  using V = jo::Vec<T>;
  using D = jo::Dual<V, 3>;
  for (int i = 0; i < n; i += V::size) {
    const D r = Body()(D::variable(V::load(in + i), 0), D::variable(V::load(in + n + i), 1),
                       D::variable(V::load(in + 2 * n + i), 2));
    r.value.store(out + i);
    for (int k = 0; k < 3; ++k) r.partial[k].store(out + (k + 1) * n + i);
  }
}

// The same with one partial at a time.
template <class Body, class T>
JO_FN void run_plain_dual(const T* in, T* out, int n) {
  using D = jo::Dual<T, 1>;
  for (int i = 0; i < n; ++i) {
    for (int k = 0; k < 3; ++k) {
      D args[] = {in[i], in[n + i], in[2 * n + i]};
      args[k] = D::variable(args[k].value, 0);
      const D r = Body()(args[0], args[1], args[2]);
      out[i] = r.value;
      out[(k + 1) * n + i] = r.partial[0];
    }
  }
}

template <class Body, class C>
JO_FN void run_complex(const typename C::Scalar* in, typename C::Scalar* out, int n) {
  for (int i = 0; i < n; i += C::size) {
    C(Body()(C::load(in + i), C::load(in + n + i), C::load(in + 2 * n + i))).store(out + i);
  }
}

template <class Body, class X>
void record(void (*receive)(const char*)) {
  jo::Tape tape;
  X args[3];
  for (int i = 0; i < 3; ++i) {
    if constexpr (std::is_same_v<X, jo::Sym>) {
      args[i] = tape.input(i);
    } else {
      args[i] = tape.complex_input(i);
    }
  }
  tape.output(Body()(args[0], args[1], args[2]));
  receive(tape.text());
}

}  // namespace

#define BODY(name, ...)                                                                          \
  struct name {                                                                                  \
    template <class X>                                                                           \
    JO_FN X operator()([[maybe_unused]] X x, [[maybe_unused]] X y, [[maybe_unused]] X z) const { \
      using namespace jo;                                                                        \
      __VA_ARGS__;                                                                               \
    }                                                                                            \
  };
#define RUNNER(name, T, ...) \
  extern "C" void name(const T* in, T* out, int n) { __VA_ARGS__(in, out, n); }
#define RECORDER(name, X) \
  extern "C" void name##_text(void (*receive)(const char*)) { record<name, X>(receive); }
#if defined(__CUDACC__)
#define KERNEL(name, T, ...) \
  __global__ void name##_kernel(const T* in, T* out, int n) { __VA_ARGS__(in, out, n); }
#else
#define KERNEL(...)
#endif

#define REAL(name, T)                              \
  RUNNER(name##_vec, T, run_vec_dual<name, T>)     \
  RUNNER(name##_plain, T, run_plain_dual<name, T>) \
  KERNEL(name, T, run_plain_dual<name, T>)         \
  RECORDER(name, jo::Sym)
#define COMPLEX(name, T)                                                         \
  RUNNER(name##_vec, jo::Complex<T>, run_complex<name, jo::Complex<jo::Vec<T>>>) \
  RUNNER(name##_plain, jo::Complex<T>, run_complex<name, jo::Complex<T>>)        \
  KERNEL(name, jo::Complex<T>, run_complex<name, jo::Complex<T>>)                \
  RECORDER(name, jo::Complex<jo::Sym>)

#include "bodies.inc"

extern "C" void several_outputs_text(void (*receive)(const char*)) {
  jo::Tape tape;
  const jo::Sym x = tape.input(0), uniform = tape.draw("uniform"), normal = tape.draw("normal");
  tape.output(x * uniform + normal);
  tape.output(x > 0);
  tape.output(jo::exp(jo::Sym(1)));
  tape.output(jo::sqrt(x));
  receive(tape.text());
}

extern "C" void long_loop_text(void (*receive)(const char*)) {
  jo::Tape tape;
  jo::Sym x = tape.input(0);
  for (int i = 0; i < 5000; ++i) x = x * 0.9999 + 0.001;
  tape.output(x);
  receive(tape.text());
}

extern "C" void endless_loop_text(void (*receive)(const char*)) {
  jo::Tape tape;
  jo::Sym x = tape.input(0);
  while (jo::any(x > 1)) x = jo::select(x > 1, x / 2, x);
  tape.output(x);
  receive(tape.text());
}

extern "C" void stale_value_text(void (*receive)(const char*)) {
  const jo::Sym stale = jo::Tape().input(0);
  jo::Tape tape;
  tape.output(tape.input(0) + stale);
  receive(tape.text());
}
