// The team of team.h on a CPU: the SIMD lanes of one thread. Later passes find a row in the cache.
#pragma once

#include <algorithm>
#include <type_traits>

#include "team.h"

namespace rows {

template <class T>
class CpuTeam {
  using C = Compute<T>;
  // A step of four registers gives the processor four chains of dependent operations to overlap.
  // The dtypes that matter less get by with less code.
  static constexpr int kLanes = jo::lanes<C>;
  static constexpr int kStep = kLanes * (std::is_same_v<T, double>     ? 1
                                         : std::is_same_v<T, jo::half> ? 2
                                                                       : 4);
  // So many steps are summed apart from the others, which keeps a long row's error small.
  static constexpr int kStepsPerBlock = 16;
  // A result this large would leave the cache before it is read, and push the arguments out first.
  static constexpr size_t kStreamedBytes = 8 << 20;
  // Longer rows are their own scratch, which must then stay in the cache.
  static constexpr int64_t kLongestStreamed = 1 << 16;
  static constexpr int64_t kLine = 64 / sizeof(T);
  // Rows that start anywhere in a cache line take more steps to stream. That pays if they are long,
  // and not for a half type, whose time is in its arithmetic.
  static constexpr int64_t kShortestRagged = sizeof(T) == 2 ? INT64_MAX : 16 * kLine;
  using Narrow = jo::Vec<C, kLanes>;
  using Wide = jo::Vec<C, kStep>;
  using Step = jo::Lanes<kStep, false>;
  using Tail = jo::Lanes<kLanes, true>;

 public:
  using Value = C;

  // A team serves one range of a parallel_for, in a call that has `count` rows.
  CpuTeam(const jo::Context& ctx, int64_t count, int64_t size)
      : size(size),
        streams_(count * size * sizeof(T) >= kStreamedBytes && size <= kLongestStreamed &&
                 (size % kStep == 0 || size >= kShortestRagged)),
        scratch_(streams_ || !std::is_same_v<T, C> ? ctx.workspace<C>(size) : nullptr) {}

  int64_t size;

  struct Row {
    const T* data;
    int64_t size;

    template <class At>
    JO_INLINE auto operator[](At at) const {
      return at.load(data);
    }
    template <int N, bool IsPartial>
    JO_INLINE void prefetch(jo::Lanes<N, IsPartial> at) const {
      // An address past the array does no harm here, but may not be formed as a pointer.
      const uintptr_t next = reinterpret_cast<uintptr_t>(data + at.start) + size * sizeof(T);
#pragma GCC unroll 4
      for (size_t byte = 0; byte < N * sizeof(T); byte += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(next + byte));
      }
    }
  };

  template <class F>
  struct Cache {
    C* data;
    F compute;

    template <class At>
    JO_INLINE auto fill(At at) {
      auto value = compute(at);
      at.store(data, value);
      return value;
    }
    template <class At>
    JO_INLINE auto operator[](At at) const {
      return at.load(data);
    }
  };

  struct Total {
    C* data;

    template <class At, class V>
    JO_INLINE void add(At at, V value) {
      at.store(data, at.load(data) + value);
    }
  };

  JO_INLINE Row read(const T* data) const { return {data, size}; }

  template <class F>
  JO_INLINE Cache<F> cache(T* result, F compute) const {
    if constexpr (std::is_same_v<T, C>) {
      return {streams_ ? scratch_ : result, compute};
    } else {
      return {scratch_, compute};
    }
  }

  JO_INLINE int64_t span() const { return 4096 / sizeof(T); }
  JO_INLINE CpuTeam part(int64_t begin) const {
    CpuTeam part = *this;
    part.size = std::min(span(), size - begin);
    return part;
  }
  JO_INLINE bool leads() const { return true; }
  JO_INLINE void wait() const {}

  template <class F>
  JO_INLINE void write(T* result, F f) const {
    // Only whole cache lines are streamed. A row may share its first and last with its neighbours.
    const int64_t gap = -reinterpret_cast<uintptr_t>(result) % 64 / sizeof(T);
    const int64_t first = streams_ ? std::min(gap, size) : 0;
    const int64_t last = streams_ ? size - (size - first) % kLine : 0;
    for (int64_t i = 0, end = first ? first : size; i < size; end = size) {
      for (; i >= first && i + kStep <= size; i += kStep) {
        Wide value = f(Step{i, kStep});
        streams_ ? jo::stream(value, result + i) : value.store(result + i);
      }
      while (i < end) {
        const Tail at{i, int(std::min<int64_t>(kLanes, end - i))};
        const Narrow value = f(at);
        i >= first&& i < last ? jo::stream(value, result + i) : at.store(result, value);
        i += at.count;
      }
    }
  }

  template <class F>
  JO_INLINE C max(F f) const {
    Narrow peak = minus_infinity<C>();
    auto larger = [](Narrow a, Narrow b) { return jo::at_least(a, b); };
    int64_t i = 0;
    for (; i + kStep <= size; i += kStep) peak = larger(peak, fold(f(Step{i, kStep}), larger));
    for (; i < size; i += kLanes) peak = larger(peak, within(i, f(tail(i)), minus_infinity<C>()));
    return jo::reduce_max(peak);
  }

  template <class F>
  JO_INLINE Two<C> sums(F f) const {
    jo::detail::LongSum<Narrow> first, second;
    auto plus = [](Narrow a, Narrow b) { return a + b; };
    int64_t i = 0;
    while (i + kStep <= size) {
      Two<Narrow> block{0, 0};
      for (const int64_t last = std::min(size, i + kStepsPerBlock * kStep) - kStep; i <= last;
           i += kStep) {
        Two<Wide> terms = f(Step{i, kStep});
        block.first += fold(terms.first, plus), block.second += fold(terms.second, plus);
      }
      first.add(block.first), second.add(block.second);
    }
    Two<Narrow> total{first.total(), second.total()};
    for (; i < size; i += kLanes) {
      Two<Narrow> terms = f(tail(i));
      total.first += within(i, terms.first, 0), total.second += within(i, terms.second, 0);
    }
    return {jo::reduce_sum(total.first), jo::reduce_sum(total.second)};
  }

  // The compiler drops the second sum, which nothing reads.
  template <class F>
  JO_INLINE C sum(F f) const {
    auto twice = ROWS_AT(at) {
      auto term = f(at);
      return two(term, term);
    };
    return sums(twice).first;
  }

 private:
  JO_INLINE Tail tail(int64_t i) const { return {i, int(size - i)}; }

  JO_INLINE Narrow within(int64_t i, Narrow value, C fill) const {
    return jo::select(Narrow::iota() < int(size - i), value, fill);
  }

  template <int N, class Combine>
  JO_INLINE static Narrow fold(const jo::Vec<C, N>& v, Combine combine) {
    if constexpr (N == kLanes) {
      return v;
    } else {
      return combine(fold(jo::low_half(v), combine), fold(jo::high_half(v), combine));
    }
  }

  bool streams_;
  C* scratch_;
};

}  // namespace rows
