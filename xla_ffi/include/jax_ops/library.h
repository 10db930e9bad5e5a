// Declares the ops of a library:
//
//   JO_LIBRARY(m) { m.op("swish(x: T, *, beta: float = 1.0) -> T").elementwise(Swish{}); }
//
// A library may have any number of JO_LIBRARY blocks, in any of its files.
#pragma once

#include "abi.h"
#include "detail/elementwise.h"
#include "detail/forms.h"
#include "detail/manifest.h"
#include "shapes.h"

#if defined(__CUDACC__)
#include "cuda/launch.cuh"
#endif

// The builder's members differ under nvcc, and one library may mix files of both compilers.
#if defined(__CUDACC__)
#define JO_DETAIL_COMPILER with_cuda
#else
#define JO_DETAIL_COMPILER host_only
#endif

namespace jo {

// One combination of dtypes, for a kernel with several dtype variables: `.each<jo::With<float,
// int32_t>, jo::With<double, int64_t>>(f)`.
template <class... Ts>
struct With {};

// Options of `.elementwise` and `.each`.
inline constexpr struct CpuOnly {
} cpu_only;  // The body is not for a GPU.
inline constexpr struct NoAutodiff {
} no_autodiff;  // The elementwise body runs on jo::Vec alone.

// The option of `.cuda`: the function queues the same work for the same shapes and attributes, and
// neither waits for the stream nor takes workspace. A CUDA graph may then record it.
inline constexpr struct OnlyLaunches {
} only_launches;

namespace detail {

template <class... Ts>
using Served = If<sizeof...(Ts) == 0, Types<half, bfloat16, float, double>, Types<Ts...>>;

// Calls add(With<...>()) for each way to give a kernel's template arguments from a list of dtypes.
template <class F, class Add, class T, class... Ts>
void for_combinations(Add add, Types<T, Ts...>) {
  if constexpr (takes<F>) {
    add(With<>());
  } else if constexpr (takes<F, T>) {
    add(With<T>());
    (add(With<Ts>()), ...);
  } else {
    static_assert(takes<F, T, T>,
                  "a kernel is a function, or an object with one const operator() whose template "
                  "parameters are the schema's dtype variables; list more than two with jo::With");
    auto row = [&](auto first) {
      add(With<decltype(first), T>());
      (add(With<decltype(first), Ts>()), ...);
    };
    row(T());
    (row(Ts()), ...);
  }
}
template <class F, class Add, class... First, class... Rest>
void for_combinations(Add add, Types<With<First...>, Rest...>) {
  add(With<First...>());
  (add(Rest()), ...);
}

// A kernel cannot be a lambda or a function pointer on a GPU: nvcc compiles those for the host.
template <class F>
constexpr bool is_named_class() {
  constexpr std::string_view name = __PRETTY_FUNCTION__;
  return __is_class(F) && name.find("<lambda") == name.npos && name.find("(lambda") == name.npos &&
         __is_assignable(F&, const F&);
}

template <class F, class... Options>
inline constexpr bool for_device = !is_any<CpuOnly, Options...> && is_named_class<F>();

// Four registers a step give the processor four chains of dependent operations to overlap.
template <class S>
inline constexpr int step_lanes = lanes<Real<Compute<S>>> * (is_same<Compute<S>, float> ? 4
                                                             : is_same<S, double>       ? 2
                                                                                        : 1);

}  // namespace detail

inline namespace JO_DETAIL_COMPILER {

template <class F, class Dtypes, bool OnDevice>
class EachBuilder;

// The template arguments of the four kernel methods list the dtypes to serve. The default is
// jo::half, jo::bfloat16, float and double.
class OpBuilder {
 public:
  OpBuilder(const JoRegistry& registry, const char* schema, void (*check)(const JoCall&))
      : registry_(registry), op_(registry.add_op(&registry, schema)), check_(check) {}

  template <class... Ts, class F, class... Options>
  OpBuilder& elementwise(F f, Options...) {
    add_elementwise<detail::for_device<F, Options...>, !detail::is_any<NoAutodiff, Options...>>(
        new F(f), detail::Served<Ts...>());
    return *this;
  }

  template <class... Ts, class F, class... Options>
  auto each(F f, Options...) {
    using Builder = EachBuilder<F, detail::Served<Ts...>, detail::for_device<F, Options...>>;
    return Builder(*this, f);
  }

  template <class... Ts, class F>
  OpBuilder& cpu(F f) {
    const F* kept = new F(f);
    detail::for_combinations<F>([&](auto dtypes) { add_cpu(kept, dtypes); },
                                detail::Served<Ts...>());
    return *this;
  }

  // `f` is host code that launches kernels on ctx.stream().
  template <class... Ts, class F, class... Options>
  OpBuilder& cuda(F f, Options...) {
#if defined(__CUDACC__)
    detail::for_combinations<F>(
        [&](auto dtypes) { add_cuda<detail::is_any<OnlyLaunches, Options...>>(f, dtypes); },
        detail::Served<Ts...>());
#else
    static_assert(detail::never<F>,
                  ".cuda needs nvcc: put it in a .cu file, or under #ifdef __CUDACC__");
#endif
    return *this;
  }

  // `f` takes a jo::Shapes&.
  template <class F>
  OpBuilder& shape(F f) {
    auto run = [](const void* functor, const JoCall* call) {
      return detail::guard(*call, [&] {
        Shapes shapes(*call);
        (*static_cast<const F*>(functor))(shapes);
      });
    };
    const JoKernel kernel{sizeof(JoKernel),
                          JO_PLATFORM_CPU,
                          JO_FORM_WHOLE,
                          JO_PURPOSE_SHAPE,
                          1,
                          0,
                          nullptr,
                          0,
                          nullptr,
                          run,
                          new F(f),
                          0,
                          nullptr};
    registry_.add_kernel(&registry_, op_, &kernel);
    return *this;
  }

  // Derivative rules that are other ops of the library. Their arguments and results are matched by
  // name: an input `x`, a result `y` (`out` if unnamed), and `dx`, `dy` for their (co)tangents.
  OpBuilder& jvp(const char* op) { return property("jvp", op); }
  OpBuilder& vjp(const char* op) { return property("vjp", op); }
  // Under differentiation `op` runs instead, with its own rules. It takes the same arguments and
  // returns the same results, and may save more, which inference then never writes.
  OpBuilder& forward(const char* op) { return property("forward", op); }
  // The op is linear in `argument`, and `op` is its transpose.
  OpBuilder& transpose(const char* argument, const char* op) {
    return property("transpose", (std::string(argument) + " " + op).c_str());
  }

  // The length of the next jo::Scratch parameter, as a size of the schema: "2 * n".
  OpBuilder& scratch(const char* size) { return property("scratch", size); }
  // Slices along this core dimension are independent, so it may be sharded.
  OpBuilder& parallel(const char* dimension) { return property("parallel", dimension); }
  // What Python's help() shows under the schema.
  OpBuilder& doc(const char* text) { return property("doc", text); }
  // Results may differ from run to run, as with jo::atomic_add.
  OpBuilder& nondeterministic() { return property("nondeterministic", ""); }

 protected:
  OpBuilder& property(const char* key, const char* value) {
    registry_.add_property(&registry_, op_, key, value);
    return *this;
  }

  // Entry describes the parameters and has the kernel's `run`.
  template <class Entry, class... Ts>
  void add(int32_t platform, int32_t form, int32_t purpose, const void* functor, int lanes = 1,
           uint64_t traits = 0, decltype(JoKernel::load) load = nullptr) {
    const int32_t dtypes[] = {detail::dtype_code<Ts>()..., 0};
    const JoKernel kernel{sizeof(JoKernel), platform, form,        purpose,       lanes,
                          sizeof...(Ts),    dtypes,   Entry::size, Entry::params, Entry::run,
                          functor,          traits,   load};
    registry_.add_kernel(&registry_, op_, &kernel);
  }

#if defined(__CUDACC__)
  template <class Entry, class... Ts, class F>
  void add_launcher(int32_t form, int32_t purpose, const F& f) {
    // Reading the verdict of JO_CHECK is a wait.
    const uint64_t traits = Entry::traits & ~uint64_t(check_ ? JO_TRAIT_ONLY_LAUNCHES : 0);
    add<Entry, Ts...>(JO_PLATFORM_CUDA, form, purpose, new detail::Launcher<F>{f, check_}, 1,
                      traits, detail::DeviceCode::load_all);
  }
#endif

 private:
  template <class F, class... Ts>
  void add_cpu(const F* f, With<Ts...>) {
    add<detail::Whole<F, Ts...>, Ts...>(JO_PLATFORM_CPU, JO_FORM_WHOLE, JO_PURPOSE_VALUE, f);
  }

#if defined(__CUDACC__)
  template <bool OnlyLaunches, class F, class... Ts>
  void add_cuda(const F& f, With<Ts...>) {
    using Entry = detail::CudaWhole<F, detail::Whole<F, Ts...>, OnlyLaunches>;
    add_launcher<Entry, Ts...>(JO_FORM_WHOLE, JO_PURPOSE_VALUE, f);
  }
#endif

  template <bool OnDevice, bool Autodiff, class F, class... Ss>
  void add_elementwise(const F* f, detail::Types<Ss...>) {
    (add_body<OnDevice, Autodiff, Ss>(f), ...);
  }

  template <bool OnDevice, bool Autodiff, class S, class F>
  void add_body(const F* f) {
    using T = Compute<S>;
    add_step<OnDevice, detail::ValueStep, S>(JO_PURPOSE_VALUE, f);
    if constexpr (Autodiff && detail::is_float<Real<T>>) {
      using Recorder = detail::Recorder<F, detail::If<detail::is_float<T>, double, complex128>>;
      add<Recorder, S>(JO_PLATFORM_CPU, JO_FORM_ELEMENTWISE, JO_PURPOSE_EXPRESSION, f);
      if constexpr (detail::is_float<T> && Recorder::Code::inputs > 0) {
        add_step<OnDevice, detail::DerivativeStep, S>(JO_PURPOSE_DERIVATIVE, f);
      }
    }
  }

  template <bool OnDevice, template <class, class> class Step, class S, class F>
  void add_step(int32_t purpose, const F* f) {
    constexpr int N = detail::step_lanes<S>;
    using Loop = detail::SimdLoop<F, Step<F, detail::Vector<S, N>>, Compute<S>>;
    add<Loop, S>(JO_PLATFORM_CPU, JO_FORM_ELEMENTWISE, purpose, f, N);
#if defined(__CUDACC__)
    if constexpr (OnDevice && Loop::on_device) {
      using Entry = detail::CudaElementwise<F, Step<F, detail::Vector<S, 1>>, S>;
      add_launcher<Entry, S>(JO_FORM_ELEMENTWISE, purpose, *f);
    }
#endif
  }

  const JoRegistry& registry_;
  int64_t op_;
  [[maybe_unused]] void (*check_)(const JoCall&);
};

// An `.each` kernel computes half types as float, so two instances serve the four default dtypes.
template <class F, class Dtypes, bool OnDevice>
class EachBuilder : public OpBuilder {
 public:
  EachBuilder(const OpBuilder& op, const F& f) : OpBuilder(op), f_(new F(f)) {
    detail::for_combinations<F>([&](auto dtypes) { add_value(dtypes); }, Dtypes());
  }

  // Adds derivatives in both modes and of second order, by running the body on dual numbers.
  EachBuilder& autodiff() {
    detail::for_combinations<F>([&](auto dtypes) { add_derivatives(dtypes); }, Dtypes());
    return property("autodiff", ""), *this;
  }

  // These keep the builder's type, so that .autodiff() may follow them.
#define JO_DETAIL_KEEP(name)                \
  template <class... Args>                  \
  EachBuilder& name(Args... args) {         \
    return OpBuilder::name(args...), *this; \
  }
  JO_DETAIL_KEEP(shape)
  JO_DETAIL_KEEP(jvp)
  JO_DETAIL_KEEP(vjp)
  JO_DETAIL_KEEP(forward)
  JO_DETAIL_KEEP(transpose)
  JO_DETAIL_KEEP(scratch)
  JO_DETAIL_KEEP(parallel)
  JO_DETAIL_KEEP(doc)
  JO_DETAIL_KEEP(nondeterministic)
#undef JO_DETAIL_KEEP

 private:
  template <class... Ts>
  void add_value(With<Ts...>) {
    using Form = detail::Each<F, Compute<Ts>...>;
    add_form<Form, Form, Ts...>(JO_PURPOSE_VALUE);
  }

  template <class T>
  static constexpr bool is_real = detail::is_float<Compute<T>>;
  template <class T>
  using Forward = detail::If<is_real<T>, Dual<Compute<T>, 1>, T>;
  template <class T>
  using Reverse = detail::If<is_real<T>, Dual<Compute<T>, detail::taped>, T>;
  template <class T>
  using Both = detail::If<is_real<T>, Dual<Dual<Compute<T>, 1>, detail::taped>, T>;

  template <class... Ts>
  void add_derivatives(With<Ts...>) {
    using namespace detail;
    static_assert(sizeof...(Ts) > 0, ".autodiff() needs a body that is a template of its dtype");
    constexpr bool single = is_any<float, Compute<Ts>...>, wide = is_any<double, Ts...>;
    if constexpr (single || wide) {
      using Form = Each<F, Forward<Ts>...>;
      add_form<Form, WithTape<Form>, Ts...>(JO_PURPOSE_DERIVATIVE);
    }
    // A tape holds numbers of one precision.
    if constexpr (single != wide) {
      add<WithTape<Each<F, Reverse<Ts>...>>, Ts...>(JO_PLATFORM_CPU, JO_FORM_EACH,
                                                    JO_PURPOSE_GRADIENT, f_);
      add<WithTape<Each<F, Both<Ts>...>>, Ts...>(JO_PLATFORM_CPU, JO_FORM_EACH, JO_PURPOSE_HESSIAN,
                                                 f_);
    }
  }

  template <class Form, class OnHost, class... Ts>
  void add_form(int32_t purpose) {
    add<OnHost, Ts...>(JO_PLATFORM_CPU, JO_FORM_EACH, purpose, f_);
#if defined(__CUDACC__)
    if constexpr (OnDevice && Form::on_device) {
      add_launcher<detail::CudaEach<F, Form>, Ts...>(JO_FORM_EACH, purpose, *f_);
    }
#endif
  }

  const F* f_;
};

class Library {
 public:
  Library(const JoRegistry& registry, void (*check)(const JoCall&))
      : registry_(registry), check_(check) {}

  // Declares an op. Its bare name adds kernels to one that another block declares.
  OpBuilder op(const char* schema) { return OpBuilder(registry_, schema, check_); }

 private:
  const JoRegistry& registry_;
  void (*check_)(const JoCall&);
};

}  // namespace JO_DETAIL_COMPILER
}  // namespace jo

#if defined(__CUDACC__)
#define JO_DETAIL_DEVICE_CHECK \
  (__COUNTER__ > 0 || ::jo::detail::file_has_checks ? ::jo::detail::raise_device_error : nullptr)
#else
#define JO_DETAIL_DEVICE_CHECK nullptr
#endif

#define JO_DETAIL_LIBRARY(m, line)                                            \
  static void jo_declare_##line(::jo::Library& m);                            \
  static ::jo::detail::Block jo_block_##line([](const JoRegistry& registry) { \
    ::jo::Library library(registry, JO_DETAIL_DEVICE_CHECK);                  \
    jo_declare_##line(library);                                               \
  });                                                                         \
  static void jo_declare_##line(::jo::Library& m)
#define JO_DETAIL_LIBRARY_AT(m, line) JO_DETAIL_LIBRARY(m, line)
#define JO_LIBRARY(m) JO_DETAIL_LIBRARY_AT(m, __LINE__)
