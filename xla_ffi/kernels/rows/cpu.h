// Runs the rows of a call on XLA's threads.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu_team.h"

namespace rows {

// What `row` sees of an argument of its kernel.
template <class Attribute>
JO_INLINE Attribute item_of(const Attribute& value, int64_t) {
  return value;
}
template <class V>
JO_INLINE auto item_of(const jo::Batch<V>& array, int64_t item) {
  return array[item].data();
}
JO_INLINE const bool* item_of(const Where& where, int64_t item) {
  return where ? where[item].data() : nullptr;
}

class Cpu {
 public:
  template <class Op, class T, class... Args>
  static void run(jo::Context& ctx, const In<T>& x, const Args&... args) {
    const int64_t size = x.dim(0);
    ctx.parallel_for(x.count(), kGrain / (size + kRowCost) + 1, [&](int64_t begin, int64_t end) {
      const CpuTeam<T> team(ctx, x.count(), size);
      for (int64_t i = begin; i < end; ++i) row<Op>(team, item_of(x, i), item_of(args, i)...);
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
        for (int64_t k = start; k < std::min(start + part_rows, plan.depth); ++k) {
          const int64_t i = plan.item(slot, k);
          if constexpr (Count == 1) {
            row<Op>(team, item_of(x, i), item_of(args, i)..., first);
          } else {
            static_assert(Count == 2);
            row<Op>(team, item_of(x, i), item_of(args, i)..., first, last);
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
  template <class Op, class Team, class... Items>
  __attribute__((noinline)) static void row(const Team team, Items... items) {
    Op::row(team, items...);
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
