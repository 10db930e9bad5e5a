// The scores of attention, one panel of queries against a block of keys at a time.
//
// Scores are held transposed, with a query in each lane and a key in each row. A softmax then needs
// no operation across lanes, and keys and values are left factors, which need no special layout.
// The query heads that share a key head count as more queries: query `r` is position r / groups of
// head r % groups.
#pragma once

#include <cstring>

#include "copy.h"
#include "weight.h"

namespace products {

// Queries are taken kQueries at a time, and keys kKeys at a time.
inline constexpr int64_t kQueries = 64, kKeys = 96;

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// One key head's part of a bias or a mask. A step is 0 where the array is broadcast.
template <class T>
struct Grid {
  T* data = nullptr;
  int64_t group_step = 0, position_step = 0, key_step = 0;

  explicit operator bool() const { return data; }
  T* row(int64_t query, int64_t groups) const {
    return data + query % groups * group_step + query / groups * position_step;
  }
};

// Which keys each query of one key head sees, and what happens to their scores and weights.
template <class C>
struct Pattern {
  int64_t groups;
  int64_t queries, keys;  // Those within the sequence lengths.
  int64_t before, after;  // A query at `t` sees the keys from t - before to t + after.
  Grid<const C> bias;
  Grid<const bool> mask;
  C cap;                  // Unless it is 0, a product s becomes cap tanh(s / cap), before its bias.
  Grid<const bool> keep;  // The weights that dropout leaves,
  C boost;                // and what it multiplies them by.

  bool keeps(int64_t query, int64_t key) const {
    return !keep || keep.row(query, groups)[key * keep.key_step];
  }

  Range keys_of(Range some) const {
    return Range{some.begin / groups - before, (some.end - 1) / groups + after + 1}.within(
        {0, keys});
  }

  // Calls f(keys) for each run of neighbouring keys that a query sees, whatever their bias.
  template <class F>
  void for_seen(int64_t query, F f, Range among = {0, INT64_MAX}) const {
    Range rest = keys_of({query, query + 1}).within(among);
    const bool* flags = mask ? mask.row(query, groups) : nullptr;
    auto next = [&](bool flag) -> int64_t {
      if (!mask.key_step) return (!flags || *flags) == flag ? rest.begin : rest.end;
      const void* found = std::memchr(flags + rest.begin, flag, rest.size());
      return found ? static_cast<const bool*>(found) - flags : rest.end;
    };
    while (!rest.empty()) {
      const int64_t begin = rest.begin = next(true);
      rest.begin = next(false);
      if (begin < rest.begin) f(Range{begin, rest.begin});
    }
  }
};

// The bools of a panel's queries for a block of keys, transposed four keys at a time.
template <class C>
class Flags {
  static constexpr int P = kPanel<C>;

 public:
  __attribute__((noinline)) void load(const bool* const* rows, Range keys, int64_t key_step) {
    const int64_t whole = keys.size() / 4, rest = keys.size() % 4;
    for (int i = 0; i < P; ++i) {
      if (!key_step) {
        for (int64_t j = 0; j <= whole; ++j) words_[j][i] = *rows[i] * 0x01010101;
        continue;
      }
      const bool* row = rows[i] + keys.begin;
      for (int64_t j = 0; j < whole; ++j) std::memcpy(&words_[j][i], row + 4 * j, 4);
      words_[whole][i] = 0;
      for (int64_t j = 0; j < rest; ++j) words_[whole][i] |= row[4 * whole + j] << 8 * j;
    }
  }

  // 0 or 1 for each query. Keys count from the first that was loaded.
  jo::Vec<C, P> operator[](int64_t key) const {
    return jo::convert<C>((jo::Vec<int32_t, P>::load(words_[key / 4]) >> int(key % 4 * 8)) & 1);
  }

 private:
  alignas(64) int32_t words_[kKeys / 4 + 1][P];
};

// Up to kPanel queries, with what they need of a Pattern worked out once.
template <class C>
class Panel {
  static constexpr int P = kPanel<C>;
  using V = jo::Vec<C, P>;

 public:
  Panel() = default;
  Panel(const Pattern<C>& pattern, Range queries)
      : pattern_(&pattern),
        count_(queries.size()),
        first_(queries.begin / pattern.groups),
        last_((queries.end - 1) / pattern.groups),
        keys_(pattern.keys_of(queries)) {
    for (int64_t i = 0; i < P; ++i) {
      const int64_t query = std::min(queries.begin + i, queries.end - 1);
      offsets_[i] = pattern.groups == 1 ? query - first_ : query / pattern.groups - first_;
      if (pattern.bias) biases_[i] = pattern.bias.row(query, pattern.groups);
      if (pattern.mask) masks_[i] = pattern.mask.row(query, pattern.groups);
      if (pattern.keep) keeps_[i] = pattern.keep.row(query, pattern.groups);
    }
  }

  void load_kept(Range keys, Flags<C>& kept) const {
    kept.load(keeps_, keys, pattern_->keep.key_step);
  }

