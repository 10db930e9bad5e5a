// Random draws from Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
//
// Every element has a stream of its own, so its bits depend on no thread, vector width or platform.
// Word `w` of element `j` of item `i` is word `w % 4` of the block whose counter is
//   (low 32 bits of i, low 32 bits of j, next 16 bits of i | next 16 bits of j << 16, w / 4).
// An elementwise op has one element an item. Stored programs rely on this layout.
#pragma once

#include "config.h"
#include "dual.h"
#include "math.h"
#include "simd.h"
#include "views.h"

namespace jo {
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

// Where the streams of a vector's lanes start.
template <int N>
struct Streams {
  using U = Vec<uint32_t, N>;
  U key[2];
  U counter[3];

  Streams() = default;
  // Lane `l` is element `element + l * element_step` of item `item + l * item_step`; steps are 0
  // or 1.
  JO_FN Streams(uint32_t k0, uint32_t k1, uint64_t item, uint32_t item_step, uint64_t element,
                uint32_t element_step)
      : key{U(k0), U(k1)} {
    counter[0] = U(uint32_t(item)) + U::iota() * item_step;
    counter[1] = U(uint32_t(element)) + U::iota() * element_step;
    counter[2] = U(uint32_t(item >> 32) + (uint32_t(element >> 32) << 16));
    if (uint32_t(item) > ~uint32_t(N) || uint32_t(element) > ~uint32_t(N)) {
      counter[2] += select(counter[0] < U(uint32_t(item)), U(1), U(0));
      counter[2] += select(counter[1] < U(uint32_t(element)), U(1 << 16), U(0));
    }
  }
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
  JO_FN explicit Random(const detail::Streams<N>& streams) : streams_(streams), block_() {}

  JO_FN U bits() {
    if (used_ % 4 == 0) {
      block_[0] = streams_.counter[0];
      block_[1] = streams_.counter[1];
      block_[2] = streams_.counter[2];
      block_[3] = U(used_ / 4);
      detail::philox(block_, streams_.key[0], streams_.key[1]);
    }
    ++used_;
    U word = block_[0];
    block_[0] = block_[1];
    block_[1] = block_[2];
    block_[2] = block_[3];
    return word;
  }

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
  U block_[4];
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

  // The draws of element `j`, or inside jo::for_lanes of the elements that `j` stands for.
  template <class T>
  JO_FN Random<Compute<T>> at(int64_t j = 0) const {
    return Random<Compute<T>>(detail::Streams<1>(k0_, k1_, item_, 0, j, 0));
  }
  template <class T, int N, bool Partial>
  JO_FN Random<Vec<Compute<T>, N>> at(Lanes<N, Partial> j) const {
    return Random<Vec<Compute<T>, N>>(detail::Streams<N>(k0_, k1_, item_, 0, j.start, 1));
  }

 private:
  friend class Batch<Key>;
  uint32_t k0_, k1_;
  uint64_t item_;
};

template <>
class Batch<Key> {
 public:
  Batch() = default;
  JO_FN Batch(const JoCall& call, const JoArray& array)
      : data_(static_cast<const char*>(array.data)),
        has_offset_(array.shape[0] == 4),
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
    if (N == 1 || (keys_.strides[last] == 0 && indices_.strides[last] <= 1)) {
      Key key = (*this)[first];
      return detail::Streams<N>(key.k0_, key.k1_, key.item_, uint32_t(indices_.strides[last]), 0,
                                0);
    }
    return gather<N>(first);
  }

 private:
  template <int N>
  JO_HOST_DEVICE detail::Streams<N> gather(int64_t first) const {
    uint32_t words[4][N];
    int64_t last = count() - 1;
    for (int lane = 0; lane < N; ++lane) {
      Key key = (*this)[first + lane < last ? first + lane : last];
      words[0][lane] = key.k0_;
      words[1][lane] = key.k1_;
      words[2][lane] = uint32_t(key.item_);
      words[3][lane] = uint32_t(key.item_ >> 32);
    }
    using U = Vec<uint32_t, N>;
    detail::Streams<N> streams;
    streams.key[0] = U::load(words[0]);
    streams.key[1] = U::load(words[1]);
    streams.counter[0] = U::load(words[2]);
    streams.counter[1] = U(0);
    streams.counter[2] = U::load(words[3]);
    return streams;
  }

  const char* data_;
  bool has_offset_;
  int64_t index_;
  detail::Walk keys_, indices_;
};

}  // namespace jo
