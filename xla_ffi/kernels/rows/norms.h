// RMS and layer normalisation. Weights and statistics have the compute type C.
#pragma once

#include "moments.h"

namespace rows {

template <class On>
struct RmsNorm : Forward {
  static constexpr int kLongestInColumns = 31;

  template <class Team, class T, class C>
  JO_FN static void row(const Team& team, const T* input, const C* scale, C eps, T* y, C* rstd) {
    const auto x = team.read(input);
    const C share = C(1) / team.size;
    const auto square = team.sum(ROWS_AT(at) { return x[at] * x[at]; }) * share;
    const typename Team::Value zero = 0;
    const auto moments = moments_of<false>(team, input, eps, zero, zero, square);
    team.write(
        y, ROWS_AT(at) {
          x.prefetch(at);
          return moments.rescale(x[at]) * at.load(scale);
        });
    save(team, rstd, moments.saved_rstd());
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> x, In<Compute<T>> scale, double eps, Out<T> y,
                  jo::Batch<jo::Out<Compute<T>>> rstd) const {
    On::template run<RmsNorm>(ctx, x, scale, Compute<T>(eps), y, rstd);
  }
};

// With n = r x and g = dy scale, dx = r (g - n mean(g n)).
template <class On>
struct RmsNormGrad {
  template <class Team, class T, class C, class Total>
  JO_FN static void row(const Team& team, const T* input, const C* scale, const C* rstd,
                        const T* cotangent, T* dx, Total& dscale) {
    const auto x = team.read(input), dy = team.read(cotangent);
    const auto moments = Moments<C>::from_saved(0, 0, *rstd);
    const C r = moments.rstd * moments.unit;
    const C pull = team.sum(ROWS_AT(at) {
      auto share = dy[at] * moments.rescale(x[at]);
      dscale.add(at, share);
      return share * at.load(scale);
    }) / team.size;
    team.write(
        dx, ROWS_AT(at) {
          x.prefetch(at), dy.prefetch(at);
          return jo::fma(dy[at], at.load(scale), moments.rescale(x[at]) * -pull) * r;
        });
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> x, In<Compute<T>> scale,
                  jo::Batch<jo::In<Compute<T>>> rstd, In<T> dy, Out<T> dx,
                  Sum<Compute<T>> dscale) const {
    const Sum<Compute<T>> sums[] = {dscale};
    On::template run_summing<RmsNormGrad>(ctx, sums, x, scale, rstd, dy, dx);
  }
};

template <class On>
struct LayerNorm : Forward {
  template <class Team, class T, class C>
  JO_FN static void row(const Team& team, const T* input, const C* scale, const C* bias, C eps,
                        T* y, C* saved) {
    const auto x = team.read(input);
    // A short row's time is the latency of this chain, which divisions would lengthen.
    const C share = C(1) / team.size;
    const auto mean = team.sum(ROWS_AT(at) { return x[at]; }) * share;
    const auto sums = team.sums(ROWS_AT(at) {
      auto deviation = x[at] - mean;
      return two(deviation, deviation * deviation);
    });
    const auto rest = sums.first * share;
    const auto variance = sums.second * share - rest * rest;
    const auto moments = moments_of<true>(team, input, eps, mean, rest, variance);
    team.write(
        y, ROWS_AT(at) {
          x.prefetch(at);
          return jo::fma(moments.normalise(x[at]), at.load(scale), at.load(bias));
        });
    save(team, saved, moments.mean, moments.rest, moments.saved_rstd());
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> x, In<Compute<T>> scale, In<Compute<T>> bias, double eps,
                  Out<T> y, Out<Compute<T>> moments) const {
    On::template run<LayerNorm>(ctx, x, scale, bias, Compute<T>(eps), y, moments);
  }
};

// With n the normalised row and g = dy scale, dx = rstd (g - mean(g) - n mean(g n)).
template <class On>
struct LayerNormGrad {
  template <class Team, class T, class C, class Total>
  JO_FN static void row(const Team& team, const T* input, const C* scale, const C* saved,
                        const T* cotangent, T* dx, Total& dscale, Total& dbias) {
    const auto x = team.read(input), dy = team.read(cotangent);
    const auto moments = Moments<C>::from_saved(saved[0], saved[1], saved[2]);
    const C rstd = moments.rstd * moments.unit;
    const auto sums = team.sums(ROWS_AT(at) {
      auto given = dy[at], share = given * moments.normalise(x[at]), weight = at.load(scale);
      dscale.add(at, share);
      dbias.add(at, given);
      return two(given * weight, share * weight);
    });
    const C shift = -sums.first / team.size, pull = -sums.second / team.size;
    team.write(
        dx, ROWS_AT(at) {
          x.prefetch(at), dy.prefetch(at);
          auto centred = jo::fma(dy[at], at.load(scale), shift);
          return jo::fma(moments.normalise(x[at]), pull, centred) * rstd;
        });
  }

  template <class T>
  void operator()(jo::Context& ctx, In<T> x, In<Compute<T>> scale, In<Compute<T>> moments, In<T> dy,
                  Out<T> dx, Sum<Compute<T>> dscale, Sum<Compute<T>> dbias) const {
    const Sum<Compute<T>> sums[] = {dscale, dbias};
    On::template run_summing<LayerNormGrad>(ctx, sums, x, scale, moments, dy, dx);
  }
};

}  // namespace rows
