// Binds the parameters of `.each`, `.cpu` and `.cuda` kernels to a call.
//
// Arguments, results and attributes each come in the schema's order, and may interleave freely,
// since a parameter's type says which it is. The loader has checked them against the schema.
#pragma once

#include "../context.h"
#include "../dual.h"
#include "../random.h"
#include "../views.h"
#include "attributes.h"

namespace jo::detail {

// Hands out the parts of a call in order.
struct Cursor : Target {
  bool for_cuda = false;  // The kernel is a `.cuda` one, whose workspace is on the device.
  int64_t threads = 1;    // How many items may be in flight, each with scratch of its own.
  int arg = 0, mut = 0, result = 0, attr = 0, scratch = 0, sparse = 0;

  const JoSlot& next(int32_t role) {
    if (role == JO_ROLE_OUT || role == JO_ROLE_ACC) return call.results[result++];
    const JoSlot& slot = call.args[arg++];
    return role == JO_ROLE_MUT ? call.results[mut++] : slot;
  }
};

template <class T>
struct Packing {
  static constexpr int32_t dtype = dtype_code<T>();
  static constexpr int axes = 0;
};
template <class T>
struct Packing<Dual<T, 1>> {
  static_assert(sizeof(Dual<T, 1>) == 3 * sizeof(T), "the ABI fixes this layout");
  static constexpr int32_t dtype = is_same<T, float> ? JO_UINT32 : JO_UINT64;
  static constexpr int axes = 1;
};

template <class V>
struct Packing<Dual<V, taped>> : Packing<typename Dual<V, taped>::Scalar> {
  static_assert(sizeof(Dual<V, taped>) == sizeof(V) + alignof(V), "the ABI fixes this layout");
};

template <class V>
struct Array {
  static constexpr bool is_array = false;
};

template <class V, int32_t Role, class T, int Rank>
struct ArrayOf {
  static constexpr bool is_array = true;
  static constexpr JoParam param{Role, Packing<T>::dtype, Rank, false, false, is_dual<T>, 0};
  static Batch<V> bind(const JoCall& call, const JoArray& array) {
    if constexpr (Packing<T>::axes == 0) {
      return Batch<V>(call, array);
    } else {
      JoArray items = array;
      items.rank -= Packing<T>::axes;
      return Batch<V>(call, items);
    }
  }
};

template <class T, int Rank>
struct Array<View<T, Rank>>
    : ArrayOf<View<T, Rank>, is_same<T, const T> ? JO_ROLE_IN : JO_ROLE_OUT, Plain<T>, Rank> {};
template <class T, int Rank>
struct Array<Mut<T, Rank>> : ArrayOf<Mut<T, Rank>, JO_ROLE_MUT, T, Rank> {};
template <class T, int Rank>
struct Array<Acc<T, Rank>> : ArrayOf<Acc<T, Rank>, JO_ROLE_ACC, Compute<T>, Rank> {};

template <class T>
constexpr JoParam handled(JoParam param, JoHandling way) {
  static_assert(!is_dual<Plain<T>>, ".autodiff() takes no jo::ColumnMajor or jo::Consumed");
  param.handling |= way;
  return param;
}

template <class T, int Rank>
struct Array<Consumed<T, Rank>> : ArrayOf<Consumed<T, Rank>, JO_ROLE_MUT, T, Rank> {
  static constexpr JoParam param = handled<T>(Array<Mut<T, Rank>>::param, JO_HANDLING_CONSUMED);
};

template <class V>
struct Array<ColumnMajor<V>> {
  static_assert(Array<V>::param.rank == 2 && !is_acc<V>,
                "jo::ColumnMajor takes a jo::In, Out, Mut or Consumed of rank 2");
  static constexpr bool is_array = true;
  static constexpr JoParam param =
      handled<typename V::Element>(Array<V>::param, JO_HANDLING_COLUMN_MAJOR);
  static Batch<ColumnMajor<V>> bind(const JoCall& call, const JoArray& transposed) {
    JoArray array = transposed;
    array.shape[0] = transposed.shape[1], array.shape[1] = transposed.shape[0];
    return {call, array};
  }
};

template <>
struct Array<Key> : ArrayOf<Key, JO_ROLE_KEY, uint32_t, 1> {};

// A parameter of a kernel that takes the whole call.
template <class P, class = int>
struct WholeParam {
  static constexpr JoParam param = Attribute<P>::describe();
  static P bind(Cursor& at) { return Attribute<P>::read(at, at.call.attrs[at.attr++]); }
};

template <class V>
struct WholeParam<Batch<V>> {
  static constexpr JoParam param = Array<V>::param;
  static Batch<V> bind(Cursor& at) { return Array<V>::bind(at.call, *at.next(param.role).arrays); }
};

template <class V>
struct WholeParam<Optional<Batch<V>>> {
  static constexpr JoParam param = optional(Array<V>::param);
  static Optional<Batch<V>> bind(Cursor& at) {
    const JoSlot& slot = at.next(param.role);
    if (slot.count == 0) return {};
    return Array<V>::bind(at.call, *slot.arrays);
  }
};

template <class V>
struct WholeParam<List<Batch<V>>> {
  static constexpr JoParam param = list_of(Array<V>::param);
  static List<Batch<V>> bind(Cursor& at) {
    const JoSlot& slot = at.next(param.role);
    return at.list<Batch<V>>(slot.count,
                             [&](int64_t k) { return Array<V>::bind(at.call, slot.arrays[k]); });
  }
};

template <>
struct WholeParam<Context> {
  static constexpr JoParam param{JO_ROLE_CONTEXT, 0, 0, false, false, false, 0};
  static Context bind(Cursor& at) { return Context(at.call, at.for_cuda); }
};

// A parameter of a kernel that takes one item: bound once, then picked for each item.
template <class P, class = int>
struct EachParam : WholeParam<P> {
  static constexpr bool on_device = Attribute<P>::on_device;
  JO_FN static const P& pick(const P& value, int64_t, int64_t) { return value; }
};

template <class V>
struct EachParam<V, EnableIf<Array<V>::is_array>> : WholeParam<Batch<V>> {
  static constexpr bool on_device = true;
  JO_FN static V pick(const Batch<V>& batch, int64_t item, int64_t) { return batch[item]; }
};

template <class V>
struct EachParam<Optional<V>, EnableIf<Array<V>::is_array>> : WholeParam<Optional<Batch<V>>> {
  static constexpr bool on_device = true;
  JO_FN static Optional<V> pick(const Optional<Batch<V>>& batch, int64_t item, int64_t) {
    return batch ? Optional<V>(batch[item]) : Optional<V>();
  }
};

template <class V>
struct EachParam<List<V>, EnableIf<Array<V>::is_array>> : WholeParam<List<Batch<V>>> {
  static constexpr bool on_device = true;
  JO_FN static List<V> pick(const List<Batch<V>>& batches, int64_t item, int64_t) {
    return {batches, item};
  }
};

template <>
struct EachParam<Context> : WholeParam<Context> {
  static constexpr bool on_device = false;
  JO_FN static const Context& pick(const Context& context, int64_t, int64_t) { return context; }
};

template <class T>
struct EachParam<Scratch<T>> {
  static constexpr bool on_device = true;
  static constexpr JoParam param{JO_ROLE_SCRATCH, 0, 1, false, false, false, 0};
  static Scratch<T> bind(Cursor& at) {
    int64_t size = Attribute<int64_t>::read(at, at.call.attrs[at.scratch++]);
    return Scratch<T>(allocate<T>(at.call, size * at.threads, at.on_device), Extents<1>(&size, 1));
  }
  JO_FN static Scratch<T> pick(const Scratch<T>& all, int64_t, int64_t thread) {
    return Scratch<T>(all.data() + thread * all.size(), all);
  }
};

// Params are WholeParam or EachParam.
template <class... Params>
struct Binder {
  static constexpr int count(int32_t role) { return (0 + ... + (Params::param.role == role)); }
  // The last entry only keeps the array from being empty.
  static constexpr JoParam params[] = {Params::param..., JoParam{}};
  static constexpr int size = sizeof...(Params);

  using Bound = Tuple<decltype(Params::bind(*static_cast<Cursor*>(nullptr)))...>;

  static Bound bind(const Target& target, int64_t threads = 1, bool for_cuda = false) {
    Cursor at{target};
    at.threads = threads;
    at.for_cuda = for_cuda;
    at.result = count(JO_ROLE_MUT);
    at.scratch = int(target.call.num_attrs) - count(JO_ROLE_SCRATCH);
    return Bound{{Params::bind(at)}...};
  }
};

}  // namespace jo::detail
