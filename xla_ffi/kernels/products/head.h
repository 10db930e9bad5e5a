// Attention for the queries that share one key head, forward and backward, in the manner of
// FlashAttention: the softmax runs over blocks of keys, and backward computes the scores again.
#pragma once

#include "few_queries.h"
#include "hidden.h"

namespace products {

// One key head's rows of an array of shape [position, head, group, width].
template <class T>
struct HeadRows {
  T* data;
  int64_t position_step, groups, width;

  T* operator[](int64_t query) const {
    if (groups == 1) return data + query * position_step;
    return data + query / groups * position_step + query % groups * width;
  }
  void list(Range queries, T** rows) const {
    for (int64_t r = queries.begin; r < queries.end; ++r) rows[r - queries.begin] = (*this)[r];
  }
};

template <class T>
struct Head {
  using C = jo::Compute<T>;

  Pattern<C> pattern;
  int64_t all_queries, all_keys, width;
  C scale;
  HeadRows<const T> q;
  Rows<const T> k, v;
};

// The blocks of queries that one task takes: every `stride`th, so that under a causal mask all
// tasks have as much work.
struct Share {
  int64_t index, stride;

  template <class F>
  void for_blocks(int64_t queries, F f) const {
    for (int64_t r = index * kQueries; r < queries; r += stride * kQueries) {
      f(Range{r, std::min(r + kQueries, queries)});
    }
  }
};

// Rows that a power of two separates would use few of a cache's sets, so these are padded.
template <class C>
__attribute__((noinline)) Rows<C> padded_rows(const jo::Context& ctx, int64_t count,
                                              int64_t width) {
  const int64_t step = (divide_up(round_up(width, kPanel<C>), kLine<C>) | 1) * kLine<C>;
  return {ctx.workspace<C>(count * step), step};
}

// A head's keys and values, copied side by side as its queries come to need them.
template <class T>
class Keys {
  using C = jo::Compute<T>;

 public:
  Keys(const jo::Context& ctx, const Head<T>& head, int64_t count)
      : k(padded_rows<C>(ctx, count, head.width)),
        v(padded_rows<C>(ctx, count, head.width)),
        head_(head) {}

  __attribute__((noinline)) void load_for(Range queries) {
    // Later queries never see earlier keys.
    const Range keys = head_.pattern.keys_of(queries).within({loaded_, head_.all_keys});
    for (int64_t i = keys.begin; i < keys.end; ++i) {
      for (int64_t j = 0; j < head_.width; j += kLine<T>) {
        __builtin_prefetch(head_.k[i + 6] + j), __builtin_prefetch(head_.v[i + 6] + j);
      }
      copy_row(head_.k[i], k[i], head_.width), copy_row(head_.v[i], v[i], head_.width);
      loaded_ = i + 1;
    }
  }

  const Rows<C> k, v;

 private:
  const Head<T>& head_;
  int64_t loaded_ = 0;
};

// A block of queries with one in each lane: panel after panel, each of `width` rows.
template <class C>
class Lanes {
  static constexpr int P = kPanel<C>;

 public:
  Lanes(const jo::Context& ctx, int64_t width)
      : data_(ctx.workspace<C>(kQueries * width)), width_(width) {}

  Rows<C> operator[](int64_t panel) const { return {data_ + panel * P * width_, P}; }
  void clear(int64_t panels) const { std::fill_n(data_, panels * P * width_, C(0)); }

  template <class T>
  __attribute__((noinline)) void load(HeadRows<const T> from, Range queries, C scale) const {
    const T* rows[kQueries];
    from.list(queries, rows);
    for (int64_t r = 0; r < queries.size(); ++r) {
      for (int64_t j = 0; j < width_; j += kLine<T>) __builtin_prefetch(rows[r] + j);
    }

    for (int64_t r = 0; r < queries.size(); r += P) {
      const int64_t count = std::min<int64_t>(P, queries.size() - r);
      if (count < P) std::fill_n((*this)[r / P].data, P * width_, C(0));
      transpose<C>(rows + r, (*this)[r / P], count, width_, scale);
    }
  }