  // Sets the scores of the keys in `block` that a query may see, and returns those keys. Row 0 of
  // `scores` is for the block's first key. What a query must not see gets -inf. `slopes`, if
  // given, gets the derivative of a cap, in P numbers for each key that is returned.
  __attribute__((noinline)) Range score(Range block, Rows<const C> keys, Rows<const C> queries,
                                        int64_t width, Rows<C> scores, C* slopes = nullptr) const {
    Range seen = keys_.within(block);
    bool is_ragged = false;
    if (pattern_->mask && !seen.empty()) seen = unmasked(seen, is_ragged);
    if (seen.empty()) return {block.begin, block.begin};
    scores = scores.from(seen.begin - block.begin);
    multiply_panel<C>(seen.size(), width, {keys[seen.begin], keys.step, 1}, queries, scores, false);
    if (pattern_->cap) apply_cap(seen.size(), scores, slopes);
    if (pattern_->bias) add_bias(seen, scores);
    if (is_ragged) apply_mask(seen, scores);
    apply_window(seen, scores);
    return seen;
  }

 private:
  // Trims the keys that the mask hides from every query, so that a causal or block-sparse mask
  // saves work. `is_ragged` tells whether it hides any of the others.
  Range unmasked(Range keys, bool& is_ragged) const {
    using Bytes = jo::Vec<uint8_t, 16>;
    uint8_t any[kKeys], all[kKeys];
    for (int64_t j = 0; j < keys.size(); j += Bytes::size) {
      Bytes some = 0, every = 1;
      for (int64_t i = 0; i < count_; ++i) {
        const auto* row = reinterpret_cast<const uint8_t*>(masks_[i]);
        const Bytes bytes = pattern_->mask.key_step
                                ? Bytes::load(row + keys.begin + j, keys.size() - j)
                                : Bytes(*row);
        some |= bytes, every &= bytes;
      }
      some.store(any + j), every.store(all + j);
    }
    int64_t begin = 0, end = keys.size();
    while (begin < end && !any[begin]) ++begin;
    while (begin < end && !any[end - 1]) --end;
    is_ragged = std::memchr(all + begin, 0, end - begin);
    return {keys.begin + begin, keys.begin + end};
  }

  void apply_cap(int64_t count, Rows<C> scores, C* slopes) const {
    const C cap = pattern_->cap, inverse = 1 / cap;
    for (int64_t j = 0; j < count; ++j) {
      const V bent = jo::tanh(V::load(scores[j]) * inverse);
      (bent * cap).store(scores[j]);
      if (slopes) ((1 - bent) * (1 + bent)).store(slopes + j * P);
    }
  }

  void add_bias(Range keys, Rows<C> scores) const {
    alignas(64) C tile[kKeys * P];
    const int64_t step = pattern_->bias.key_step;
    const C* rows[P];
    for (int i = 0; i < P; ++i) rows[i] = biases_[i] + keys.begin * step;
    transpose<C>(+rows, Rows<C>{tile, P}, P, step ? keys.size() : 1);
    for (int64_t j = 0; j < keys.size(); ++j) {
      (V::load(scores[j]) + V::load(tile + j * step * P)).store(scores[j]);
    }
  }

  void apply_mask(Range keys, Rows<C> scores) const {
    Flags<C> shown;
    shown.load(masks_, keys, pattern_->mask.key_step);
    for (int64_t j = 0; j < keys.size(); ++j) {
      jo::select(shown[j] == 0, kMinusInfinity<C>, V::load(scores[j])).store(scores[j]);
    }
  }

  void apply_window(Range keys, Rows<C> scores) const {
    const int64_t before = pattern_->before, after = pattern_->after;
    const V offsets = V::load(offsets_);
    for (int64_t key = keys.begin; key < std::min(keys.end, last_ - before); ++key) {
      C* row = scores[key - keys.begin];
      jo::select(offsets > C(key + before - first_), kMinusInfinity<C>, V::load(row)).store(row);
    }
    for (int64_t key = std::max(keys.begin, first_ + after + 1); key < keys.end; ++key) {
      C* row = scores[key - keys.begin];
      jo::select(offsets < C(key - after - first_), kMinusInfinity<C>, V::load(row)).store(row);
    }
  }

  const Pattern<C>* pattern_;
  int64_t count_, first_, last_;  // The number of queries, and the first and last position.
  Range keys_;
  // Lanes past the last query repeat it. An offset is a position less the first.
  C offsets_[P];
  const C* biases_[P];
  const bool *masks_[P], *keeps_[P];
};

// The panels of a block of queries.
template <class C>
struct Panels {
  Panels(const Pattern<C>& pattern, Range queries) : count(divide_up(queries.size(), kPanel<C>)) {
    for (int64_t p = 0; p < count; ++p) {
      const int64_t begin = queries.begin + p * kPanel<C>;
      at[p] = Panel<C>(pattern, Range{begin, begin + kPanel<C>}.within(queries));
    }
  }

  int64_t count;
  Panel<C> at[kQueries / kPanel<C>];
};

}  // namespace products
