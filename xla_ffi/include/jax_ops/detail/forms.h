// The entry points of `.each`, `.cpu` and `.cuda` kernels. Ts are the functor's template arguments.
#pragma once

#include "params.h"

namespace jo::detail {

template <class F, class Ts, class Ps, class Is>
struct WholeImpl;

template <class F, class... Ts, class... Ps, int... I>
struct WholeImpl<F, Types<Ts...>, Types<Ps...>, Indices<I...>> : Binder<WholeParam<Plain<Ps>>...> {
  static void call_with(const F& f, const JoCall& call, bool for_cuda) {
    auto bound = WholeImpl::bind({call, false}, 1, for_cuda);
    if constexpr (sizeof...(Ts) == 0) {
      f(static_cast<Field<I, Plain<Ps>>&>(bound).value...);
    } else {
      f.template operator()<Ts...>(static_cast<Field<I, Plain<Ps>>&>(bound).value...);
    }
  }

  static int run(const void* functor, const JoCall* call) {
    return guard(*call, [&] { call_with(*static_cast<const F*>(functor), *call, false); });
  }
};

template <class F, class Ts, class Ps, class Is>
struct EachImpl;

template <class F, class... Ts, class... Ps, int... I>
struct EachImpl<F, Types<Ts...>, Types<Ps...>, Indices<I...>> : Binder<EachParam<Plain<Ps>>...> {
  static_assert(!(is_same<Ps, Context&> || ...),
                "items run side by side, so an .each kernel takes `const jo::Context&`");
  static_assert(!((is_same<Ps, Plain<Ps>&> && !is_same<Ps, Context&>) || ...),
                "an .each kernel takes its views by value: write jo::Out<T> y, not jo::Out<T>& y");
  using Bound = typename Binder<EachParam<Plain<Ps>>...>::Bound;
  static constexpr bool on_device = (EachParam<Plain<Ps>>::on_device && ...);
  static constexpr bool is_watched = (is_dual<Ts> || ...);

  // A twin of the loop below, apart so that nvcc never compiles a host-only body for the device.
  JO_FN static void run_item(const F& f, const Bound& bound, int64_t item, int64_t thread) {
    if constexpr (is_watched) watch() = Watch::fresh();
    if constexpr (sizeof...(Ts) == 0) {
      f(EachParam<Plain<Ps>>::pick(get<I>(bound), item, thread)...);
    } else {
      f.template operator()<Ts...>(EachParam<Plain<Ps>>::pick(get<I>(bound), item, thread)...);
    }
  }

  static int run(const void* functor, const JoCall* call) {
    const int status = guard(*call, [&] {
      const F& f = *static_cast<const F*>(functor);
      const Bound bound = EachImpl::bind({*call, false});
      constexpr bool allocates = EachImpl::count(JO_ROLE_CONTEXT) > 0;
      const int64_t mark = allocates ? call->host->mark(call) : 0;
      JoBranches* const reports = is_watched ? branch_reports(*call) : nullptr;
      for (int64_t item = 0, n = call->batch_shape[0]; item < n; ++item) {
        if (is_watched) notes() = {reports ? reports[item] : JoBranches{}, Watch::fresh(), 0};
        if constexpr (sizeof...(Ts) == 0) {
          f(EachParam<Plain<Ps>>::pick(get<I>(bound), item, 0)...);
        } else {
          f.template operator()<Ts...>(EachParam<Plain<Ps>>::pick(get<I>(bound), item, 0)...);
        }
        if (reports) reports[item] = notes();
        if (allocates) call->host->release(call, mark);
      }
    });
    if (is_watched) notes().most = 0;  // Other kernels on this thread may compare dual numbers.
    return status;
  }
};

template <template <class, class, class, class> class Impl, class F, class Ts, class Signature>
struct FormOf;
template <template <class, class, class, class> class Impl, class F, class Ts, class R, class... Ps>
struct FormOf<Impl, F, Ts, Signature<R, Ps...>> {
  static_assert(is_same<R, void>, "this kernel form returns void, and writes to its jo::Out views");
  using type = Impl<F, Ts, Types<Ps...>, IndicesTo<sizeof...(Ps)>>;
};

template <class F, class... Ts>
using Whole = typename FormOf<WholeImpl, F, Types<Ts...>, SignatureOf<F, Ts...>>::type;
template <class F, class... Ts>
using Each = typename FormOf<EachImpl, F, Types<Ts...>, SignatureOf<F, Ts...>>::type;

}  // namespace jo::detail