  // Goes through `buffer`, so that each row of the target is written at once.
  template <class T>
  __attribute__((noinline)) void store(HeadRows<T> to, Range queries, C scale,
                                       Rows<C> buffer) const {
    for (int64_t r = 0; r < queries.size(); r += P) {
      transpose<C>(Rows<const C>((*this)[r / P]), buffer, width_, P, scale);
      for (int64_t i = 0; i < std::min<int64_t>(P, queries.size() - r); ++i) {
        copy_row(buffer[i], to[queries.begin + r + i], width_);
      }
    }
  }

 private:
  C* data_;
  int64_t width_;
};

// Sets `out` to the attention of a block of queries, and `tops` and `totals` to their softmax's
// maximum and denominator. A query that sees no key gets a total of 0, and zeros.
template <class C>
void attend(const Pattern<C>& pattern, Range queries, int64_t width, const Lanes<C>& q,
            Rows<const C> k, Rows<const C> v, const Lanes<C>& out, C* tops, C* totals) {
  constexpr int P = kPanel<C>;
  using V = jo::Vec<C, P>;
  const Panels<C> panels(pattern, queries);
  alignas(64) C tile[kKeys * P];
  Flags<C> kept;
  out.clear(panels.count);
  std::fill_n(tops, kQueries, kMinusInfinity<C>);
  std::fill_n(totals, kQueries, C(0));
  auto rescale = [&](Rows<C> rows, V factor) {
    for (int64_t j = 0; j < width; ++j) (V::load(rows[j]) * factor).store(rows[j]);
  };

  const Range keys = pattern.keys_of(queries);
  for (int64_t first = keys.begin; first < keys.end; first += kKeys) {
    for (int64_t p = 0; p < panels.count; ++p) {
      const Range seen = panels.at[p].score({first, first + kKeys}, k, q[p], width, {tile, P});
      if (seen.empty()) continue;
      const Rows<C> scores{tile + (seen.begin - first) * P, P};
      const int64_t count = seen.size();
      const V old_top = V::load(tops + p * P);
      V top = old_top, other = V::load(scores[count - 1]);
      for (int64_t j = 0; j + 1 < count; j += 2) {
        top = larger(V::load(scores[j]), top), other = larger(V::load(scores[j + 1]), other);
      }
      top = larger(other, top);
      const V shift = shift_for<C>(top), decay = softmax_weight(old_top - shift);
      V total = 0;
#pragma GCC unroll 2
      for (int64_t j = 0; j < count; ++j) {
        const V weight = softmax_weight(V::load(scores[j]) - shift);
        weight.store(scores[j]);
        total += weight;
      }
      if (pattern.keep) {
        panels.at[p].load_kept(seen, kept);
        for (int64_t j = 0; j < count; ++j) (V::load(scores[j]) * kept[j]).store(scores[j]);
      }
      top.store(tops + p * P);
      jo::fma(V::load(totals + p * P), decay, total).store(totals + p * P);
      if (first > keys.begin && (top != old_top).any()) rescale(out[p], decay);
      multiply_panel<C>(width, count, {v[seen.begin], 1, v.step}, scores, out[p], true);
    }
  }
  for (int64_t p = 0; p < panels.count; ++p) {
    const V total = V::load(totals + p * P);
    rescale(out[p], jo::select(total == 0, 0, pattern.boost / total));
  }
}

// As `attend`, for the few queries of a step of decoding. `rows` has room for two of each.
template <class T, class C>
void attend_few(const Head<T>& head, int64_t count, Rows<C> rows, const Lanes<C>& out, C* tops,
                C* totals) {
  const Pattern<C>& pattern = head.pattern;
  LoneQuery<T> queries[kFewQueries];
  for (int64_t r = 0; r < count; ++r) {
    queries[r] = {&pattern, r, head.width, rows[2 * r], rows[2 * r + 1]};
    queries[r].start(head.q[r], head.scale);
  }
  const Range keys = pattern.keys_of({0, count});
  for (int64_t first = keys.begin; first < keys.end; first += kKeys) {
    for (int64_t r = 0; r < count; ++r) {
      auto add = [&](Range seen) { queries[r].add(seen, head.k, head.v); };
      pattern.for_seen(r, add, {first, first + kKeys});
    }
  }
  out.clear(divide_up(count, kPanel<C>));
  for (int64_t r = 0; r < count; ++r) {
    tops[r] = queries[r].top, totals[r] = queries[r].total;
    const C share = totals[r] == 0 ? 0 : pattern.boost / totals[r];
    for (int64_t j = 0; j < head.width; ++j) {
      out[r / kPanel<C>][j][r % kPanel<C>] = queries[r].sum[j] * share;
    }
  }
}

// Adds the hidden keys to a starved query's result, and to its `normalizer`: the top and the total.
// `sums` has the sum of the values before each key, once it is used.
template <class T, class C>
__attribute__((noinline)) void add_hidden(const Head<T>& head, int64_t query, KeyTable& sums,
                                          double* scratch, C* normalizer, C* out) {
  int64_t hidden = head.all_keys;
  head.pattern.for_seen(query, [&](Range seen) { hidden -= seen.size(); });
  // All keys are seen and score -inf. jax.nn gives NaN, and we the mean of the values.
  const bool takes_all = hidden == 0 && normalizer[1] == 0;
  if (hidden == 0 && !takes_all) return;
  if (!sums.is_used()) {
    for (int64_t i = 0; i < head.all_keys; ++i) sums.add(head.v[i], 1, sums[i + 1]);
    sums.accumulate();
  }
  const C tied = normalizer[0] == kHiddenScore<C> ? normalizer[1] : 0;
  for (int64_t j = 0; j < head.width; ++j) scratch[j] = out[j] * tied;
  for_hidden_ends(head.pattern, query, head.all_keys, takes_all,
                  [&](int64_t key, double step) { sums.add(sums[key], step, scratch); });
  const double share = 1.0 / std::max<double>(takes_all ? head.all_keys : tied + hidden, 1);
  for (int64_t j = 0; j < head.width; ++j) out[j] = scratch[j] * share;
  if (!takes_all) normalizer[0] = kHiddenScore<C>, normalizer[1] = tied + hidden;
}

template <class T>
void forward(const jo::Context& ctx, const Head<T>& head, Share share, HeadRows<T> out,
             HeadRows<jo::Compute<T>> normalizers, HeadRows<jo::Compute<T>> unrounded) {
  using C = jo::Compute<T>;
  const Pattern<C>& pattern = head.pattern;
  const int64_t width = head.width;
  // Backward must find the same scores, to the last bit. It is not used for so few positions.
  const bool are_few = head.all_queries <= std::min(kFewQueries, 2 * pattern.groups);
  Keys<T> keys(ctx, head, are_few ? 0 : pattern.keys);
  const Lanes<C> q(ctx, width), sums(ctx, width);
  const auto buffer = padded_rows<C>(ctx, std::max<int64_t>(kPanel<C>, 2 * kFewQueries), width);
  KeyTable value_sums(ctx, head.all_keys, width);
  double* scratch = ctx.workspace<double>(width);

  share.for_blocks(head.all_queries, [&](Range block) {
    const Range queries = block.within({0, pattern.queries});
    C tops[kQueries], totals[kQueries];
    if (!queries.empty()) {
      if (are_few) {
        attend_few(head, queries.size(), buffer, sums, tops, totals);
      } else {
        q.load(head.q, queries, head.scale);
        keys.load_for(queries);
        attend<C>(pattern, queries, width, q, keys.k, keys.v, sums, tops, totals);
      }
      sums.store(out, queries, 1, buffer);
      if (unrounded.data) sums.store(unrounded, queries, 1, buffer);
    }
    for (int64_t r = block.begin; r < block.end; ++r) {
      const bool is_padding = r >= pattern.queries;
      C* kept = normalizers[r];
      kept[0] = is_padding ? kHiddenScore<C> : tops[r - block.begin];
      kept[1] = is_padding ? head.all_keys : totals[r - block.begin];
      if (kept[0] > kHiddenScore<C> || kept[1] != kept[1]) continue;
      const int64_t i = r - block.begin;
      C* row = buffer[0];
      for (int64_t j = 0; j < width; ++j) {
        row[j] = is_padding ? 0 : sums[i / kPanel<C>][j][i % kPanel<C>];
      }
      if (!is_padding) add_hidden(head, r, value_sums, scratch, kept, row);
      copy_row(row, out[r], width);
      if (unrounded.data) copy_row(row, unrounded[r], width);
    }
  });
}

// A block of queries, as backward needs it.
template <class C>
struct Pulled {
  Pulled(const jo::Context& ctx, int64_t width)
      : q(ctx, width),
        out(ctx, width),
        dout(ctx, width),
        dq(ctx, width),
        q_rows(padded_rows<C>(ctx, kQueries, width)),
        dout_rows(padded_rows<C>(ctx, kQueries, width)),
        weights(padded_rows<C>(ctx, kKeys, kQueries)),
        dscores(padded_rows<C>(ctx, kKeys, kQueries)),
        typical_key(ctx.workspace<C>(width)) {}

