// Type lists and a tuple that work in device code.
#pragma once

#include "../config.h"
#include "../simd.h"

namespace jo::detail {

template <class... Ts>
struct Types {};

template <int N, int... I>
struct MakeIndices : MakeIndices<N - 1, N - 1, I...> {};
template <int... I>
struct MakeIndices<0, I...> {
  using type = Indices<I...>;
};
template <int N>
using IndicesTo = typename MakeIndices<N>::type;

template <class T>
struct PlainImpl {
  using type = T;
};
template <class T>
struct PlainImpl<T&> : PlainImpl<T> {};
template <class T>
struct PlainImpl<const T> : PlainImpl<T> {};
template <class T>
using Plain = typename PlainImpl<T>::type;

struct Nothing {};

template <int I, class T>
struct Field {
  T value;
};
template <class Is, class... Ts>
struct TupleImpl;
template <int... I, class... Ts>
struct TupleImpl<Indices<I...>, Ts...> : Field<I, Ts>... {
  static constexpr int size = sizeof...(Ts);
};
template <class... Ts>
using Tuple = TupleImpl<IndicesTo<sizeof...(Ts)>, Ts...>;

template <int I, class T>
JO_FN const T& get(const Field<I, T>& field) {
  return field.value;
}

template <class Result, class... Ps>
struct Signature {
  using Returns = Result;
  using Params = Types<Ps...>;
};

template <class R, class... Ps>
Signature<R, Ps...> signature_of(R (*)(Ps...));
template <class R, class C, class... Ps>
Signature<R, Ps...> signature_of(R (C::*)(Ps...) const);
// The result is deduced, since only that makes decltype reach the assertion.
template <class R, class C, class... Ps>
auto signature_of(R (C::*)(Ps...)) {
  static_assert(never<C>, "a kernel's operator() must be const: threads share the object");
  return Signature<R, Ps...>();
}

// The signature of F's call operator for the template arguments Ts, or Nothing.
template <class F, class... Ts>
auto probe(Types<Ts...>, int) -> decltype(signature_of(&F::template operator()<Ts...>));
template <class F>
auto probe(Types<>, int) -> decltype(signature_of(&F::operator()));
template <class F>
auto probe(Types<>, long) -> decltype(signature_of(F()));
template <class F, class List>
Nothing probe(List, ...);

template <class F, class... Ts>
using SignatureOf = decltype(probe<F>(Types<Ts...>(), 0));
template <class F, class... Ts>
inline constexpr bool takes = !is_same<SignatureOf<F, Ts...>, Nothing>;

}  // namespace jo::detail
