// Random draws from Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
//
// Every item, and every element of an item, has a stream of its own, so its bits depend on no
// thread, vector width or platform. Four neighbours share each block, which makes a draw four times
// cheaper. Word `w` of the stream at position `p` is word `p % 4` of the block whose counter is
//   (low 32 bits of p / 4, low 32 bits of q, next 16 bits of p / 4 | next 16 bits of q << 16, w +
//   d).
// For item i, p = i and q = d = 0. For its element j, p = j, q = i and d = 2^31.
// Stored programs rely on this layout.
#pragma once

#include "config.h"
#include "dual.h"
#include "math.h"
#include "simd.h"
#include "views.h"

namespace jo {

class Key;

namespace detail {

template <class U>
JO_FN void philox(U (&c)[4], U k0, U k1) {
#if defined(__CUDA_ARCH__)
#pragma unroll
#elif !defined(__CUDACC__)
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    U hi0, lo0, hi1, lo1;
    mul_wide(U(0xD2511F53u), c[0], hi0, lo0);
    mul_wide(U(0xCD9E8D57u), c[2], hi1, lo1);
    c[0] = hi1 ^ c[1] ^ k0;
    c[1] = lo1;
    c[2] = hi0 ^ c[3] ^ k1;
    c[3] = lo0;
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
}

struct Stream {
  uint32_t k0, k1;
  uint64_t p, q;
  uint32_t d;

  JO_FN uint32_t high() const { return uint32_t(p >> 34) + (uint32_t(q >> 32) << 16); }

  JO_FN uint32_t word(uint32_t w) const {
    uint32_t c[4] = {uint32_t(p >> 2), uint32_t(q), high(), w + d};
    philox(c, k0, k1);
    return p & 2 ? (p & 1 ? c[3] : c[2]) : (p & 1 ? c[1] : c[0]);
  }
};

// The streams of a vector's lanes: consecutive ones from `first` on, or else those of the items of
// `batch` from `item` on.
template <int N>
struct Streams {
  Stream first;
  const Batch<Key>* batch = nullptr;
  int64_t item = 0;

  JO_FN Vec<uint32_t, N> word(uint32_t w) const {
    if constexpr (N == 1) {
      return first.word(w);
    } else {
      if constexpr (N >= 4) {
        if (!batch && first.p % 4 == 0 && uint32_t(first.p >> 2) <= ~uint32_t(N)) {
          using U = Vec<uint32_t, N / 4>;
          U c[4] = {U::iota() + uint32_t(first.p >> 2), U(uint32_t(first.q)), U(first.high()),
                    U(w + first.d)};
          philox(c, U(first.k0), U(first.k1));
          return weave(weave(c[0], c[2]), weave(c[1], c[3]));
        }
      }
      uint32_t words[N];
      lane_by_lane(*this, w, words);
      return Vec<uint32_t, N>::load(words);
    }
  }

 private:
  template <int M>
  JO_FN static Vec<uint32_t, 2 * M> weave(Vec<uint32_t, M> a, Vec<uint32_t, M> b) {
    Vec<uint32_t, M> lo, hi;
    interleave(a, b, lo, hi);
    return concat(lo, hi);
  }

  JO_HOST_DEVICE static void lane_by_lane(Streams streams, uint32_t w, uint32_t* words);
};

}  // namespace detail

// The draws of one element, or of a vector's worth. X is the type of an elementwise body, a
// jo::Vec, or a plain number. Each call takes the next words of the stream.
template <class X>
class Random {
  using Lane = Random<Vec<X, 1>>;

 public:
  JO_FN explicit Random(const detail::Streams<1>& streams) : lane_(streams) {}
  JO_FN uint32_t bits() { return lane_.bits()[0]; }
  JO_FN X uniform() { return lane_.uniform()[0]; }
  JO_FN X normal() { return lane_.normal()[0]; }
  JO_FN X integers(int64_t low, int64_t high) { return lane_.integers(low, high)[0]; }

 private:
  Lane lane_;
};

template <class T, int N>
class Random<Vec<T, N>> {
  using X = Vec<T, N>;
  using U = Vec<uint32_t, N>;

 public:
  JO_FN explicit Random(const detail::Streams<N>& streams) : streams_(streams) {}

  JO_FN U bits() { return streams_.word(used_++); }

  // On [0, 1), in steps of 2^-24 for float (one word) and 2^-53 for double (two).
  JO_FN X uniform() {
    static_assert(detail::is_float<T>, "uniform() and normal() need float or double");
    if constexpr (detail::is_same<T, float>) {
      return small(bits() >> 8) * 0x1p-24f;
    } else {
      X high = small(bits() >> 5);
      return (high * 0x1p26 + small(bits() >> 6)) * 0x1p-53;
    }
  }

  // The inverse distribution function at the middle of a uniform step, so never infinite.
  JO_FN X normal() {
    constexpr T step = detail::is_same<T, float> ? 0x1p-24 : 0x1p-53;
    return 1.4142135623730951 * erfinv((2 * uniform() - 1) + step);
  }

