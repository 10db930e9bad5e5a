// The host's entry points of an elementwise body: the SIMD loop, and the run that records it.
#pragma once

#include <stdio.h>

#include "../symbolic.h"
#include "body.h"
#include "params.h"

namespace jo {

template <>
class Random<Sym> {
 public:
  JO_FN explicit Random(Tape* tape) : tape_(tape) {}
  JO_FN Sym uniform() { return draw("uniform"); }
  JO_FN Sym normal() { return draw("normal"); }
  JO_FN Sym integers(int64_t low, int64_t high) {
    char kind[64] = "";
#if !defined(__CUDA_ARCH__)
    snprintf(kind, sizeof(kind), "integers:%lld:%lld", (long long)low, (long long)high);
#endif
    return draw(kind);
  }

 private:
  JO_FN Sym draw(const char* kind) {
#if defined(__CUDA_ARCH__)
    return Sym();
#else
    return tape_->draw(kind);
#endif
  }

  Tape* tape_;
};

namespace detail {

// Describes the parameters of a body whose arrays hold S, and reads its attributes.
template <class Code, class S, class Params = typename Code::Params,
          class Js = IndicesTo<Code::outputs>>
struct BodyBinder;

template <class Code, class S, class... Ps, int... J>
struct BodyBinder<Code, S, Types<Ps...>, Indices<J...>> {
  template <class P>
  static constexpr JoParam describe() {
    if constexpr (Code::template is_attribute<P>) {
      return Attribute<P>::describe();
    } else if constexpr (is_same<P, typename Code::Number>) {
      return Array<In<S>>::param;
    } else {
      return Array<Key>::param;
    }
  }

  template <class P>
  static constexpr bool fits_device() {
    if constexpr (Code::template is_attribute<P>) return Attribute<P>::on_device;
    return true;
  }

  template <class P>
  static auto read(Cursor& at) {
    if constexpr (Code::template is_attribute<P>) {
      return WholeParam<P>::bind(at);
    } else {
      return Nothing();
    }
  }

  static constexpr JoParam params[] = {describe<Ps>()..., (void(J), Array<Out<S>>::param)...};
  static constexpr int size = sizeof...(Ps) + sizeof...(J);
  static constexpr bool on_device = (fits_device<Ps>() && ...);

  static typename Code::Attributes attributes(const Target& target) {
    Cursor at{target};
    return {{read<Ps>(at)}...};
  }
};

// The arrays of a call in the order that a step takes them: null where absent, the key apart.
template <class Step>
struct StepArrays {
  static_assert(Step::inputs <= 64, "an elementwise body takes at most 32 arrays");
  const JoArray* in[Step::inputs + 1] = {};
  const JoArray* out[Step::outputs] = {};
  If<Step::Code::keys != 0, Batch<Key>, Nothing> key;
  Direction direction{0, false};

  explicit StepArrays(const JoCall& call) {
    for (int slot = 0, k = 0; slot < call.num_args; ++slot) {
      if constexpr (Step::Code::keys != 0) {
        if (slot == Step::Code::key_slot) {
          key = Batch<Key>(call, *call.args[slot].arrays);
          continue;
        }
      }
      if (call.args[slot].count) {
        in[k] = call.args[slot].arrays;
        direction.present |= uint64_t(1) << k;
      }
      ++k;
    }
    for (int j = 0; j < call.num_results; ++j) {
      if (call.results[j].count) out[j] = call.results[j].arrays;
    }
    if constexpr (Step::is_derivative) {
      direction.transposed = *static_cast<const int64_t*>(call.attrs[call.num_attrs - 1].data);
    }
  }
};

template <int N>
JO_FN Nothing streams_at(Nothing, int64_t) {
  return {};
}
template <int N>
JO_FN Streams<N> streams_at(const Batch<Key>& key, int64_t first) {
  return key.streams<N>(first);
}

// Steps are host and device code. Through this they may call a body that is for the host alone.
template <class F>
struct OnHost {
  const F& f;

#if defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
  template <class... Args>
  JO_FN auto operator()(Args&&... args) const {
    return f(static_cast<Args&&>(args)...);
  }
};

// The bridge converts, broadcasts and pads, so this loop is all that a library compiles.
template <class F, class Step, class T, class Ks = IndicesTo<Step::inputs>,
          class Js = IndicesTo<Step::outputs>>
struct SimdLoop;

template <class F, class Step, class T, int... K, int... J>
struct SimdLoop<F, Step, T, Indices<K...>, Indices<J...>> : BodyBinder<typename Step::Code, T> {
  using V = typename Step::Vector;

  static int run(const void* functor, const JoCall* call) {
    return guard(*call, [&] { loop(*static_cast<const F*>(functor), *call); });
  }

  JO_DETAIL_FLATTEN static void loop(const F& f, const JoCall& call) {
    const auto attrs = SimdLoop::attributes({call, false});
    const StepArrays<Step> arrays(call);
    const T* const from[] = {data_of(arrays.in[K])..., nullptr};
    T* const to[] = {data_of(arrays.out[J])...};
    for (int64_t i = 0, n = call.batch_shape[0]; i < n; i += V::size) {
      // Not const: GCC would keep it in memory.
      V in[] = {(!Step::has_gaps || from[K] ? V::load(from[K] + i) : V(0))..., V(0)};
      V out[Step::outputs];
      Step::step(OnHost<F>{f}, attrs, arrays.direction, in, streams_at<V::size>(arrays.key, i),
                 out);
      ((!Step::has_gaps || to[J] ? out[J].store(to[J] + i) : void()), ...);
    }
  }

  static T* data_of(const JoArray* array) { return array ? static_cast<T*>(array->data) : nullptr; }
};

template <class F, class T, class X = If<is_float<T>, Sym, Complex<Sym>>>
struct Recorder : BodyBinder<Body<F, X>, T> {
  using Code = Body<F, X>;

  // A body may check its arguments with JO_CHECK(mask.all(), ...), which fails when it is told that
  // lanes disagree. It is then recorded again, with that question answered the other way.
  static int run(const void* functor, const JoCall* call) {
    return guard(*call, [&] {
      for (bool agreeing[most_branches] = {};;) {
        Tape tape(agreeing);
        try {
          return record(*static_cast<const F*>(functor), *call, tape);
        } catch (...) {
          const int last = tape.branches() - 1;
          if (last < 0 || last >= most_branches || agreeing[last]) throw;
          agreeing[last] = true;
        }
      }
    });
  }

  static void record(const F& f, const JoCall& call, Tape& tape) {
    X in[Code::inputs + 1], out[Code::outputs];
    for (int k = 0; k < Code::inputs; ++k) {
      if constexpr (is_float<T>) {
        in[k] = tape.input(k);
      } else {
        in[k] = tape.complex_input(k);
      }
    }
    Code::eval(OnHost<F>{f}, Recorder::attributes({call, false}), in, &tape, out);
    for (const X& result : out) tape.output(result);
    const JoText text{tape.text(), int64_t(__builtin_strlen(tape.text()))};
    const JoValue value{JO_VALUE_TEXT, 1, &text};
    call.host->emit(&call, "expression", &value);
  }
};

}  // namespace detail
}  // namespace jo
