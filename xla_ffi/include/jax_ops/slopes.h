// jo::with_slopes, which gives a function inside a differentiated body its own derivative, and
// jo::results, in which a function returns several numbers.
#pragma once

#include "detail/pack.h"
#include "dual.h"

namespace jo {

// Several results of an elementwise body. A structured binding takes them apart.
template <class... Xs>
struct Results {
  detail::Tuple<Xs...> values;

  template <int I>
  JO_FN auto get() const {
    return detail::get<I>(values);
  }
};

template <class... Xs>
JO_FN Results<Xs...> results(Xs... values) {
  return {{{values}...}};
}

struct Sym;

template <class F, class Slopes, class... Xs>
JO_FN auto with_slopes(const F& f, const Slopes& slopes, const Xs&... xs);

namespace detail {

template <class R>
inline constexpr int num_results = 1;
template <class... Xs>
inline constexpr int num_results<Results<Xs...>> = sizeof...(Xs);

template <int I, class R>
JO_FN auto result_at(const R& only) {
  return only;
}
template <int I, class... Xs>
JO_FN auto result_at(const Results<Xs...>& all) {
  return all.template get<I>();
}

template <class F, class... Vs>
JO_FN constexpr auto accepts(const F* f, const Vs*... vs) -> decltype((*f)(*vs...), true) {
  return true;
}
JO_FN constexpr bool accepts(...) { return false; }

#if defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
template <class F, class... Xs>
JO_FN auto call_anywhere(const F& f, const Xs&... xs) {
  return f(xs...);
}

template <class D, class F, class Slopes, int... I, class... Ds>
JO_FN D chain_through(const F& f, const Slopes& slopes, Indices<I...>, const Ds&... xs) {
  using V = decltype(+D().value);
  const V y = with_slopes(f, slopes, xs.value...);
  D result(y);
  if constexpr (is_dual<V> && !accepts((const Slopes*)nullptr, (const V*)nullptr,
                                       (void(I), (const V*)nullptr)...)) {
    JO_DETAIL_RAISE(
        "a second derivative needs the slopes of jo::with_slopes to take `auto` parameters");
  } else {
    const auto all = call_anywhere(slopes, y, xs.value...);
    static_assert(num_results<Plain<decltype(all)>> == sizeof...(xs),
                  "jo::with_slopes needs a slope for each argument: return jo::results(a, b)");
    ((result = D::chain(y, result, V(1), xs, V(result_at<I>(all)))), ...);
  }
  return result;
}

}  // namespace detail

// f(xs...), where f sees plain numbers and may do anything with them. Its derivative by each x is
// what slopes(y, xs...) returns, for the result y:
//
//   T y = jo::with_slopes([](double x) { return j0(x); }, [](double, double x) { return -j1(x); },
//   x);
template <class F, class Slopes, class... Xs>
JO_FN auto with_slopes(const F& f, const Slopes& slopes, const Xs&... xs) {
  if constexpr (detail::is_any<Sym, Xs...>) {
    return unrecorded(xs...);
  } else if constexpr ((detail::is_dual<Xs> || ...)) {
    using D = detail::DualOf<Xs...>;
    return detail::chain_through<D>(f, slopes, detail::IndicesTo<sizeof...(Xs)>(), D(xs)...);
  } else {
    return decltype((xs + ...))(detail::call_anywhere(f, xs...));
  }
}

}  // namespace jo

#if !defined(__CUDACC_RTC__)
#include <utility>

template <class... Xs>
struct std::tuple_size<jo::Results<Xs...>> : std::integral_constant<size_t, sizeof...(Xs)> {};
template <std::size_t I, class... Xs>
struct std::tuple_element<I, jo::Results<Xs...>> {
  using type = decltype(std::declval<jo::Results<Xs...>>().template get<I>());
};
#endif
