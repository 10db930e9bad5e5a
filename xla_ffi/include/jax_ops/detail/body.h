// Runs an elementwise body on one vector, for its value or its derivative. The CPU loop and the
// CUDA kernel both step through memory with these.
#pragma once

#include "../complex.h"
#include "../config.h"
#include "../dual.h"
#include "../random.h"
#include "../slopes.h"
#include "pack.h"

namespace jo {
namespace detail {

// A body of real numbers gives a complex result as two.
template <class X, class R>
inline constexpr int num_outputs = is_same<R, Complex<X>> ? 2 : 1;
template <class X, class... Rs>
inline constexpr int num_outputs<X, Results<Rs...>> = (num_outputs<X, Rs> + ...);

// A body may name its number type once, or have one `auto` for each array.
template <class F, class X, class... Xs>
auto body_signature() {
  if constexpr (takes<F, X, Xs...>) {
    return SignatureOf<F, X, Xs...>();
  } else {
    static_assert(
        sizeof...(Xs) < 16,
        "an elementwise body is generic: template <class X> JO_FN X operator()(X x) const");
    if constexpr (sizeof...(Xs) < 16) return body_signature<F, X, X, Xs...>();
  }
}

template <class F, class X, class Signature, class Is>
struct BodyImpl;

template <class F, class X, class R, class... Ps, int... I>
struct BodyImpl<F, X, Signature<R, Ps...>, Indices<I...>> {
  template <class P>
  static constexpr bool is_attribute = !is_any<Plain<P>, X, Random<X>>;
  template <int End, class... Kinds>
  static constexpr int count_before = (0 + ... + (I < End && is_any<Plain<Ps>, Kinds...>));

  static constexpr int inputs = count_before<sizeof...(Ps), X>;
  static constexpr int outputs = num_outputs<X, R>;
  static constexpr int keys = count_before<sizeof...(Ps), Random<X>>;
  static_assert(keys <= 1, "an elementwise body takes one jo::Random, and draws from it at will");
  // The key's place among the schema's arguments.
  static constexpr int key_slot =
      (0 + ... + (is_same<Plain<Ps>, Random<X>> ? count_before<I, X> : 0));

  using Number = X;
  using Params = Types<Plain<Ps>...>;
  using Attributes = Tuple<If<is_attribute<Ps>, Plain<Ps>, Nothing>...>;

  template <class Callable, class Source>
  JO_FN static void eval(const Callable& f, const Attributes& attrs, const X* in,
                         const Source& source, X* out) {
    if constexpr (keys == 0) {
      Nothing none;
      unpack(f(pick<Plain<Ps>, I>(attrs, in, none)...), out);
    } else {
      Random<X> random(source);
      unpack(f(pick<Plain<Ps>, I>(attrs, in, random)...), out);
    }
  }

 private:
  template <class P, int Place, class Generator>
  JO_FN static decltype(auto) pick(const Attributes& attrs, const X* in, Generator& random) {
    if constexpr (is_same<P, X>) {
      return in[count_before<Place, X>];
    } else if constexpr (is_same<P, Random<X>>) {
      return (random);
    } else {
      return get<Place>(attrs);
    }
  }

  template <class Y>
  JO_FN static void unpack(const Y& value, X* out) {
    if constexpr (is_same<Y, Complex<X>>) {
      out[0] = value.re, out[1] = value.im;
    } else if constexpr (__is_constructible(X, Y)) {
      *out = X(value);
    } else {
      *out = select(value, X(1), X(0));
    }
  }
  template <class... Ys>
  JO_FN static void unpack(const Results<Ys...>& results, X* out) {
    unpack(results.values, out);
  }
  template <int... J, class... Ys>
  JO_FN static void unpack(const TupleImpl<Indices<J...>, Ys...>& values, X* out) {
    ((unpack(get<J>(values), out), out += num_outputs<X, Ys>), ...);
  }
};

template <class F, class X, class R, class... Ps>
BodyImpl<F, X, Signature<R, Ps...>, IndicesTo<sizeof...(Ps)>> body_of(Signature<R, Ps...>);

template <class F, class X>
using Body = decltype(body_of<F, X>(body_signature<F, X>()));

// Which of a derivative's operands exist, and which way it goes.
struct Direction {
  uint64_t present;
  bool transposed;
};

template <class F, class V>
struct ValueStep {
  using Code = Body<F, V>;
  using Vector = V;
  static constexpr int inputs = Code::inputs, outputs = Code::outputs;
  static constexpr bool is_derivative = false, has_gaps = false;

  template <class Callable, class Source>
  JO_FN static void step(const Callable& f, const typename Code::Attributes& attrs, Direction,
                         const V* in, const Source& source, V* out) {
    Code::eval(f, attrs, in, source, out);
  }
};

// Takes the body's inputs and then tangents or cotangents. One kernel serves both modes, which
// halves its compile time: the partials are the same, and only their contraction differs.
template <class F, class V>
struct DerivativeStep {
  static constexpr int K = Body<F, V>::inputs, M = Body<F, V>::outputs;
  using D = Dual<V, K>;
  using Code = Body<F, D>;
  using Vector = V;
  static constexpr int outputs = K > M ? K : M, inputs = K + outputs;
  static constexpr bool is_derivative = true, has_gaps = outputs > 1;

  template <class Callable, class Source>
  JO_FN static void step(const Callable& f, const typename Code::Attributes& attrs,
                         Direction direction, const V* in, const Source& source, V* out) {
    D x[K], y[M];
    seed(in, x, IndicesTo<K>());
    Code::eval(f, attrs, x, source, y);
    if constexpr (has_gaps) {
      clear(out, IndicesTo<outputs>());
      if (direction.transposed) {
        contract<true>(direction.present, y, in + K, out, IndicesTo<M>());
      } else {
        contract<false>(direction.present, y, in + K, out, IndicesTo<M>());
      }
    } else {
      out[0] = y[0].live ? y[0].partial[0] * in[1] : V(0);
    }
  }

 private:
  template <int... k>
  JO_FN static void seed(const V* in, D* x, Indices<k...>) {
    ((x[k] = D::variable(in[k], k)), ...);
  }
  template <int... j>
  JO_FN static void clear(V* out, Indices<j...>) {
    ((out[j] = V(0)), ...);
  }
  template <bool Transposed, int... m>
  JO_FN static void contract(uint64_t present, const D* y, const V* linear, V* out, Indices<m...>) {
    (contract_row<Transposed, m>(present, y[m], linear, out, IndicesTo<K>()), ...);
  }
  template <bool Transposed, int m, int... k>
  JO_FN static void contract_row(uint64_t present, const D& y, const V* linear, V* out,
                                 Indices<k...>) {
    (add_term(present, y, k, linear, Transposed ? m : k, out[Transposed ? k : m]), ...);
  }
  // A term that is absent is skipped, not multiplied by 0, since its partial may be NaN.
  JO_FN static void add_term(uint64_t present, const D& y, int k, const V* linear, int from,
                             V& total) {
    if ((y.live >> k & 1) && (present >> (K + from) & 1)) total += y.partial[k] * linear[from];
  }
};

// The vector of N lanes that elements of type S compute in.
template <class S, int N>
struct VectorImpl {
  using type = Vec<Compute<S>, N>;
};
template <class T, int N>
struct VectorImpl<Complex<T>, N> {
  using type = Complex<Vec<T, N>>;
};
template <class S, int N>
using Vector = typename VectorImpl<S, N>::type;

}  // namespace detail
}  // namespace jo
