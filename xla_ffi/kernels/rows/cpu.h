// Runs the rows of a call on XLA's threads.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "column_team.h"
#include "cpu_team.h"

namespace rows {

// An array's items from one on, along the last batch axis.
template <class S>
struct Items {
  S* first;
  int64_t stride;
};

template <class Attribute>
JO_INLINE Attribute items_from(const Attribute& value, int64_t) {
  return value;
}
template <class V>
JO_INLINE Items<typename V::Element> items_from(const jo::Batch<V>& array, int64_t item) {
  const int rank = array.batch_rank();
  return {array[item].data(), rank ? array.batch_stride(rank - 1) : 0};
}
JO_INLINE Items<const bool> items_from(const Where& where, int64_t item) {
  return where ? items_from(*where, item) : Items<const bool>{};
}

// What `row` sees of an argument of its kernel.
template <class Other>
JO_INLINE Other& nth(Other& value, int64_t) {
  return value;
}
template <class S>
JO_INLINE S* nth(Items<S>& items, int64_t k) {
  return items.first + k * items.stride;
}

// Whether a ColumnTeam can take an argument after the first. It must share a weight or a mask among
// all rows, and have a label and a result for each.
template <class Attribute>
bool suits_columns(const Attribute&) {
  return true;
}
template <class V>
bool suits_columns(const jo::Batch<V>& array) {
  return array.contiguous();
}
template <class S>
bool suits_columns(const In<S>& array) {
  for (int axis = 0; axis < array.batch_rank(); ++axis) {
    if (array.batch_stride(axis)) return false;
  }
  return true;
}
inline bool suits_columns(const Where& where) { return !where || suits_columns(*where); }

class Cpu {
 public:
  template <class Op, class T, class... Args>
  static void run(jo::Context& ctx, const In<T>& x, const Args&... args) {
    const int64_t size = x.dim(0), last = x.batch_rank() ? x.batch_dim(x.batch_rank() - 1) : 1;
    if constexpr (std::is_base_of_v<Forward, Op>) {
      if (is_short<Op>(x) && (suits_columns(args) && ...)) return run_columns<Op>(ctx, x, args...);
    } else if constexpr (std::is_base_of_v<Backward, Op>) {
      if (is_short<Op>(x) && (args.contiguous() && ...)) return run_columns<Op>(ctx, x, args...);
    }
    ctx.parallel_for(x.count(), kGrain / (size + kRowCost) + 1, [&](int64_t begin, int64_t end) {
      const CpuTeam<T> team(ctx, x.count(), size);
      for (int64_t i = begin, count; i < end; i += count) {
        count = std::min(end - i, last - i % last);
        rows<Op>(team, count, items_from(x, i), items_from(args, i)...);
      }
      jo::finish_streams();
    });
  }

  // The rows of a slot are cut into parts, which have totals of their own that are added up in
  // order. The cuts follow from the shape alone, so no result depends on the threads.
  template <class Op, class C, int Count, class T, class... Args>
  static void run_summing(jo::Context& ctx, const Sum<C> (&sums)[Count], const In<T>& x,
                          const Args&... args) {
    using Total = typename CpuTeam<T>::Total;
    const SumPlan plan(sums[0]);
    const int64_t size = x.dim(0), part_rows = plan.depth < 1024 ? 16 : 64;
    const int64_t parts = (plan.depth + part_rows - 1) / part_rows, tasks = plan.slots * parts;
    C* totals[Count];
    for (int s = 0; s < Count; ++s) {
      totals[s] = parts > 1 ? ctx.workspace<C>(tasks * size) : sums[s].data();
    }
    const int64_t grain = kGrain / (std::min(part_rows, plan.depth) * (size + kRowCost)) + 1;
    ctx.parallel_for(tasks, grain, [&](int64_t begin, int64_t end) {
      const CpuTeam<T> team(ctx, x.count(), size);
      for (int64_t task = begin; task < end; ++task) {
        for (C* total : totals) std::memset(total + task * size, 0, size * sizeof(C));
        const Total first{totals[0] + task * size}, last{totals[Count - 1] + task * size};
        const int64_t slot = task / parts, start = task % parts * part_rows;
        const int64_t stop = std::min(start + part_rows, plan.depth);
        for (int64_t k = start, count; k < stop; k += count) {
          const int64_t i = plan.item(slot, k);
          count = std::min(stop - k, plan.neighbours(k));
          if constexpr (Count == 1) {
            rows<Op>(team, count, items_from(x, i), items_from(args, i)..., first);
          } else {
            static_assert(Count == 2);
            rows<Op>(team, count, items_from(x, i), items_from(args, i)..., first, last);
          }
        }
      }
      jo::finish_streams();
    });
    for (int s = 0; s < Count && parts > 1; ++s) {
      add_parts(ctx, totals[s], plan.slots, parts, size, sums[s].data());
    }
  }

 private:
  // The elements that take some 10 microseconds, and the fixed cost of a row in elements.
  static constexpr int64_t kGrain = 1 << 14, kRowCost = 64;

  // Arguments come by value, so that the compiler need not fear that a store changes them.
  template <class Op, class Team, class... Args>
  __attribute__((noinline)) static void rows(const Team team, int64_t count, Args... args) {
    for (int64_t k = 0; k < count; ++k) Op::row(team, nth(args, k)...);
  }

  template <class Op, class T>
  static bool is_short(const In<T>& x) {
    static_assert(Op::kLongestInColumns <= ColumnTeam<T>::kLongest);
    const int64_t size = x.dim(0);
    return size > 0 && size <= Op::kLongestInColumns && x.contiguous();
  }

  template <class Op, class T, class... Args>
  static void run_columns(jo::Context& ctx, const In<T>& x, const Args&... args) {
    const int64_t size = x.dim(0);
    ctx.parallel_for(x.count(), kGrain / size, [&](int64_t begin, int64_t end) {
      columns<Op, T>(size, end - begin, items_from(x, begin), items_from(args, begin)...);
    });
  }

  template <class Op, class T, class... Args>
  __attribute__((noinline)) static void columns(int64_t size, int64_t count, Args... args) {
    using Team = ColumnTeam<T>;
    typename Team::Scratch scratch;
    for (int64_t k = 0; k < count; k += Team::kRows) {
      const Team team{size, int(std::min<int64_t>(Team::kRows, count - k)), &scratch};
      Op::row(team, nth(args, k)...);
    }
  }

  template <class C>
  static void add_parts(jo::Context& ctx, const C* totals, int64_t slots, int64_t parts,
                        int64_t size, C* result) {
    constexpr int kColumns = 16;
    using V = jo::Vec<C, kColumns>;
    const int64_t strips = (size + kColumns - 1) / kColumns;
    const int64_t grain = 4 * kGrain / (parts * kColumns) + 1;
    ctx.parallel_for(slots * strips, grain, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t slot = task / strips, column = task % strips * kColumns;
        jo::Vec<double, kColumns> sum = 0;
        for (int64_t part = slot * parts; part < (slot + 1) * parts; ++part) {
          sum += jo::convert<double>(V::load(totals + part * size + column, size - column));
        }
        jo::convert<C>(sum).store(result + slot * size + column, size - column);
      }
    });
  }
};

}  // namespace rows
