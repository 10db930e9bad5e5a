// Softmax, log-softmax and cross entropy. Positions that `where` leaves out count as -inf, and no
// value there reaches a result, not even a NaN.
#pragma once

#include <type_traits>

#include "team.h"

namespace rows {

template <class At, class V>
JO_FN V masked(At at, const bool* where, V value, typename V::Scalar fill) {
  if (!where) return value;
  auto flags = at.load(reinterpret_cast<const uint8_t*>(where));
  return jo::select(jo::convert<int32_t>(flags) != 0, value, fill);
}

// log(sum(exp(x))) is peak + log(total). Adding the two would round away most of the second.
template <class C>
struct LogSumExp {
  C peak, total;
};

// Reads the row once, in parts that fit in the team's fastest memory.
template <class Team, class T, class C = Compute<T>>
JO_FN LogSumExp<C> log_sum_exp_in_parts(const Team& team, const T* input, const bool* where) {
  const C none = minus_infinity<C>();
  C peak = none;
  double total = 0;
  for (int64_t begin = 0; begin < team.size; begin += team.span()) {
    const Team part = team.part(begin);
    const auto x = part.read(input + begin);
    const bool* flags = where ? where + begin : nullptr;
    auto logit = ROWS_AT(at) { return masked(at, flags, x[at], none); };
    const C higher = jo::max(peak, part.max(logit));
    // While all is -inf, any finite shift gives the sum, which is 0.
    const C shift = higher == none ? 0 : higher;
    const C sum = part.sum(ROWS_AT(at) {
      x.prefetch(at);
      return jo::exp_nonpositive(logit(at) - shift);
    });
    if (begin > 0 && higher != peak) total *= jo::exp(peak - shift);
    total += sum;
    peak = higher;
  }
  return {peak, C(total)};
}

template <class Team, class T, class C = Compute<T>>
JO_FN LogSumExp<typename Team::Value> log_sum_exp(const Team& team, const T* input,
                                                  const bool* where) {
  if constexpr (std::is_same_v<typename Team::Value, C>) {
    return log_sum_exp_in_parts(team, input, where);
  } else {
    // Rows that a team takes several of are short.
    const auto x = team.read(input);
    auto logit = ROWS_AT(at) { return masked(at, where, x[at], minus_infinity<C>()); };
    const auto peak = team.max(logit);
    return {peak, team.sum(ROWS_AT(at) { return jo::exp_nonpositive(logit(at) - peak); })};
  }
}

template <class On>
struct Softmax : Forward {
  template <class Team, class T, class C = Compute<T>>
  JO_FN static void row(const Team& team, const T* input, const bool* where, T* y) {
    const auto x = team.read(input);
    auto logit = ROWS_AT(at) { return masked(at, where, x[at], minus_infinity<C>()); };
    const auto peak = team.max(logit);
    auto weights = team.cache(y, ROWS_AT(at) { return jo::exp_nonpositive(logit(at) - peak); });
    const auto inverse = 1 / team.sum(ROWS_AT(at) {
      x.prefetch(at);
      return weights.fill(at);
    });
    team.write(y, ROWS_AT(at) { return masked(at, where, weights[at] * inverse, 0); });
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> x, Where where, Out<T> y) const {
    On::template run<Softmax>(ctx, x, where, y);
  }
};

// dx = y (dy - sum(y dy))
template <class On>
struct SoftmaxGrad {
  template <class Team, class T>
  JO_FN static void row(const Team& team, const T* output, const bool* where, const T* cotangent,
                        T* dx) {
    const auto y = team.read(output), dy = team.read(cotangent);
    const auto mean = team.sum(ROWS_AT(at) { return masked(at, where, y[at] * dy[at], 0); });
    team.write(
        dx, ROWS_AT(at) {
          y.prefetch(at), dy.prefetch(at);
          return masked(at, where, y[at] * (dy[at] - mean), 0);
        });
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> y, Where where, In<T> dy, Out<T> dx) const {
    On::template run<SoftmaxGrad>(ctx, y, where, dy, dx);
  }
};

template <class On>
struct LogSoftmax : Forward {
  template <class Team, class T, class C>
  JO_FN static void row(const Team& team, const T* input, const bool* where, T* y, C* saved) {
    const auto sum = log_sum_exp(team, input, where);
    const auto log_total = jo::log(sum.total);
    const auto x = team.read(input);
    team.write(
        y, ROWS_AT(at) {
          return masked(at, where, x[at] - sum.peak - log_total, minus_infinity<C>());
        });
    save(team, saved, sum.peak, sum.total);
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> x, Where where, Out<T> y, Out<Compute<T>> sum) const {
    On::template run<LogSoftmax>(ctx, x, where, y, sum);
  }
};

// dx = dy - softmax(x) sum(dy). The softmax comes from x, since exp(y) would magnify y's rounding.
template <class On>
struct LogSoftmaxGrad {
  template <class Team, class T, class C>
  JO_FN static void row(const Team& team, const T* input, const bool* where, const C* saved,
                        const T* cotangent, T* dx) {
    const auto x = team.read(input), dy = team.read(cotangent);
    const C peak = saved[0];
    const C pull = -team.sum(ROWS_AT(at) { return masked(at, where, dy[at], 0); }) / saved[1];
    team.write(
        dx, ROWS_AT(at) {
          x.prefetch(at), dy.prefetch(at);
          return masked(at, where, jo::fma(jo::exp_nonpositive(x[at] - peak), pull, dy[at]), 0);
        });
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> x, Where where, In<Compute<T>> sum, In<T> dy,
                  Out<T> dx) const {
    On::template run<LogSoftmaxGrad>(ctx, x, where, sum, dy, dx);
  }
};

using Labels = jo::Batch<jo::In<int32_t>>;

// A label that is no class gives NaN, and no gradient.
template <class On>
struct CrossEntropy : Forward {
  // It has no row to transpose back.
  static constexpr int kLongestInColumns = 127;

