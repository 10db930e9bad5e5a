// What a norm knows of its row, and how it finds that for the rare row that defeats a team's sums.
#pragma once

#include <type_traits>

#include "team.h"

namespace rows {

// A row whose squares would overflow is multiplied by a power of two first, its unit. Every row
// whose spread is above kWidest gets the same one, so that a sign can record it.
template <class C>
inline constexpr C kWidest = sizeof(C) == 4 ? 0x1p40 : 0x1p480;
template <class C>
inline constexpr C kSmallUnit = sizeof(C) == 4 ? 0x1p-84 : 0x1p-544;

// The moments of `unit` times a row. The mean is kept as a rounded part and a rest: beside a large
// mean, its own rounding error would otherwise be a good share of a small deviation.
template <class C>
struct Moments {
  C unit, mean, rest, rstd;

  JO_FN static Moments from_saved(C mean, C rest, C rstd) {
    if (__builtin_expect(rstd < 0, false)) return {kSmallUnit<C>, mean, rest, -rstd};
    return {1, mean, rest, rstd};
  }
  JO_FN C saved_rstd() const { return jo::select(unit == 1, rstd, -rstd); }

  template <class V>
  JO_FN V normalise(V x) const {
    return jo::fma(jo::fma(x, unit, -mean), rstd, -rest * rstd);
  }
  // For a mean of 0.
  template <class V>
  JO_FN V rescale(V x) const {
    return x * unit * rstd;
  }
};

// Short runs are summed apart, which keeps the error small.
template <class F>
JO_FN double mean_alone(int64_t size, F term) {
  double total = 0, run = 0;
  for (int64_t i = 0; i < size; ++i) {
    run += term(i);
    if (i % 32 == 31) total += run, run = 0;
  }
  return (total + run) / size;
}

// Right for any finite row, and far slower than a team. Each member of a team works alone here,
// since the teams of a GPU's block must all meet at the same barriers, and only some come this way.
template <class T, class C>
JO_HOST_DEVICE __attribute__((noinline, cold)) Moments<C> careful_moments(const T* row,
                                                                          int64_t size, C eps,
                                                                          bool is_centred) {
  C low = is_centred ? C(row[0]) : 0, high = low;
  for (int64_t i = 0; i < size; ++i) {
    const C x = C(row[i]);
    if (x != x) return {1, x, x, x};
    low = x < low ? x : low, high = x > high ? x : high;
  }
  // The point of the row's range that is nearest to 0. Taking it off removes a large mean exactly.
  const double unit = high - low > kWidest<C> ? kSmallUnit<C> : 1;
  const double origin = (low > 0 ? low : high < 0 ? high : 0) * unit;
  const double offset =
      is_centred ? mean_alone(size, [&](int64_t i) { return C(row[i]) * unit - origin; }) : 0;
  const double variance = mean_alone(size, [&](int64_t i) {
    const double deviation = C(row[i]) * unit - origin - offset;
    return deviation * deviation;
  });
  const C mean = origin + offset;
  return {C(unit), mean, C(origin - mean + offset), C(1 / jo::sqrt(variance + eps * unit * unit))};
}

// The moments from a team's sums, where those can be trusted. They cannot if they overflowed, nor
// if the rest exceeds the deviation: the variance was then the difference of two larger numbers.
template <bool IsCentred, class Team, class T, class C, class V>
JO_FN Moments<V> moments_of(const Team& team, const T* input, C eps, V mean, V rest, V variance) {
  const V padded = variance + eps;
  const auto is_sound = (rest * rest <= padded) & (padded < -minus_infinity<C>());
  Moments<V> moments{1, mean, rest, jo::rsqrt(padded)};
  if constexpr (std::is_same_v<V, C>) {
    if (!is_sound) moments = careful_moments(input, team.size, eps, IsCentred);
  } else if (__builtin_expect(!is_sound.all(), false)) {
    for (int r = 0; r < team.count; ++r) {
      if (is_sound[r]) continue;
      const auto own = careful_moments(input + r * team.size, team.size, eps, IsCentred);
      // Spare lanes repeat the last row.
      const auto lane = jo::min(V::iota(), C(team.count - 1)) == C(r);
      moments = {jo::select(lane, own.unit, moments.unit), jo::select(lane, own.mean, moments.mean),
                 jo::select(lane, own.rest, moments.rest),
                 jo::select(lane, own.rstd, moments.rstd)};
    }
  }
  return moments;
}

}  // namespace rows