  // On [low, high), which holds between 1 and 2^32 - 1 values. Two words keep the bias under 2^-32.
  JO_FN X integers(int64_t low, int64_t high) {
    U range = U(uint32_t(high - low)), top, middle, carry, unused;
    mul_wide(bits(), range, top, middle);
    mul_wide(bits(), range, carry, unused);
    top += select(middle + carry < middle, U(1), U(0));
    if constexpr (detail::is_same<T, float>) {
      return convert<T>(convert<double>(top) + double(low));
    } else {
      return convert<T>(top) + X(low);
    }
  }

 private:
  // Signed conversion is one instruction everywhere.
  JO_FN static X small(U word) { return convert<T>(bit_cast<int32_t>(word)); }

  detail::Streams<N> streams_;
  uint32_t used_ = 0;
};

// A draw is a constant to differentiation.
template <class V, int K>
class Random<Dual<V, K>> {
 public:
  template <int N>
  JO_FN explicit Random(const detail::Streams<N>& streams) : values_(streams) {}
  JO_FN Dual<V, K> uniform() { return values_.uniform(); }
  JO_FN Dual<V, K> normal() { return values_.normal(); }
  JO_FN Dual<V, K> integers(int64_t low, int64_t high) { return values_.integers(low, high); }

 private:
  Random<V> values_;
};

// A `Key` argument, as one item sees it.
class Key {
 public:
  Key() = default;
  JO_FN Key(uint32_t k0, uint32_t k1, uint64_t item) : k0_(k0), k1_(k1), item_(item) {}

  // The item's own draws, which are what an elementwise body gets.
  template <class T>
  JO_FN Random<Compute<T>> at() const {
    return Random<Compute<T>>(detail::Streams<1>{stream()});
  }
  // The draws of element `j`, or inside jo::for_lanes of the elements that `j` stands for.
  template <class T>
  JO_FN Random<Compute<T>> at(int64_t j) const {
    return Random<Compute<T>>(detail::Streams<1>{stream(j)});
  }
  template <class T, int N, bool Partial>
  JO_FN Random<Vec<Compute<T>, N>> at(Lanes<N, Partial> j) const {
    return Random<Vec<Compute<T>, N>>(detail::Streams<N>{stream(j.start)});
  }

 private:
  friend class Batch<Key>;
  template <int N>
  friend struct detail::Streams;

  JO_FN detail::Stream stream() const { return {k0_, k1_, item_, 0, 0}; }
  JO_FN detail::Stream stream(uint64_t j) const { return {k0_, k1_, j, item_, 1u << 31}; }

  uint32_t k0_, k1_;
  uint64_t item_;
};

template <>
class Batch<Key> {
 public:
  Batch() = default;
  JO_FN Batch(const JoCall& call, const JoArray& array)
      : data_(static_cast<const char*>(array.data)),
        has_offset_(array.shape[0] > 2),
        index_(call.index),
        keys_(call, array.strides),
        indices_(call, call.index_strides) {}

  JO_FN int64_t count() const { return keys_.size(); }
  JO_FN Key operator[](int64_t item) const {
    // The key of a shard is followed by the index of the shard's first item.
    auto* words = reinterpret_cast<const uint32_t*>(data_ + keys_.offset(item));
    uint64_t offset = has_offset_ ? uint64_t(words[3]) << 32 | words[2] : 0;
    return Key(words[0], words[1], offset + index_ + indices_.offset(item));
  }

  // The streams of N items from `first` on, along the last batch axis.
  template <int N>
  JO_FN detail::Streams<N> streams(int64_t first) const {
    int last = keys_.rank > 0 ? keys_.rank - 1 : 0;
    const bool consecutive = N == 1 || (keys_.strides[last] == 0 && indices_.strides[last] == 1);
    return {(*this)[first].stream(), consecutive ? nullptr : this, first};
  }

 private:
  const char* data_;
  bool has_offset_;
  int64_t index_;
  detail::Walk keys_, indices_;
};

// Every lane computes a block of its own, and keeps one word of it.
template <int N>
JO_HOST_DEVICE __attribute__((noinline)) void detail::Streams<N>::lane_by_lane(Streams streams,
                                                                               uint32_t w,
                                                                               uint32_t* words) {
  uint32_t parts[7][N];
  const int64_t last = streams.batch ? streams.batch->count() - 1 : 0;
  for (int lane = 0; lane < N; ++lane) {
    Stream s = streams.first;
    s.p += lane;
    if (streams.batch) {
      s = (*streams.batch)[streams.item + lane < last ? streams.item + lane : last].stream();
    }
    const uint32_t own[] = {uint32_t(s.p >> 2), uint32_t(s.q), s.high(), w + s.d, s.k0, s.k1,
                            uint32_t(s.p % 4)};
    for (int k = 0; k < 7; ++k) parts[k][lane] = own[k];
  }
  using U = Vec<uint32_t, (N < lanes<uint32_t> ? N : lanes<uint32_t>)>;
  for (int at = 0; at < N; at += U::size) {
    U c[4];
    for (int k = 0; k < 4; ++k) c[k] = U::load(parts[k] + at);
    philox(c, U::load(parts[4] + at), U::load(parts[5] + at));
    const U pick = U::load(parts[6] + at);
    select(pick < 2, select(pick == 0, c[0], c[1]), select(pick == 2, c[2], c[3]))
        .store(words + at);
  }
}

}  // namespace jo