  Lanes<C> q, out, dout, dq;
  Rows<C> q_rows, dout_rows, weights, dscores;
  C* typical_key;
  C shifts[kQueries], inverse_totals[kQueries];
};

// The gradients that queries add to. Each task has its own, but for a bias with a row per position.
template <class C>
struct KeyGrads {
  Rows<C> dk, dv;
  Grid<C> dbias;
};

// Sets `mean` to the mean of some keys under one query's weights, unless those are all near zero.
template <class C>
bool weigh_keys(Rows<const C> k, Rows<const C> weights, int64_t count, int64_t width, C* mean) {
  C total = 0;
  for (int64_t i = 0; i < count; ++i) total += *weights[i];
  if (!(total > C(1e-20))) return false;
  std::fill_n(mean, width, C(0));
  for (int64_t i = 0; i < count; ++i) {
    const C share = *weights[i] / total;
    if (share == 0) continue;
    jo::for_lanes<C>(width, [&](auto j) { j.store(mean, j.load(mean) + share * j.load(k[i])); });
  }
  return true;
}

// Adds a panel's gradients of scores to that of a bias that differs between keys.
template <class C>
void add_to_bias(Rows<const C> dscores, Range queries, Range keys, int64_t groups, Grid<C> dbias) {
  alignas(64) C tile[kPanel<C> * kKeys];
  transpose<C>(dscores, Rows<C>{tile, kKeys}, keys.size(), kPanel<C>);
  for (int64_t i = 0; i < queries.size(); ++i) {
    C* to = dbias.row(queries.begin + i, groups) + keys.begin;
    for (int64_t j = 0; j < keys.size(); ++j) to[j] += tile[i * kKeys + j];
  }
}

// With weights p = softmax(s) and out = p v:  dv = p' dout,  dp = dout v',
// ds = p (dp - sum(p dp)),  dq = ds k,  dk = ds' q;  and sum(p dp) = dout . out.
// A query's ds sums to 0 but for rounding, which keys with a large mean would magnify in dq. So
// that sum times a typical key is taken off again. Where hidden keys have weight, the sum is real.
// Dropout's factors m make out = (m p) v, so they multiply p in dv, and dp. A cap's slope
// multiplies ds in dq and dk, after which its sum is real too.
template <class C>
void pull_back(const Pattern<C>& pattern, Range queries, int64_t width, Rows<const C> k,
               Rows<const C> v, const Pulled<C>& block, const KeyGrads<C>& grads) {
  constexpr int P = kPanel<C>;
  using V = jo::Vec<C, P>;
  const Panels<C> panels(pattern, queries);
  block.dq.clear(panels.count);
  // Summed in the order of a tile, so that ds is exactly 0 where one key has all the weight.
  V means[kQueries / P], drifts[kQueries / P];
  bool has_typical_key = false;
  alignas(64) C slopes[kKeys * P];
  Flags<C> kept;
  for (int64_t p = 0; p < panels.count; ++p) {
    V sum = 0;
    for (int64_t j = 0; j < width; ++j) {
      sum = jo::fma(V::load(block.out[p][j]), V::load(block.dout[p][j]), sum);
    }
    means[p] = sum, drifts[p] = 0;
  }

  const Range all = pattern.keys_of(queries);
  for (int64_t first = all.begin; first < all.end; first += kKeys) {
    const Range keys = Range{first, first + kKeys}.within(all);
    Range seen[kQueries / P];
    for (int64_t p = 0; p < panels.count; ++p) {
      const auto weights = block.weights.from(0, p * P), dscores = block.dscores.from(0, p * P);
      seen[p] = panels.at[p].score(keys, k, block.q[p], width, weights, slopes);
      const int64_t begin = seen[p].begin - first, end = seen[p].end - first;
      for (Range unseen : {Range{0, begin}, Range{end, keys.size()}}) {
        for (int64_t j = unseen.begin; j < unseen.end; ++j) {
          V(0).store(weights[j]), V(0).store(dscores[j]);
        }
      }
      if (begin == end) continue;
      multiply_panel<C>(end - begin, width, {v[seen[p].begin], v.step, 1}, block.dout[p],
                        dscores.from(begin), false);
      const V shift = V::load(block.shifts + p * P), mean = means[p];
      const V inverse_total = V::load(block.inverse_totals + p * P);
      V drift = 0;
      auto pull = [&](auto after_dropout) {
#pragma GCC unroll 2
        for (int64_t j = begin; j < end; ++j) {
          const V weight = softmax_weight(V::load(weights[j]) - shift) * inverse_total;
          after_dropout(j, weight).store(weights[j]);
          const V dscore = weight * (after_dropout(j, V::load(dscores[j])) - mean);
          dscore.store(dscores[j]);
          drift += dscore;
        }
      };
      if (pattern.keep) {
        panels.at[p].load_kept(seen[p], kept);
        pull([&, boost = pattern.boost](int64_t j, V x) { return x * (kept[j - begin] * boost); });
      } else {
        pull([](int64_t, V x) { return x; });
      }
      drifts[p] += drift;
      if (grads.dbias.key_step) {
        const int64_t r = queries.begin + p * P;
        add_to_bias<C>(dscores.from(begin), queries.within({r, r + P}), seen[p], pattern.groups,
                       grads.dbias);
      }
      for (int64_t j = begin; pattern.cap && j < end; ++j) {
        (V::load(dscores[j]) * V::load(slopes + (j - begin) * P)).store(dscores[j]);
      }
      multiply_panel<C>(width, end - begin, {k[seen[p].begin], 1, k.step}, dscores.from(begin),
                        block.dq[p], true);
    }

    for (int64_t r = queries.size() - 1; r >= 0 && !has_typical_key && !pattern.cap; r -= P) {
      has_typical_key = weigh_keys<C>(k.from(first), block.weights.from(0, r), keys.size(), width,
                                      block.typical_key);
    }

    auto add_product = [&](Rows<const C> left, Rows<const C> right, Rows<C> target) {
      for (int64_t key = first; key < keys.end; key += kRows) {
        const Range strip = Range{key, key + kRows}.within(keys);
        Range some{kQueries, 0};
        for (int64_t p = 0; p < panels.count; ++p) {
          if (!seen[p].within(strip).empty()) some = {std::min(some.begin, p * P), (p + 1) * P};
        }
        some = some.within({0, queries.size()});
        for (int64_t j = 0; j < width && !some.empty(); j += P) {
          for (int r = 0; r < kRows; ++r) __builtin_prefetch(target[key + kRows + r] + j);
          multiply_panel<C>(strip.size(), some.size(),
                            {left[key - first] + some.begin, left.step, 1},
                            right.from(some.begin, j), target.from(key, j), true);
        }
      }
    };
    add_product(block.weights, block.dout_rows, grads.dv);
    add_product(block.dscores, block.q_rows, grads.dk);
  }
  for (int64_t r = 0; grads.dbias && !grads.dbias.key_step && r < queries.size(); ++r) {
    // A bias that is the same for all keys moves weight only to hidden ones.
    if (block.shifts[r] != kHiddenScore<C> || drifts[r / P][r % P] == 0) continue;
    *grads.dbias.row(queries.begin + r, pattern.groups) += drifts[r / P][r % P];
  }
  for (int64_t p = 0; has_typical_key && p < panels.count; ++p) {
    const V drift = jo::select(V::load(block.shifts + p * P) == kHiddenScore<C>, C(0), drifts[p]);
    for (int64_t j = 0; j < width; ++j) {
      (V::load(block.dq[p][j]) - drift * block.typical_key[j]).store(block.dq[p][j]);
    }
  }
}

// Sets this share's rows of `dq` and its own `grads.dk` and `grads.dv`, and adds to `grads.dbias`.
template <class T>
void backward(const jo::Context& ctx, const Head<T>& head, Share share,
              HeadRows<const jo::Compute<T>> out, HeadRows<const jo::Compute<T>> normalizers,
              HeadRows<const T> dout, HeadRows<T> dq, const KeyGrads<jo::Compute<T>>& grads) {
  using C = jo::Compute<T>;
  const Pattern<C>& pattern = head.pattern;
  const int64_t width = head.width;
  const int64_t padded = round_up(width, kPanel<C>);
  Keys<T> keys(ctx, head, pattern.keys);
  std::fill_n(grads.dk.data, head.all_keys * grads.dk.step, C(0));
  std::fill_n(grads.dv.data, head.all_keys * grads.dv.step, C(0));
  Pulled<C> pulled(ctx, width);
  KeyTable dv_steps(ctx, head.all_keys, width);  // From each hidden key's gradient to the next's.

  share.for_blocks(head.all_queries, [&](Range block) {
    const Range queries = block.within({0, pattern.queries});
    for (int64_t r = std::max(block.begin, pattern.queries); r < block.end; ++r) {
      std::fill_n(dq[r], width, T(0.0f));
    }
    if (queries.empty()) return;
    pulled.q.load(head.q, queries, head.scale);
    pulled.out.load(out, queries, 1);
    pulled.dout.load(dout, queries, 1);
    std::fill_n(pulled.shifts, kQueries, C(0));
    std::fill_n(pulled.inverse_totals, kQueries, C(0));
    for (int64_t i = 0; i < queries.size(); ++i) {
      const int64_t r = queries.begin + i;
      C* scaled = pulled.q_rows[i];
      copy_row(head.q[r], scaled, width, padded);
      jo::for_lanes<C>(padded, [&](auto j) { j.store(scaled, j.load(scaled) * head.scale); });
      copy_row(dout[r], pulled.dout_rows[i], width, padded);
      const C top = normalizers[r][0], total = normalizers[r][1];
      if (total != 0) pulled.shifts[i] = top, pulled.inverse_totals[i] = 1 / total;
      if (total != 0 && top != kHiddenScore<C>) continue;
      const double share = 1.0 / (total == 0 ? std::max<int64_t>(head.all_keys, 1) : total);
      for_hidden_ends(pattern, r, head.all_keys, total == 0, [&](int64_t key, double step) {
        dv_steps.add(pulled.dout_rows[i], -step * share, dv_steps[key]);
      });
    }
    keys.load_for(queries);
    pull_back<C>(pattern, queries, width, keys.k, keys.v, pulled, grads);
    pulled.dq.store(dq, queries, head.scale, pulled.q_rows);
  });
  if (!dv_steps.is_used()) return;
  dv_steps.accumulate();
  for (int64_t i = 0; i < head.all_keys; ++i) {
    for (int64_t j = 0; j < width; ++j) grads.dv[i][j] += C(dv_steps[i][j]);
  }
}

}  // namespace products
