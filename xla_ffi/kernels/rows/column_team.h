// The team of team.h for short rows on a CPU. It takes several rows at once, one in each SIMD lane,
// and so works on columns. No sum crosses lanes, no lane idles in a row's tail, and the roots and
// logarithms, whose latency is most of a short row's time, are taken for all the rows together.
#pragma once

#include <algorithm>
#include <utility>

#include "team.h"

namespace rows {

template <class T>
class ColumnTeam {
  using C = Compute<T>;
  using Quad = jo::Vec<C, 4>;

 public:
  static constexpr int kRows = 8, kLongest = 127;
  using Value = jo::Vec<C, kRows>;

  using Columns = C (*)[kRows];
  struct Scratch {
    alignas(64) C read[kLongest][kRows], cached[kLongest][kRows];
    const T* source = nullptr;  // Of `read`.
  };

  int64_t size;
  int count;  // Of rows, which are neighbours in memory. Spare lanes repeat the last.
  Scratch* scratch;

  struct Column {
    int64_t index;

    // For an array that all the rows share.
    template <class S>
    JO_INLINE jo::Vec<Compute<S>, kRows> load(const S* data) const {
      return data[index];
    }
  };

  struct Row {
    Columns columns;

    JO_INLINE Value operator[](Column at) const { return Value::load(columns[at.index]); }
    JO_INLINE void prefetch(Column) const {}
  };

  template <class F>
  struct Cache {
    Columns columns;
    F compute;

    JO_INLINE Value fill(Column at) {
      const Value value = compute(at);
      value.store(columns[at.index]);
      return value;
    }
    JO_INLINE Value operator[](Column at) const { return Value::load(columns[at.index]); }
  };

  // There is room for one such array, which costs nothing to read again.
  __attribute__((noinline)) Row read(const T* data) const {
    if (std::exchange(scratch->source, data) == data) return {scratch->read};
    const ColumnTeam team = *this;
    team.for_blocks([&](int top, int64_t left) __attribute__((always_inline)) {
      transpose([&](int k) { return team.row(data, top + k) + left; },
                [&](int k) { return team.scratch->read[left + k] + top; });
    });
    team.for_few([&](int r, int64_t i) { team.scratch->read[i][r] = C(team.row(data, r)[i]); });
    return {scratch->read};
  }

  template <class F>
  JO_INLINE Cache<F> cache(T*, F compute) const {
    return {scratch->cached, compute};
  }

  template <class F>
  JO_INLINE void write(T* result, F f) const {
    for (int64_t i = 0; i < size; ++i) f(Column{i}).store(scratch->cached[i]);
    store_cached(result);
  }

  template <class F>
  JO_INLINE Value max(F f) const {
    Value peak = minus_infinity<C>();
    for (int64_t i = 0; i < size; ++i) peak = jo::at_least(peak, f(Column{i}));
    return peak;
  }

  // Short runs are summed apart, for a small error and for chains that the processor can overlap.
  template <class F>
  JO_INLINE Two<Value> sums(F f) const {
    Two<Value> total{0, 0};
    for (int64_t i = 0; i < size;) {
      Two<Value> run{0, 0};
      for (const int64_t end = std::min(i + 8, size); i < end; ++i) {
        const Two<Value> terms = f(Column{i});
        run.first += terms.first, run.second += terms.second;
      }
      total.first += run.first, total.second += run.second;
    }
    return total;
  }

  template <class F>
  JO_INLINE Value sum(F f) const {
    return sums(ROWS_AT(at) { return two(f(at), Value(0)); }).first;
  }

  // One number of each row, from an array that has `step` for each.
  template <class S>
  JO_INLINE Value each(const S* data, int step = 1) const {
    C found[kRows];
    for (int r = 0; r < kRows; ++r) found[r] = C(data[std::min(r, count - 1) * step]);
    return Value::load(found);
  }

  template <class... Values>
  friend JO_INLINE void save(const ColumnTeam& team, C* to, Values... values) {
    for (int r = 0; r < team.count; ++r) ((*to++ = values[r]), ...);
  }

  friend JO_INLINE Value pick(const ColumnTeam& team, const T* data, const int32_t* index) {
    C found[kRows] = {};
    for (int r = 0; r < team.count; ++r)
      found[r] = at_or_nan(team.row(data, r), team.size, index[r]);
    return Value::load(found);
  }

 private:
  template <class S>
  JO_INLINE S* row(S* data, int k) const {
    return data + std::min(k, count - 1) * size;
  }

  // Covers the rows with blocks of 4 by 4. The last four columns may overlap those before.
  template <class F>
  JO_INLINE void for_blocks(F f) const {
    if (size < 4) return;
    for (int64_t i = 0; i < size; i += 4) f(0, std::min(i, size - 4)), f(4, std::min(i, size - 4));
  }

  // Covers rows that are too short for a block, element by element.
  template <class F>
  JO_INLINE void for_few(F f) const {
    for (int64_t i = 0; i < size && size < 4; ++i) {
      for (int r = 0; r < kRows; ++r) f(r, i);
    }
  }

  // Each side gives the address of a block's k-th line.
  template <class From, class To>
  JO_INLINE static void transpose(From from, To to) {
    Quad a, b, c, d, first, second;
    jo::interleave(Quad::load(from(0)), Quad::load(from(2)), a, b);
    jo::interleave(Quad::load(from(1)), Quad::load(from(3)), c, d);
    jo::interleave(a, c, first, second);
    first.store(to(0)), second.store(to(1));
    jo::interleave(b, d, first, second);
    first.store(to(2)), second.store(to(3));
  }

  __attribute__((noinline)) void store_cached(T* result) const {
    const ColumnTeam team = *this;
    team.for_blocks([&](int top, int64_t left) __attribute__((always_inline)) {
      transpose([&](int k) { return team.scratch->cached[left + k] + top; },
                [&](int k) { return team.row(result, top + k) + left; });
    });
    team.for_few([&](int r, int64_t i) { team.row(result, r)[i] = T(team.scratch->cached[i][r]); });
  }
};

}  // namespace rows
