// An optimiser's step on one element of a table, for the CPU and for CUDA. The rows of a gradient
// have distinct indices, and one that is past the table's end marks padding.
#pragma once

#include <jax_ops/context.h>
#include <jax_ops/math.h>
#include <jax_ops/views.h>

namespace sparse {

template <class T>
using Table = jo::Batch<jo::Mut<T, 2>>;
template <class T, int Rank>
using Wide = jo::Batch<jo::In<jo::Compute<T>, Rank>>;
// In a half type, Adam's squares would underflow and its slow decay would round away.
template <class T>
using Moments = Table<jo::Compute<T>>;
using RowIndices = jo::Batch<jo::In<int32_t, 1>>;

// A step's at(item) gives a function of a position in the table and the gradient there. The
// position is an index or jo::Lanes.
template <class T>
struct SgdStep {
  Table<T> table;
  Wide<T, 0> rate;

  struct Item {
    jo::Mut<T, 2> table;
    jo::Compute<T> rate;

    template <class Index, class V>
    JO_FN void operator()(Index at, V grad) const {
      table[at] = V(table[at]) - rate * grad;
    }
  };
  JO_FN Item at(int64_t item) const { return {table[item], *rate[item]}; }
};

template <class T>
struct AdamStep {
  Table<T> table;
  Moments<T> mu, nu;
  Wide<T, 1> settings;

  struct Item {
    jo::Mut<T, 2> table;
    jo::Mut<jo::Compute<T>, 2> mu, nu;
    jo::Compute<T> rate, b1, b2, eps, first_scale, second_scale;

    template <class Index, class V>
    JO_FN void operator()(Index at, V grad) const {
      const V first = b1 * V(mu[at]) + (1 - b1) * grad;
      const V second = b2 * V(nu[at]) + (1 - b2) * grad * grad;
      mu[at] = first;
      nu[at] = second;
      table[at] =
          V(table[at]) - rate * first * first_scale / (jo::sqrt(second * second_scale) + eps);
    }
  };
  JO_FN Item at(int64_t item) const {
    const auto s = settings[item];
    return {table[item], mu[item], nu[item], s[0], s[1], s[2], s[3], s[4], s[5]};
  }
};

// The kernels. Driver::run(ctx, step, rows, indices) applies a step to each element of the rows,
// and Driver::on_host(ctx, batch) has the elements of a small array where the host can read them.
template <class Driver>
struct Sgd {
  template <class T>
  void operator()(jo::Context& ctx, Table<T> table, Wide<T, 2> rows, RowIndices indices,
                  Wide<T, 0> rate) const {
    Driver::run(ctx, SgdStep<T>{table, rate}, rows, indices);
  }
};

template <class Driver>
struct Adam {
  template <class T>
  void operator()(jo::Context& ctx, Table<T> table, Moments<T> mu, Moments<T> nu, Wide<T, 2> rows,
                  RowIndices indices, Wide<T, 1> settings) const {
    const auto host = Driver::on_host(ctx, settings);
    for (int64_t item = 0; item < settings.count(); ++item) {
      const auto* s = &host[settings[item].data() - settings.data()];
      if (s[4] > 0 && s[5] > 0) continue;
      jo::detail::raise("step counts from 1, and b1 and b2 must be at least 0 and below 1");
    }
    Driver::run(ctx, AdamStep<T>{table, mu, nu, settings}, rows, indices);
  }
};

}  // namespace sparse
