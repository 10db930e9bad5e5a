// The attention ops: cuts a call into heads, and shares those among threads.
#include "head.h"

namespace products {
namespace {

using jo::Optional;

// An array of shape [head, group, position, key], or of the last two alone.
template <class V>
__attribute__((noinline)) auto grid_of(const jo::Batch<V>& array, int64_t item, int64_t head) {
  const int64_t positions = array.dim(-2), keys = array.dim(-1);
  const int64_t group_step = array.rank() == 4 ? positions * keys : 0;
  return Grid<typename V::Element>{array[item].data() + head * array.dim(1) * group_step,
                                   group_step, positions == 1 ? 0 : keys, keys != 1};
}

template <class Own, class Shared>
auto grid_of(const Optional<Own>& own, const Optional<Shared>& shared, int64_t item, int64_t head) {
  return own      ? grid_of(*own, item, head)
         : shared ? grid_of(*shared, item, head)
                  : Grid<typename Own::Element>{};
}

template <class V>
__attribute__((noinline)) auto query_rows(const jo::Batch<V>& array, int64_t item, int64_t head) {
  const int64_t groups = array.dim(2), width = array.dim(3);
  return HeadRows<typename V::Element>{array[item].data() + head * groups * width,
                                       array.dim(1) * groups * width, groups, width};
}

template <class V>
__attribute__((noinline)) auto key_rows(const jo::Batch<V>& array, int64_t item, int64_t head) {
  return Rows<typename V::Element>{array[item].data() + head * array.dim(2),
                                   array.dim(1) * array.dim(2)};
}

template <class T>
struct Problem {
  using C = jo::Compute<T>;

  In<T, 4> q;
  In<T, 3> k, v;
  Optional<In<C, 4>> bias;
  Optional<In<C, 2>> shared_bias;
  Optional<In<bool, 4>> mask;
  Optional<In<bool, 2>> shared_mask;
  Optional<In<int32_t, 0>> q_length, kv_length;
  Optional<In<bool, 4>> keep;
  Optional<In<bool, 2>> shared_keep;
  double scale;
  int64_t before, after;
  double cap, boost;

  int64_t heads() const { return q.dim(1); }
  int64_t queries() const { return q.dim(0) * q.dim(2); }

  __attribute__((noinline)) Head<T> head(int64_t item, int64_t index) const {
    auto length = [&](const Optional<In<int32_t, 0>>& given, int64_t most) {
      return given ? std::clamp<int64_t>(*(*given)[item], 0, most) : most;
    };
    const int64_t groups = q.dim(2), reach = q.dim(0) + k.dim(0);
    const Pattern<C> pattern{groups,
                             length(q_length, q.dim(0)) * groups,
                             length(kv_length, k.dim(0)),
                             std::clamp(before, -reach, reach),
                             std::clamp(after, -reach, reach),
                             grid_of(bias, shared_bias, item, index),
                             grid_of(mask, shared_mask, item, index),
                             C(cap),
                             grid_of(keep, shared_keep, item, index),
                             keep || shared_keep ? C(boost) : 1};
    return {pattern,
            queries(),
            k.dim(0),
            q.dim(3),
            C(scale),
            query_rows(q, item, index),
            key_rows(k, item, index),
            key_rows(v, item, index)};
  }

  // The fewest tasks for each of `count` heads that keep the threads evenly busy.
  int64_t shares(int64_t count, int64_t threads) const {
    const int64_t most = std::min(divide_up(queries(), kQueries), threads);
    int64_t shares = 1;
    while (shares < most && 8 * count * shares < 7 * round_up(count * shares, threads)) ++shares;
    return shares;
  }

  int64_t grain(int64_t shares) const {
    return 1 + (1 << 18) / ((queries() / shares + 16) * (k.dim(0) + 16) * (q.dim(3) + 8));
  }
};

struct AttentionPlus {
  template <class T>
  __attribute__((noinline)) void operator()(
      jo::Context& ctx, In<T, 4> q, In<T, 3> k, In<T, 3> v, Optional<In<jo::Compute<T>, 4>> bias,
      Optional<In<jo::Compute<T>, 2>> shared_bias, Optional<In<bool, 4>> mask,
      Optional<In<bool, 2>> shared_mask, Optional<In<int32_t, 0>> q_length,
      Optional<In<int32_t, 0>> kv_length, Optional<In<bool, 4>> keep,
      Optional<In<bool, 2>> shared_keep, double scale, int64_t before, int64_t after, double cap,
      double boost, Out<T, 4> out, Out<jo::Compute<T>, 4> normalizers,
      Optional<Out<jo::Compute<T>, 4>> unrounded) const {
    const Problem<T> problem{q,           k,        v,         bias, shared_bias, mask,
                             shared_mask, q_length, kv_length, keep, shared_keep, scale,
                             before,      after,    cap,       boost};
    if (problem.queries() == 0) return;
    const int64_t heads = problem.heads(), count = q.count() * heads;
    const int64_t shares = problem.shares(count, ctx.num_threads());
    ctx.parallel_for(count * shares, problem.grain(shares), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t item = task / shares / heads, head = task / shares % heads;
        with_own_workspace(ctx, [&] {
          forward(ctx, problem.head(item, head), {task % shares, shares},
                  query_rows(out, item, head), query_rows(normalizers, item, head),
                  unrounded ? query_rows(*unrounded, item, head) : HeadRows<jo::Compute<T>>{});
        });
      }
    });
  }
};

