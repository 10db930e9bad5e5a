// Each op is written once, as what a team does with one row. On a CPU the team is the SIMD lanes of
// one thread (cpu_team.h, or column_team.h for short rows), and on a GPU it is some threads of a
// block (cuda/team.cuh).
//
//   Team::Value             a number that belongs to the row, such as a sum
//   team.size               the length of the row
//   team.write(p, f)        stores f(at) at p, for groups of positions `at` that cover the row
//   team.sum(f), .max(f)    reduces the vectors f(at). Every member gets the answer, but a NaN
//                           may be lost to the maximum
//   team.sums(f)            the same for an f that returns Two vectors
//   at.load(p)              memory at those positions, as a vector of the compute type
//   team.read(p)            a row for several passes: `x[at]`. `x.prefetch(at)`, in the slowest
//                           pass, asks for the memory that follows it
//   team.cache(p, f)        f's values, computed by `.fill(at)` and read again by `[at]`. It may
//                           overwrite the row at p
//   team.part(begin)        a team for the team.span() positions from `begin` on, or the rest
//   team.leads(), .wait()   true for one member; waits for the stores of all
//   save(team, p, values)   stores Values side by side
//   pick(team, p, index)    the Value at *index in the row p, or NaN if there is none
//
// An op is a struct with a static `row(team, ...)`, and a kernel that hands its arrays to a
// platform, `On`. `row` sees each as a pointer to one item, null if the array is absent, and each
// jo::Acc as an object with `add(at, value)`.
#pragma once

#include <jax_ops/op.h>

// The head of an `f`. Left to itself, GCC calls the larger ones, and passes vectors through memory.
#define ROWS_AT(at) [&](auto at) __attribute__((always_inline))

namespace rows {

using jo::Compute;

template <class T>
using In = jo::Batch<jo::In<T, 1>>;
template <class T>
using Out = jo::Batch<jo::Out<T, 1>>;
template <class T>
using Sum = jo::Batch<jo::Acc<T, 1>>;
using Where = jo::Optional<In<bool>>;

template <class V>
struct Two {
  V first, second;
};
template <class V>
JO_FN Two<V> two(V first, V second) {
  return {first, second};
}

template <class C>
JO_FN C minus_infinity() {
  return C(-__builtin_huge_val());
}

// The base of an op that column_team.h can run. It reads only its first array by `team.read`, keeps
// nothing cached past its `write`, and has no use for `part`, `leads` or `wait`.
struct Forward {
  // A longer row is quicker alone than transposed.
  static constexpr int kLongestInColumns = 63;
};
// The same for a gradient, whose other arguments have an item for each row and are not weights.
struct Backward {
  static constexpr int kLongestInColumns = 15;
};

template <class Team, class C, class... Values>
JO_FN void save(const Team& team, C* to, Values... values) {
  if (team.leads()) ((*to++ = values), ...);
}

template <class T, class C = Compute<T>>
JO_FN C at_or_nan(const T* row, int64_t size, int32_t index) {
  return index >= 0 && index < size ? C(row[index]) : C(__builtin_nan(""));
}

template <class Team, class T>
JO_FN Compute<T> pick(const Team& team, const T* row, const int32_t* index) {
  return at_or_nan(row, team.size, *index);
}

// Sorts the items of a call by the row of a Sum that they add to. Mostly there is one such row;
// under vmap, or with a weight for each head, there are several.
class SumPlan {
 public:
  template <class T>
  explicit SumPlan(const Sum<T>& sum) : rank_(sum.batch_rank()) {
    for (int axis = 0; axis < rank_; ++axis) {
      shape_[axis] = sum.batch_dim(axis);
      summed_[axis] = sum.batch_stride(axis) == 0;
      (summed_[axis] ? depth : slots) *= shape_[axis];
    }
  }

  int64_t slots = 1;  // The rows of the Sum.
  int64_t depth = 1;  // The items that add to each.

  // The k-th item that adds to a slot.
  JO_FN int64_t item(int64_t slot, int64_t k) const {
    int64_t found = 0, stride = 1;
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
    for (int axis = rank_ - 1; axis > 0; stride *= shape_[axis--]) {
      const int64_t rest = summed_[axis] ? k : slot, above = rest / shape_[axis];
      found += (rest - above * shape_[axis]) * stride;
      summed_[axis] ? k = above : slot = above;
    }
    return found + (summed_[0] ? k : slot) * stride;
  }

  // How many of a slot's items, from the k-th on, are neighbours along the last axis.
  int64_t neighbours(int64_t k) const {
    return rank_ && summed_[rank_ - 1] ? shape_[rank_ - 1] - k % shape_[rank_ - 1] : 1;
  }

 private:
  int rank_;
  int64_t shape_[JO_MAX_RANK] = {};
  bool summed_[JO_MAX_RANK] = {};
};

}  // namespace rows