  template <class Team, class T, class C>
  JO_FN static void row(const Team& team, const T* logits, const int32_t* label, C* loss,
                        C* saved) {
    const auto sum = log_sum_exp(team, logits, nullptr);
    save(team, loss, (sum.peak - pick(team, logits, label)) + jo::log(sum.total));
    save(team, saved, sum.peak, sum.total);
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> logits, Labels labels,
                  jo::Batch<jo::Out<Compute<T>>> loss, Out<Compute<T>> sum) const {
    On::template run<CrossEntropy>(ctx, logits, labels, loss, sum);
  }
};

// dlogits = dloss (softmax(logits) - one_hot(label))
template <class On>
struct CrossEntropyGrad : Backward {
  template <class Team, class T, class C>
  JO_FN static void row(const Team& team, const T* logits, const int32_t* label, const C* saved,
                        const C* dloss, T* dlogits) {
    const auto x = team.read(logits);
    if constexpr (std::is_same_v<typename Team::Value, C>) {
      const bool is_class = *label >= 0 && *label < team.size;
      const C peak = saved[0], factor = *dloss / saved[1];
      team.write(
          dlogits, ROWS_AT(at) {
            // A padded row's logits may be anything, and a factor of 0 would keep their NaN.
            auto share = jo::exp_nonpositive(x[at] - peak) * factor;
            return is_class ? share : decltype(share)(0);
          });
      team.wait();
      if (team.leads() && is_class) {
        dlogits[*label] = jo::fma(jo::exp(C(logits[*label]) - peak), factor, -*dloss);
      }
    } else {
      const auto labels = team.each(label), peak = team.each(saved, 2), pull = team.each(dloss);
      const auto factor = pull / team.each(saved + 1, 2);
      const auto is_class = (labels >= C(0)) & (labels < C(team.size));
      team.write(
          dlogits, ROWS_AT(at) {
            const auto hit = jo::select(labels == C(at.index), -pull, C(0));
            return jo::select(is_class, jo::fma(jo::exp_nonpositive(x[at] - peak), factor, hit),
                              C(0));
          });
    }
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> logits, Labels labels, In<Compute<T>> sum,
                  jo::Batch<jo::In<Compute<T>>> dloss, Out<T> dlogits) const {
    On::template run<CrossEntropyGrad>(ctx, logits, labels, sum, dloss, dlogits);
  }
};

}  // namespace rows