template <class C>
__attribute__((noinline)) void add_block(Rows<const C> from, Rows<C> to, int64_t count,
                                         int64_t width) {
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < width; j += kLine<C>) __builtin_prefetch(to[i + 8] + j, 1);
    const C* source = from[i];
    C* target = to[i];
    jo::for_lanes<C>(width, [&](auto j) { j.store(target, j.load(target) + j.load(source)); });
  }
}

struct AttentionPlusGrad {
  template <class T>
  __attribute__((noinline)) void operator()(
      jo::Context& ctx, In<T, 4> q, In<T, 3> k, In<T, 3> v, Optional<In<jo::Compute<T>, 4>> bias,
      Optional<In<jo::Compute<T>, 2>> shared_bias, Optional<In<bool, 4>> mask,
      Optional<In<bool, 2>> shared_mask, Optional<In<int32_t, 0>> q_length,
      Optional<In<int32_t, 0>> kv_length, Optional<In<bool, 4>> keep,
      Optional<In<bool, 2>> shared_keep, In<jo::Compute<T>, 4> out,
      In<jo::Compute<T>, 4> normalizers, In<T, 4> dout, double scale, int64_t before, int64_t after,
      double cap, double boost, bool, Out<T, 4> dq, Acc<T, 3> dk, Acc<T, 3> dv,
      Optional<Acc<jo::Compute<T>, 4>> dbias, Optional<Acc<jo::Compute<T>, 2>> dshared_bias) const {
    using C = jo::Compute<T>;
    const Problem<T> problem{q,           k,        v,         bias, shared_bias, mask,
                             shared_mask, q_length, kv_length, keep, shared_keep, scale,
                             before,      after,    cap,       boost};
    if (problem.queries() == 0 || problem.heads() == 0) return;
    const int64_t heads = problem.heads(), groups = q.dim(2), keys = k.dim(0), width = q.dim(3);
    // Heads run side by side only if they add to different memory.
    const bool items_meet = !dk.contiguous() || !dv.contiguous() || (dbias && !dbias->contiguous());
    const int64_t together = dshared_bias ? 1 : items_meet ? heads : q.count() * heads;
    const int64_t shares = problem.shares(together, ctx.num_threads());

    auto run_head = [&](int64_t item, int64_t head) {
      const Grid<C> target = grid_of(dbias, dshared_bias, item, head);
      const bool sums_positions = target && !target.position_step;
      const int64_t columns = target.key_step ? keys : 1;
      auto* parts = ctx.workspace<KeyGrads<C>>(shares);
      for (int64_t s = 0; s < shares; ++s) {
        parts[s] = {padded_rows<C>(ctx, keys, width), padded_rows<C>(ctx, keys, width), target};
        if (!sums_positions) continue;
        parts[s].dbias = {ctx.workspace<C>(groups * columns), columns, 0, target.key_step};
        std::fill_n(parts[s].dbias.data, groups * columns, C(0));
      }
      ctx.parallel_for(shares, problem.grain(shares), [&](int64_t begin, int64_t end) {
        for (int64_t s = begin; s < end; ++s) {
          backward(ctx, problem.head(item, head), {s, shares}, query_rows(out, item, head),
                   query_rows(normalizers, item, head), query_rows(dout, item, head),
                   query_rows(dq, item, head), parts[s]);
        }
      });
      for (int64_t s = 0; s < shares; ++s) {
        add_block<C>(parts[s].dk, key_rows(dk, item, head), keys, width);
        add_block<C>(parts[s].dv, key_rows(dv, item, head), keys, width);
        if (!sums_positions) continue;
        add_block<C>({parts[s].dbias.data, columns}, {target.data, target.group_step}, groups,
                     columns);
      }
    };
    for (int64_t first = 0; first < q.count() * heads; first += together) {
      ctx.parallel_for(together, problem.grain(1), [&](int64_t begin, int64_t end) {
        for (int64_t at = first + begin; at < first + end; ++at) {
          with_own_workspace(ctx, [&] { run_head(at / heads, at % heads); });
        }
      });
    }
  }
};

