// The cross entropy of the logits x w, which exist only a block at a time. Backward needs nothing
// of forward's and gives the losses too, so a step that knows its cotangent runs backward alone.
#include <utility>

#include "copy.h"
#include "gemm.h"
#include "stacks.h"
#include "weight.h"

namespace products {
namespace {

// Forward takes the most rows at a time. Backward holds their logits, so it takes what fits its
// buffer, but enough to be worth a pass over the weights.
constexpr int64_t kMostRows = 2048, kFewestRows = 256, kBufferBytes = 64 << 20;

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

// Some rows that share their weights.
template <class T>
struct Tokens {
  using C = jo::Compute<T>;

  int64_t count, width, classes;
  Matrix x, w;
  Rows<const int32_t> labels;
  Rows<C> losses;

  bool has_class(int64_t row) const { return 0 <= *labels[row] && *labels[row] < classes; }

  // Sets the losses and calls then(row, normalizer) for each. It keeps the logits, given where.
  template <class F>
  void score(const jo::Context& ctx, Rows<C> logits, F then) const {
    const int64_t blocks = divide_up(classes, kBlockColumns);
    const Rows<Normalizer<C>> parts{ctx.workspace<Normalizer<C>>(count * blocks), blocks};
    // A label that is no class picks nothing, and so leaves NaN.
    C* picked = ctx.workspace<C>(count);
    std::fill_n(picked, count, C(__builtin_nan("")));
    auto reduce = [&](const Piece<C>& piece) {
      const int64_t at = *labels[piece.row] - piece.column;
      if (0 <= at && at < piece.count) picked[piece.row] = piece.values[at];
      if (logits.data) copy_row(piece.values, logits[piece.row] + piece.column, piece.count);
      for (int64_t j = 0; j < piece.count; j += kBlockColumns) {
        parts[piece.row][(piece.column + j) / kBlockColumns] =
            normalizer_of(piece.values + j, std::min(kBlockColumns, piece.count - j));
      }
    };
    multiply<C>(ctx, {count, classes, width, true}, x, w, {logits, reduce});
    ctx.parallel_for(count, 1 + 512 / (1 + blocks), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const Normalizer<C> normalizer = merge(parts[i], blocks);
        *losses[i] = (normalizer.top - picked[i]) + jo::log(normalizer.total);
        then(i, normalizer);
      }
    });
  }
};

// Calls f(begin, tokens) for each block of a product's rows, of which none has more than `most`.
template <class T, class F>
void for_tokens(const jo::Context& ctx, const Stacks& stacks, int64_t first, int64_t most,
                const In<T, 1>& x, const In<T, 2>& w, const In<int32_t, 0>& labels,
                const Out<jo::Compute<T>, 0>& loss, F f) {
  const int64_t size = divide_up(stacks.height(), divide_up(stacks.height(), most));
  for (int64_t i = 0; i < stacks.height(); i += size) {
    const auto xs = stacks.rows(x, first).from(i);
    with_own_workspace(ctx, [&] {
      f(i, Tokens<T>{std::min(size, stacks.height() - i), w.dim(0), w.dim(1),
                     Matrix(xs.data, xs.step), Matrix(w[first].data(), w.dim(1)),
                     stacks.rows(labels, first).from(i), stacks.rows(loss, first).from(i)});
    });
  }
}

struct CrossEntropy {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 1> x, In<T, 2> w, In<int32_t, 0> labels,
                  Out<jo::Compute<T>, 0> loss) const {
    const Stacks stacks(w);
    stacks.for_each(ctx, [&](int64_t first) {
      for_tokens(ctx, stacks, first, kMostRows, x, w, labels, loss,
                 [&](int64_t, const Tokens<T>& tokens) { tokens.score(ctx, {}, [](auto...) {}); });
    });
  }
};

// dx = dlogits w'. The label's term is by far the largest, and a sum that held it would round all
// that follow coarsely, so it is taken out of `dlogits` and added last.
template <class T, class C>
void pull_to_input(const jo::Context& ctx, const Tokens<T>& tokens, Rows<C> dlogits, const T* w,
                   Rows<T> dx) {
  C* apart = ctx.workspace<C>(tokens.count);
  for (int64_t i = 0; i < tokens.count; ++i) {
    apart[i] = tokens.has_class(i) ? std::exchange(dlogits[i][*tokens.labels[i]], C(0)) : 0;
  }
  auto finish = [&](const Piece<C>& piece) {
    for (int64_t j = 0; j < piece.count && apart[piece.row] != 0; ++j) {
      const T weight = w[(piece.column + j) * tokens.classes + *tokens.labels[piece.row]];
      piece.values[j] += apart[piece.row] * C(weight);
    }
    copy_row(piece.values, dx[piece.row] + piece.column, piece.count);
  };
  multiply<C>(ctx, {tokens.count, tokens.width, tokens.classes}, {dlogits.data, dlogits.step},
              tokens.w.transposed(), {dx, finish});
}

struct CrossEntropyGrad {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 1> x, In<T, 2> w, In<int32_t, 0> labels,
                  In<jo::Compute<T>, 0> dloss, bool, bool, Out<jo::Compute<T>, 0> loss,
                  jo::Optional<Out<T, 1>> dx, jo::Optional<Acc<T, 2>> dw) const {
    using C = jo::Compute<T>;
    const Stacks stacks = dw ? Stacks(*dw) : Stacks(w);
    const int64_t width = w.dim(0), classes = w.dim(1);
    const int64_t step = (divide_up(classes, kLine<C>) | 1) * kLine<C>;
    const int64_t most =
        std::clamp<int64_t>(kBufferBytes / sizeof(C) / step, kFewestRows, kMostRows);
    stacks.for_each_adding(ctx, [&](int64_t first) {
      auto run = [&](int64_t begin, const Tokens<T>& tokens) {
        const auto pulls = stacks.rows(dloss, first).from(begin);
        const Rows<C> logits{ctx.workspace<C>(tokens.count * step), step};
        tokens.score(ctx, logits, [&](int64_t i, Normalizer<C> normalizer) {
          C* row = logits[i];
          if (!tokens.has_class(i)) return void(std::fill_n(row, classes, C(0)));
          const C top = normalizer.top, scale = *pulls[i] / normalizer.total;
          jo::for_lanes<C>(
              classes, [&](auto j) { j.store(row, softmax_weight(j.load(row) - top) * scale); });
          row[*tokens.labels[i]] -= *pulls[i];
        });
        if (dw) {
          multiply(ctx, {width, classes, tokens.count}, tokens.x.transposed(), {logits.data, step},
                   add_to(Rows<C>{(*dw)[first].data(), classes}));
        }
        if (dx) {
          pull_to_input(ctx, tokens, logits, w[first].data(), stacks.rows(*dx, first).from(begin));
        }
      };
      for_tokens(ctx, stacks, first, most, x, w, labels, loss, run);
    });
  }
};

}  // namespace

JO_LIBRARY(m) {
  m.op("linear_cross_entropy(x: T[k], w: T[k, n], labels: int32) -> compute[T]")
      .cpu(CrossEntropy{});
  m.op("linear_cross_entropy_grad(x: T[k], w: T[k, n], labels: int32, dloss: compute[T], *,"
       " for_x: bool, for_w: bool) -> (loss: compute[T], dx: T[k] | None, dw: like w)")
      .cpu(CrossEntropyGrad{});
}

}  // namespace products
