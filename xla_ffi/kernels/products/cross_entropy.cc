// The cross entropy of the logits x w, which exist only a block at a time. Forward keeps each row's
// maximum and its sum of weights, and backward computes the logits again.
#include "copy.h"
#include "gemm.h"
#include "stacks.h"
#include "weight.h"

namespace products {
namespace {

// A block of logits. Its gradient should stay in the last-level cache between the three products.
constexpr int64_t kTokens = 2048, kClasses = 1024;

template <class C>
struct Normalizer {
  C top, total;
};

template <class C>
Normalizer<C> normalizer_of(C* logits, int64_t count) {
  using V = jo::Vec<C, 2 * jo::lanes<C>>;
  const int64_t padded = round_up(count, V::size);
  std::fill(logits + count, logits + padded, kMinusInfinity<C>);
  V tops = kMinusInfinity<C>, totals = 0;
  for (int64_t j = 0; j < padded; j += V::size) tops = larger(V::load(logits + j), tops);
  const C top = jo::reduce_max(tops);
  const V shift = shift_for<C>(V(top));
  for (int64_t j = 0; j < padded; j += V::size) {
    totals += softmax_weight(V::load(logits + j) - shift);
  }
  return {top, jo::reduce_sum(totals)};
}

template <class C>
Normalizer<C> merge(const Normalizer<C>* parts, int64_t count) {
  C top = kMinusInfinity<C>;
  for (int64_t i = 0; i < count; ++i) top = std::max(top, parts[i].top);
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += parts[i].total * jo::exp(parts[i].top - top);
  return {top, C(total)};
}

struct CrossEntropy {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 1> x, In<T, 2> w, In<int32_t, 0> labels,
                  Out<jo::Compute<T>, 0> loss, Out<jo::Compute<T>, 1> normalizers) const {
    using C = jo::Compute<T>;
    const Stacks stacks(w);
    const int64_t classes = w.dim(1), blocks = divide_up(classes, kBlockColumns);
    auto run = [&](int64_t first, int64_t begin, int64_t count) {
      const auto xs = stacks.rows(x, first).from(begin);
      const auto targets = stacks.rows(labels, first).from(begin);
      const Rows<Normalizer<C>> parts{ctx.workspace<Normalizer<C>>(count * blocks), blocks};
      // A label that is no class picks nothing, and so leaves NaN.
      C* picked = ctx.workspace<C>(count);
      std::fill_n(picked, count, C(__builtin_nan("")));
      auto reduce = [&](const Piece<C>& piece) {
        const int64_t at = *targets[piece.row] - piece.column;
        if (0 <= at && at < piece.count) picked[piece.row] = piece.values[at];
        for (int64_t j = 0; j < piece.count; j += kBlockColumns) {
          parts[piece.row][(piece.column + j) / kBlockColumns] =
              normalizer_of(piece.values + j, std::min(kBlockColumns, piece.count - j));
        }
      };
      multiply<C>(ctx, {count, classes, w.dim(0), true}, {xs.data, xs.step},
                  {w[first].data(), classes}, {Rows<C>{}, reduce});
      const auto losses = stacks.rows(loss, first).from(begin);
      const auto kept = stacks.rows(normalizers, first).from(begin);
      ctx.parallel_for(count, 1 + 2048 / (1 + blocks), [&](int64_t from, int64_t to) {
        for (int64_t i = from; i < to; ++i) {
          const auto [top, total] = merge(parts[i], blocks);
          *losses[i] = (top - picked[i]) + jo::log(total);
          kept[i][0] = top, kept[i][1] = total;
        }
      });
    };
    stacks.for_each(ctx, [&](int64_t first) {
      for (int64_t i = 0; i < stacks.height(); i += kTokens) {
        with_own_workspace(ctx, [&] { run(first, i, std::min(kTokens, stacks.height() - i)); });
      }
    });
  }
};

struct CrossEntropyGrad {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 1> x, In<T, 2> w, In<int32_t, 0> labels,
                  In<jo::Compute<T>, 1> normalizers, In<jo::Compute<T>, 0> dloss, bool, bool,
                  jo::Optional<Out<T, 1>> dx, jo::Optional<jo::Batch<jo::Acc<T, 2>>> dw) const {
    using C = jo::Compute<T>;
    const Stacks stacks = dw ? Stacks(*dw) : Stacks(w);
    const int64_t width = w.dim(0), classes = w.dim(1);
    auto run = [&](int64_t first, int64_t begin, int64_t count) {
      const auto xs = stacks.rows(x, first).from(begin);
      const auto targets = stacks.rows(labels, first).from(begin);
      const auto kept = stacks.rows(normalizers, first).from(begin);
      const auto pulls = stacks.rows(dloss, first).from(begin);
      const int64_t step = std::min(classes, kClasses) + kLine<C>;
      const Rows<C> dlogits{ctx.workspace<C>(count * step), step};
      const Rows<C> sums{ctx.workspace<C>(dx ? count * width : 0), width};
      if (dx) std::fill_n(sums.data, count * width, C(0));

      for (int64_t start = 0; start < classes; start += kClasses) {
        const int64_t span = std::min(kClasses, classes - start);
        auto differentiate = [&](const Piece<C>& piece) {
          const int64_t label = *targets[piece.row], at = label - start - piece.column;
          const C pull = 0 <= label && label < classes ? *pulls[piece.row] : 0;
          const C top = kept[piece.row][0], total = kept[piece.row][1], scale = pull / total;
          const C* logits = piece.values;
          C* to = dlogits[piece.row] + piece.column;
          jo::for_lanes<C>(piece.count, [&](auto j) {
            j.store(to, softmax_weight(j.load(logits) - top) * scale);
          });
          if (0 <= at && at < piece.count) to[at] -= pull;
        };
        const Matrix left(xs.data, xs.step), right(w[first].data() + start, classes);
        const Matrix pulled(dlogits.data, step);
        multiply<C>(ctx, {count, span, width}, left, right, {dlogits, differentiate});
        if (dx) multiply(ctx, {count, width, span}, pulled, right.transposed(), add_to(sums));
        if (!dw) continue;
        const Rows<C> target{(*dw)[first].data() + start, classes};
        multiply(ctx, {width, span, count}, left.transposed(), pulled, add_to(target));
      }
      for (int64_t i = 0; dx && i < count; ++i) {
        copy_row(sums[i], stacks.rows(*dx, first)[begin + i], width);
      }
    };
    stacks.for_each_adding(ctx, [&](int64_t first) {
      for (int64_t i = 0; i < stacks.height(); i += kTokens) {
        with_own_workspace(ctx, [&] { run(first, i, std::min(kTokens, stacks.height() - i)); });
      }
    });
  }
};

}  // namespace

JO_LIBRARY(m) {
  m.op("linear_cross_entropy(x: T[k], w: T[k, n], labels: int32)"
       " -> (loss: compute[T], normalizer: saved compute[T][2])")
      .cpu(CrossEntropy{});
  m.op("linear_cross_entropy_grad(x: T[k], w: T[k, n], labels: int32, normalizer: compute[T][2],"
       " dloss: compute[T], *, for_x: bool, for_w: bool) -> (dx: T[k] | None, dw: like w)")
      .cpu(CrossEntropyGrad{});
}

}  // namespace products