struct Attention {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 4> q, In<T, 3> k, In<T, 3> v,
                  Optional<In<jo::Compute<T>, 4>> bias, Optional<In<jo::Compute<T>, 2>> shared_bias,
                  Optional<In<bool, 4>> mask, Optional<In<bool, 2>> shared_mask,
                  Optional<In<int32_t, 0>> q_length, Optional<In<int32_t, 0>> kv_length,
                  double scale, int64_t before, int64_t after, Out<T, 4> out,
                  Out<jo::Compute<T>, 4> normalizers,
                  Optional<Out<jo::Compute<T>, 4>> unrounded) const {
    AttentionPlus{}.operator()<T>(ctx, q, k, v, bias, shared_bias, mask, shared_mask, q_length,
                                  kv_length, {}, {}, scale, before, after, 0, 1, out, normalizers,
                                  unrounded);
  }
};

struct AttentionGrad {
  template <class T>
  void operator()(jo::Context& ctx, In<T, 4> q, In<T, 3> k, In<T, 3> v,
                  Optional<In<jo::Compute<T>, 4>> bias, Optional<In<jo::Compute<T>, 2>> shared_bias,
                  Optional<In<bool, 4>> mask, Optional<In<bool, 2>> shared_mask,
                  Optional<In<int32_t, 0>> q_length, Optional<In<int32_t, 0>> kv_length,
                  In<jo::Compute<T>, 4> out, In<jo::Compute<T>, 4> normalizers, In<T, 4> dout,
                  double scale, int64_t before, int64_t after, bool for_bias, Out<T, 4> dq,
                  Acc<T, 3> dk, Acc<T, 3> dv, Optional<Acc<jo::Compute<T>, 4>> dbias,
                  Optional<Acc<jo::Compute<T>, 2>> dshared_bias) const {
    AttentionPlusGrad{}.operator()<T>(ctx, q, k, v, bias, shared_bias, mask, shared_mask, q_length,
                                      kv_length, {}, {}, out, normalizers, dout, scale, before,
                                      after, 0, 1, for_bias, dq, dk, dv, dbias, dshared_bias);
  }
};

}  // namespace

// There are `h` key heads, each for `g` query heads. A bias or mask that is the same for all heads
// is an argument of its own, since it must not be split with them. Its last two sizes may be 1.
// Backward subtracts dout . out from numbers of its own size, so a half type keeps `out` unrounded.
#define INPUTS                                                                      \
  "q: T[t, h, g, d], k: T[s, h, d], v: T[s, h, d], "                                \
  "bias: compute[T][h, g, bt, bs] | None, shared_bias: compute[T][bt, bs] | None, " \
  "mask: bool[h, g, mt, ms] | None, shared_mask: bool[mt, ms] | None, "             \
  "q_length: int32 | None, kv_length: int32 | None"
#define RESULTS                                                  \
  " -> (out: T[t, h, g, d], normalizer: compute[T][t, h, g, 2]," \
  " unrounded: saved compute[T][t, h, g, d] | None)"
#define SAVED \
  ", out: compute[T][t, h, g, d], normalizer: compute[T][t, h, g, 2], dout: T[t, h, g, d]"
#define GRADIENTS                                                                         \
  " -> (dq: T[t, h, g, d], dk: like k, dv: like v, dbias: like bias, dshared_bias: like " \
  "shared_bias)"
#define WINDOW ", *, scale: float, before: int, after: int"
// The "plus" ops also have dropout and a cap on the scores, as Pattern describes them.
#define KEEP ", keep: bool[h, g, kt, ks] | None, shared_keep: bool[kt, ks] | None"
#define PLUS ", cap: float, boost: float"

JO_LIBRARY(m) {
  auto declare = [&](const char* schema, auto kernel) {
    m.op(schema).cpu(kernel).parallel("h").parallel("g");
  };
  declare("attention(" INPUTS WINDOW ")" RESULTS, Attention{});
  declare("attention_grad(" INPUTS SAVED WINDOW ", for_bias: bool)" GRADIENTS, AttentionGrad{});
  declare("attention_plus(" INPUTS KEEP WINDOW PLUS ")" RESULTS, AttentionPlus{});
  declare("attention_plus_grad(" INPUTS KEEP SAVED WINDOW PLUS ", for_bias: bool)" GRADIENTS,
          AttentionPlusGrad{});
}

}  // namespace products

#undef INPUTS
#undef RESULTS
#undef SAVED
#undef GRADIENTS
#undef WINDOW
#undef KEEP
#undef PLUS
