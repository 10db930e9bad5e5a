// All of op.h, and kernel parameters for `csr` and `rows` arrays. See docs/sparse.md.
#pragma once

#include "op.h"
#include "sparse/structure.h"
#include "sparse/views.h"

namespace jo::detail {

// Binds the four slots that abi.h describes.
template <class V, int32_t Role, class T, class I>
struct SparseParam {
  static constexpr bool is_input = Role == JO_ROLE_CSR_IN || Role == JO_ROLE_ROWS_IN;
  static constexpr bool compressed = Role == JO_ROLE_CSR_IN || Role == JO_ROLE_CSR_OUT;
  static constexpr JoParam param{Role, Packing<T>::dtype, dtype_code<I>(), false, false, is_dual<T>,
                                 0};

  static Batch<V> bind(Cursor& at) {
    auto next = [&] { return *at.next(is_input ? JO_ROLE_IN : JO_ROLE_OUT).arrays; };
    using Data = View<If<is_input, const T, T>, compressed ? 1 : 2>;
    using Indices = Batch<View<If<is_input, const I, I>, 1>>;
    Batch<V> batch;
    batch.data = Array<Data>::bind(at.call, next());
    batch.indices = Indices(at.call, next());
    JoArray ends = next();
    if (!compressed) ends.shape[0] = ends.rank = 1;
    batch.ends = Indices(at.call, ends);
    const JoArray shape = next();
    batch.shape = Extents<2>(shape.shape + 1, 2);
    if constexpr (is_input) {
      const Structures<I> all{batch.indices, batch.ends, compressed, batch.dim(compressed ? 1 : 0),
                              ++at.sparse};
      at.on_device || at.for_cuda ? DeviceCheck<I>::run(Context(at.call, true), all) : all.check();
    }
    return batch;
  }
};

template <class T, class I>
struct WholeParam<Batch<CsrIn<T, I>>> : SparseParam<CsrIn<T, I>, JO_ROLE_CSR_IN, T, I> {};
template <class T, class I>
struct WholeParam<Batch<CsrOut<T, I>>> : SparseParam<CsrOut<T, I>, JO_ROLE_CSR_OUT, T, I> {};
template <class T, class I>
struct WholeParam<Batch<RowsIn<T, I>>> : SparseParam<RowsIn<T, I>, JO_ROLE_ROWS_IN, T, I> {};
template <class T, class I>
struct WholeParam<Batch<RowsOut<T, I>>> : SparseParam<RowsOut<T, I>, JO_ROLE_ROWS_OUT, T, I> {};

template <class V>
struct EachSparse : WholeParam<Batch<V>> {
  static constexpr bool on_device = true;
  JO_FN static V pick(const Batch<V>& batch, int64_t item, int64_t) { return batch[item]; }
};

template <class T, class I>
struct EachParam<CsrIn<T, I>> : EachSparse<CsrIn<T, I>> {};
template <class T, class I>
struct EachParam<CsrOut<T, I>> : EachSparse<CsrOut<T, I>> {};
template <class T, class I>
struct EachParam<RowsIn<T, I>> : EachSparse<RowsIn<T, I>> {};
template <class T, class I>
struct EachParam<RowsOut<T, I>> : EachSparse<RowsOut<T, I>> {};

}  // namespace jo::detail
