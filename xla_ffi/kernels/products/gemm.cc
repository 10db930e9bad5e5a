// Each task owns a block of the result and shares nothing, so there is no barrier and the result
// does not depend on timing. For each slice of the depth, the task packs its part of the right
// factor, which then stays in the second-level cache while strips of kRows rows of the left factor
// pass through the first.
#include "gemm.h"

#include "copy.h"
#include "int8.h"
#include "pairs.h"

namespace products {

struct Span {
  int64_t begin, count;
};

struct Block {
  int64_t rows, columns;
};

namespace {

template <class C>
constexpr int64_t kDepth = 1536 / sizeof(C);
constexpr int64_t kBlockRows = 1056;
// Rows of the left factor that are packed at once: whole cache lines, where it is transposed.
constexpr int64_t kPackedRows = 48;
// A packed strip's step along the depth.
constexpr int kStripStep = 8;
// Up to this many rows, packing the right factor would cost more than the product.
constexpr int64_t kFewRows = 4;
// Up to this many, tiles read it where it lies, so that fetching it overlaps with their work.
constexpr int64_t kSomeRows = 32;
// Up to this depth, starting and ending a tile would cost more than the product.
constexpr int64_t kShallow = 3;
constexpr int64_t kProductsWorthAThread = 1 << 20;
// With few rows, what counts is how much of the right factor there is to read.
constexpr int64_t kBytesWorthAThread = 64 << 10;
// The parts that each of a product's last blocks is cut into.
constexpr int64_t kParts = 3;

// Calls f(rows) with the matrix's own element type.
template <class C, class F>
JO_INLINE void with_storage(const Matrix& matrix, F f) {
  auto as = [&](auto element) {
    using S = decltype(element);
    f(Rows<const S>{static_cast<const S*>(matrix.data), matrix.step});
  };
  if constexpr (std::is_same_v<C, float>) {
    if (matrix.storage == Matrix::kHalf) return as(jo::half());
    if (matrix.storage == Matrix::kBfloat16) return as(jo::bfloat16());
  }
  as(C());
}

const int8_t* int8_panel(const Matrix& b, int64_t column) {
  const int64_t bytes = (b.step + kScaleRows) * kInt8Panel;
  return static_cast<const int8_t*>(b.data) + column / kInt8Panel * bytes;
}

void widen_right(const Matrix& b, Span depth, Span columns, float* panels) {
  using V = jo::Vec<float>;
  for (int64_t j = columns.begin; j < columns.begin + columns.count; j += kPanel<float>) {
    const int8_t* panel = int8_panel(b, j);
    V scales[kVectors];
    for (int i = 0; i < kVectors; ++i) {
      scales[i] = load_scales(panel, b.step, j % kInt8Panel + i * V::size);
    }
    const int8_t* from = panel + depth.begin * kInt8Panel + j % kInt8Panel;
    for (int64_t p = 0; p < depth.count; ++p, from += kInt8Panel) {
      prefetch_next_page(from);
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i, panels += V::size) {
        (load_widened(from + i * V::size) * scales[i]).store(panels);
      }
    }
  }
}

// Lays columns out as panels of `depth.count` rows, one after another, padded with zeros.
template <class C>
void pack_right(const Matrix& b, Span depth, Span columns, C* panels) {
  constexpr int P = kPanel<C>;
  if constexpr (std::is_same_v<C, float>) {
    if (b.storage == Matrix::kInt8) return widen_right(b, depth, columns, panels);
  }
  const int64_t whole = columns.count / P * P, rest = columns.count - whole;
  if (rest) std::fill_n(panels + whole * depth.count, P * depth.count, C(0));
  with_storage<C>(b, [&](auto stored) {
    if (b.flipped) {
      for (int64_t j = 0; j < columns.count; j += P) {
        transpose<C>(stored.from(columns.begin + j, depth.begin),
                     Rows<C>{panels + j * depth.count, P}, std::min<int64_t>(P, columns.count - j),
                     depth.count);
      }
      return;
    }
    // Several rows a pass: panels lie a power of two apart, and so compete for a cache set.
    const auto from = stored.from(depth.begin, columns.begin);
    for (int64_t first = 0; first < depth.count; first += 8) {
      const int64_t last = std::min(first + 8, depth.count);
      for (int64_t j = 0; j < whole; j += P) {
        for (int64_t p = first; p < last; ++p) {
          __builtin_prefetch(from[p + 8] + j);
          jo::Vec<C, P>::load(from[p] + j).store(panels + j * depth.count + p * P);
        }
      }
      for (int64_t p = first; rest && p < last; ++p) {
        copy_row(from[p] + whole, panels + whole * depth.count + p * P, rest);
      }
    }
  });
}

// The strips of a left factor: `first`, and each next one `step` elements on.
template <class C>
struct Strips {
  Left<C> first;
  int64_t step;
};

template <class C>
Strips<C> pack_left(const Matrix& a, Span rows, Span depth, C* buffer) {
  if (!a.flipped && a.storage == Matrix::kCompute) {
    const C* data = static_cast<const C*>(a.data) + rows.begin * a.step + depth.begin;
    return {{data, a.step, 1}, kRows * a.step};
  }
  const int64_t step = kDepth<C> * kStripStep + kLine<C>;
  with_storage<C>(a, [&](auto stored) {
    if (!a.flipped) {
      for (int64_t i = 0; i < rows.count; ++i) {
        copy_row(stored[rows.begin + i] + depth.begin, buffer + i * kDepth<C>, depth.count);
      }
      return;
    }
    for (int64_t p = 0; p < depth.count; ++p) {
      const auto* from = stored[depth.begin + p] + rows.begin;
      for (int64_t i = 0; i < kPackedRows + kLine<C>; i += kLine<C>) {
        __builtin_prefetch(from + 8 * a.step + i);
      }
      C* to = buffer + p * kStripStep;
      for (int64_t i = 0; i < rows.count; i += kRows, to += step) {
        jo::Vec<C, kStripStep>::load(from + i, rows.count - i).store(to);
      }
    }
  });
  if (a.flipped) return {{buffer, 1, kStripStep}, step};
  return {{buffer, kDepth<C>, 1}, kRows * kDepth<C>};
}

Halves halves_of(const Matrix& matrix) {
  return {static_cast<const jo::bfloat16*>(matrix.data), matrix.step};
}

[[maybe_unused]] void pack_right_pairs(const Matrix& b, Span depth, Span columns, float* panels) {
  constexpr int P = kPanel<float>;
  const int64_t pairs = divide_up(depth.count, 2);
  if (b.flipped) {
    float buffer[P * kDepth<float>];
    const Rows<float> rows{buffer, kDepth<float>};
    for (int64_t j = 0; j < columns.count; j += P) {
      const int64_t count = std::min<int64_t>(P, columns.count - j);
      if (count < P) std::fill_n(panels + j * pairs, P * pairs, 0.0f);
      copy_pairs(halves_of(b).from(columns.begin + j, depth.begin), rows, count, depth.count);
      transpose<float>(rows, Rows<float>{panels + j * pairs, P}, count, pairs);
    }
    return;
  }
  for (int64_t first = 0; first < depth.count; first += 8) {
    for (int64_t j = 0; j < columns.count; j += P) {
      const Halves from = halves_of(b).from(depth.begin, columns.begin + j);
      for (int64_t p = first; p < std::min(first + 8, depth.count); p += 2) {
        __builtin_prefetch(from[p + 8]), __builtin_prefetch(from[p + 9]);
        load_pairs<P>(from, p, depth.count, columns.count - j)
            .store(panels + j * pairs + p / 2 * P);
      }
    }
  }
}

[[maybe_unused]] Strips<float> pack_left_pairs(const Matrix& a, Span rows, Span depth,
                                               float* buffer) {
  constexpr int64_t kPairs = kDepth<float>, step = kPairs * kStripStep + kLine<float>;
  if (!a.flipped) {
    copy_pairs(halves_of(a).from(rows.begin, depth.begin), {buffer, kPairs}, rows.count,
               depth.count);
    return {{buffer, kPairs, 1}, kRows * kPairs};
  }
  const Halves from = halves_of(a).from(depth.begin, rows.begin);
  for (int64_t p = 0; p < depth.count; p += 2) {
    for (int64_t i = 0; i <= kPackedRows; i += kPackedRows / 2) {
      __builtin_prefetch(from[p + 16] + i), __builtin_prefetch(from[p + 17] + i);
    }
    float* to = buffer + p / 2 * kStripStep;
    for (int64_t i = 0; i < rows.count; i += kRows, to += step) {
      load_pairs<kStripStep>(from.from(0, i), p, depth.count, rows.count - i).store(to);
    }
  }
  return {{buffer, 1, kStripStep}, step};
}

template <class C, bool InPairs = false>
void multiply_block(const jo::Context& ctx, Span rows, Span columns, int64_t depth, const Matrix& a,
                    const Matrix& b, const Sink<C>& sink) {
  constexpr int P = kPanel<C>, kAtOnce = InPairs ? 2 : 1;
  const int64_t width = round_up(columns.count, P);
  const int64_t slices = std::max<int64_t>(divide_up(depth, kAtOnce * kDepth<C>), 1);
  const int64_t slice = round_up(divide_up(depth, slices), kAtOnce);
  C* buffer = ctx.workspace<C>(b.packed ? 0 : width * slice / kAtOnce);
  auto packers = [] {
    if constexpr (InPairs) {
      return std::pair(pack_left_pairs, pack_right_pairs);
    } else {
      return std::pair(pack_left<C>, pack_right<C>);
    }
  };
  const auto [pack_a, pack_b] = packers();
  C* strips = ctx.workspace<C>(kPackedRows / kRows * (kDepth<C> * kStripStep + kLine<C>));
  const Rows<C> all{ctx.workspace<C>((slices > 1 ? rows.count : kRows) * width), width};
  const int64_t left_bytes = a.storage == Matrix::kCompute ? sizeof(C) : 2;
  const int64_t ahead = a.storage == Matrix::kCompute ? kRows : kPackedRows;

  for (int64_t s = 0; s < slices; ++s) {
    const Span part{s * slice, std::min(slice, depth - s * slice)};
    const bool is_last = s == slices - 1;
    const int64_t steps = divide_up(part.count, kAtOnce);
    if (!b.packed) pack_b(b, part, columns, buffer);
    const C* panels =
        b.packed ? static_cast<const C*>(b.data) + columns.begin * b.step + part.begin * P : buffer;
    const int64_t panel_depth = b.packed ? b.step : steps;
    for (int64_t top = 0; top < rows.count; top += kPackedRows) {
      const int64_t bottom = std::min(top + kPackedRows, rows.count);
      auto [left, step] = pack_a(a, {rows.begin + top, bottom - top}, part, strips);
      for (int64_t i = top; i < bottom; i += kRows, left.data += step) {
        const int64_t height = std::min<int64_t>(kRows, bottom - i), row = rows.begin + i;
        const Rows<C> sums = all.from(slices > 1 ? i : 0);
        const char* next =
            static_cast<const char*>(a.data) + ((row + ahead) * a.step + part.begin) * left_bytes;
        for (int64_t j = 0; j < width; j += P) {
          for (int r = 0; r < kRows; ++r) {
            for (int64_t at = j; !a.flipped && at < part.count; at += width)
              __builtin_prefetch(next + (r * a.step + at) * left_bytes, 0, 2);
            if (s > 0) __builtin_prefetch(sums[r] + j);
            if (!is_last || !sink.target) continue;
            const int64_t at =
                (row + r) * sink.row_bytes + (columns.begin + j) * sink.element_bytes;
            __builtin_prefetch(sink.target + at, 1, 2);
          }
          multiply_panel<C, InPairs>(height, steps, left, {panels + j * panel_depth, P},
                                     sums.from(0, j), s > 0);
        }
        for (int64_t r = 0; is_last && r < height; ++r) {
          sink.take({row + r, columns.begin, columns.count, sums[r]});
        }
      }
    }
  }
}

// Part of a factor as contiguous rows of C, padded with zeros to `step`.
template <class C>
Rows<C> copy_block(const jo::Context& ctx, const Matrix& matrix, Span rows, Span columns,
                   int64_t step) {
  const Rows<C> to{ctx.workspace<C>(rows.count * step), step};
  if (step > columns.count) std::fill_n(to.data, rows.count * step, C(0));
  with_storage<C>(matrix, [&](auto stored) {
    if (matrix.flipped)
      return transpose<C>(stored.from(columns.begin, rows.begin), to, columns.count, rows.count);
    for (int64_t i = 0; i < rows.count; ++i)
      copy_row(stored[rows.begin + i] + columns.begin, to[i], columns.count);
  });
  return to;
}

// sums += left * right, reading `right` once, several rows at a time.
template <int Step, class C, class S>
JO_INLINE void add_rows(int64_t height, int64_t width, Rows<const C> left, Rows<const S> right,
                        Rows<C> sums) {
  for (int64_t i = 0; i < height; ++i) {
    jo::Vec<C> factors[Step];
#pragma GCC unroll 8
    for (int p = 0; p < Step; ++p) factors[p] = left[i][p];
    C* to = sums[i];
    jo::for_lanes<C>(width, [&](auto j) {
      auto sum = factors[0] * j.load(right[0]);
#pragma GCC unroll 8
      for (int p = 1; p < Step; ++p) sum = jo::fma(factors[p], j.load(right[p]), sum);
      j.store(to, j.load(to) + sum);
    });
  }
}

// sums[i][j] = left[i] . right[j] for j < Step.
template <int Step, class C, class S>
JO_INLINE void dot_rows(int64_t height, int64_t depth, Rows<const C> left, Rows<const S> right,
                        Rows<C> sums) {
  for (int64_t i = 0; i < height; ++i) {
    jo::Vec<C> dots[Step];
#pragma GCC unroll 8
    for (int j = 0; j < Step; ++j) dots[j] = 0;
    jo::for_lanes<C>(depth, [&](auto p) {
      const auto factor = p.load(left[i]);
#pragma GCC unroll 8
      for (int j = 0; j < Step; ++j) dots[j] = jo::fma(factor, p.load(right[j]), dots[j]);
    });
#pragma GCC unroll 8
    for (int j = 0; j < Step; ++j) sums[i][j] = jo::reduce_sum(dots[j]);
  }
}

// With few rows the time goes into reading the right factor, so it is read where it lies.
template <class C>
void multiply_few_rows(const jo::Context& ctx, int64_t height, Span columns, int64_t depth,
                       const Matrix& a, const Matrix& b, const Sink<C>& sink) {
  const int64_t width = round_up(columns.count, kPanel<C>);
  const Rows<C> left = copy_block<C>(ctx, a, {0, height}, {0, depth}, depth);
  const Rows<C> sums{ctx.workspace<C>(height * width), width};
  const Rows<C> recent{ctx.workspace<C>(height * width), width};
  std::fill_n(sums.data, height * width, C(0));

  with_storage<C>(b, [&](auto stored) {
    if (b.flipped) {
      const auto right = stored.from(columns.begin);
      int64_t j = 0;
      for (; j + 8 <= columns.count; j += 8) {
        dot_rows<8, C>(height, depth, left, right.from(j), sums.from(0, j));
      }
      for (; j < columns.count; ++j) {
        dot_rows<1, C>(height, depth, left, right.from(j), sums.from(0, j));
      }
      return;
    }
    const auto right = stored.from(0, columns.begin);
    for (int64_t p = 0; p < depth;) {
      const int64_t end = std::min(p + kDepth<C>, depth);
      std::fill_n(recent.data, height * width, C(0));
      for (; p + 8 <= end; p += 8) {
        add_rows<8, C>(height, columns.count, left.from(0, p), right.from(p), recent);
      }
      for (; p < end; ++p) {
        add_rows<1, C>(height, columns.count, left.from(0, p), right.from(p), recent);
      }
      for (int64_t j = 0; j < height * width; ++j) sums.data[j] += recent.data[j];
    }
  });
  for (int64_t i = 0; i < height; ++i) sink.take({i, columns.begin, columns.count, sums[i]});
}

// Sweeps along a few rows of the right factor at a time, which the prefetchers can follow.
template <class C>
void multiply_some_rows(const jo::Context& ctx, Span rows, Span columns, int64_t depth,
                        const Matrix& a, const Matrix& b, const Sink<C>& sink) {
  constexpr int P = kPanel<C>, kSweep = 32;
  const int64_t whole = columns.count / P * P, step = whole + P + kLine<C>;
  const Rows<C> left = copy_block<C>(ctx, a, rows, {0, depth}, depth);
  const Rows<C> sums{ctx.workspace<C>(rows.count * step), step};
  const Rows<const C> right{static_cast<const C*>(b.data) + columns.begin, b.step};
  C* last_panel = ctx.workspace<C>(kSweep * P);
  for (int64_t p = 0; p < depth; p += kSweep) {
    const int64_t count = std::min<int64_t>(kSweep, depth - p);
    const Left<C> part{left.data + p, depth, 1};
    for (int64_t j = 0; j < whole; j += P) {
      for (int64_t ahead = p + count; ahead < std::min(p + 2 * count, depth); ++ahead) {
        for (int k = 0; k < P; k += kLine<C>) __builtin_prefetch(right[ahead] + j + k, 0, 2);
      }
      multiply_panel<C>(rows.count, count, part, right.from(p, j), sums.from(0, j), p > 0);
    }
    if (whole == columns.count) continue;
    pack_right(b, {p, count}, {columns.begin + whole, columns.count - whole}, last_panel);
    multiply_panel<C>(rows.count, count, part, {last_panel, P}, sums.from(0, whole), p > 0);
  }
  for (int64_t i = 0; i < rows.count; ++i) {
    sink.take({rows.begin + i, columns.begin, columns.count, sums[i]});
  }
}

void multiply_few_rows_by_int8(const jo::Context& ctx, Sizes sizes, const Matrix& a,
                               const Matrix& b, const Sink<float>& sink) {
  const Rows<const float> left{static_cast<const float*>(a.data), a.step};
  const int64_t bytes = sizes.depth * kInt8Panel, panels = divide_up(sizes.columns, kInt8Panel);
  ctx.parallel_for(panels, divide_up(kBytesWorthAThread, bytes + 1), [&](int64_t j, int64_t end) {
    alignas(64) float buffer[kInt8Rows * kInt8Panel];
    const Rows<float> sums{buffer, kInt8Panel};
    for (; j < end; ++j) {
      multiply_int8_panel(sizes.rows, sizes.depth, left, int8_panel(b, j * kInt8Panel), sums);
      const int64_t count = std::min<int64_t>(kInt8Panel, sizes.columns - j * kInt8Panel);
      for (int64_t i = 0; i < sizes.rows; ++i) sink.take({i, j * kInt8Panel, count, sums[i]});
    }
  });
}

// With little depth the time goes into writing the result, so that is done row by row.
template <class C>
void multiply_shallow(const jo::Context& ctx, Span rows, Span columns, int64_t depth,
                      const Matrix& a, const Matrix& b, const Sink<C>& sink) {
  using V = jo::Vec<C, kPanel<C>>;
  const int64_t width = round_up(columns.count, V::size);
  const Rows<C> left = copy_block<C>(ctx, a, rows, {0, depth}, depth);
  const Rows<C> right = copy_block<C>(ctx, b, {0, depth}, columns, width);
  C* sums = ctx.workspace<C>(width);
  for (int64_t i = 0; i < rows.count; ++i) {
    const V first = left[i][0];
    for (int64_t j = 0; j < width; j += V::size) (first * V::load(right[0] + j)).store(sums + j);
    for (int64_t p = 1; p < depth; ++p) {
      const V factor = left[i][p];
      for (int64_t j = 0; j < width; j += V::size) {
        jo::fma(factor, V::load(right[p] + j), V::load(sums + j)).store(sums + j);
      }
    }
    sink.take({rows.begin + i, columns.begin, columns.count, sums});
  }
}

// Large blocks pack less, and small ones share the work more evenly.
template <class C>
Block choose_block(Sizes sizes, bool packs_left, int64_t threads) {
  const bool few = sizes.rows <= kFewRows;
  // Reading a factor or writing the result costs about as much as eight more rows of it would.
  const double work = double(sizes.rows + 8) * sizes.columns * (sizes.depth + 8);
  const double worth =
      few ? double(sizes.columns) * sizes.depth * sizeof(C) / kBytesWorthAThread / 2
          : work / kProductsWorthAThread;
  const int64_t most = std::min(worth, 4.0 * threads);
  threads = std::clamp<int64_t>(most, 1, threads);
  // With less depth, more columns fit the cache, and the result is written in longer runs.
  const int64_t widening = few ? 16 : std::clamp<int64_t>(kDepth<C> / (sizes.depth + 1), 1, 16);
  const int64_t unit = sizes.aligned ? kBlockColumns : kPanel<C>;
  int64_t down = divide_up(sizes.rows, kBlockRows);
  int64_t across = divide_up(sizes.columns, widening * kBlockColumns);
  auto block = [&] {
    return Block{round_up(divide_up(sizes.rows, down), kRows),
                 round_up(divide_up(sizes.columns, across), unit)};
  };
  while (threads > 1 && down * across < most) {
    const auto [rows, columns] = block();
    if (down * across % threads == 0 && (few || rows * columns <= widening * 320 * 256)) break;
    const bool is_wide = columns > widening * rows || (!packs_left && columns > widening * 128);
    ++(few || (columns > unit && is_wide) ? across : down);
  }
  return block();
}

Span part_of(Span span, int64_t part, int64_t unit) {
  const int64_t size = round_up(divide_up(span.count, kParts), unit);
  return {span.begin + part * size, std::min(size, span.count - part * size)};
}

}  // namespace

template <class C>
void multiply(const jo::Context& ctx, Sizes sizes, Matrix a, Matrix b, const Sink<C>& sink) {
  if (sizes.rows == 0 || sizes.columns == 0) return;
  if constexpr (std::is_same_v<C, float>) {
    if (b.storage == Matrix::kInt8 && sizes.rows <= kInt8Rows) {
      return multiply_few_rows_by_int8(ctx, sizes, a, b, sink);
    }
  }
  const bool has_panels = b.packed || b.storage == Matrix::kInt8;
  const bool is_plain = !b.packed && !b.flipped && b.storage == Matrix::kCompute && sizes.depth > 0;
  constexpr bool kMayPair = kMayHavePairs && std::is_same_v<C, float>;
  const bool in_pairs =
      a.storage == Matrix::kBfloat16 && b.storage == Matrix::kBfloat16 && has_fast_pairs();
  const Block block =
      choose_block<C>(sizes, a.flipped || a.storage != Matrix::kCompute, ctx.num_threads());
  const int64_t down = divide_up(sizes.rows, block.rows);
  const int64_t blocks = down * divide_up(sizes.columns, block.columns);
  const int64_t cost = (block.rows + 8) * block.columns * (sizes.depth + 8);
  // Threads differ in speed, so the last blocks go in parts, which leaves none waiting long.
  const int64_t threads = ctx.num_threads();
  const bool is_long = threads > 1 && block.rows >= 256 && cost > 16 * kProductsWorthAThread;
  const int64_t whole = is_long ? std::max<int64_t>(blocks - threads, 0) : blocks;
  const int64_t tasks = whole + (blocks - whole) * kParts;
  const int64_t grain = sizes.rows <= kFewRows ? 1 : 1 + kProductsWorthAThread / 2 / cost;
  ctx.parallel_for(tasks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t index = task < whole ? task : whole + (task - whole) / kParts;
      // Neighbours take different rows, so that they do not fault on the same fresh pages.
      const int64_t i = index % down * block.rows, j = index / down * block.columns;
      Span rows{i, std::min(block.rows, sizes.rows - i)};
      Span columns{j, std::min(block.columns, sizes.columns - j)};
      // Each part packs again what it shares with the others, and only a flipped `a` needs packing.
      if (task >= whole && (a.flipped || sizes.aligned)) {
        rows = part_of(rows, (task - whole) % kParts, kRows);
      } else if (task >= whole) {
        columns = part_of(columns, (task - whole) % kParts, kPanel<C>);
      }
      if (rows.count <= 0 || columns.count <= 0) continue;
      with_own_workspace(ctx, [&] {
        if (!has_panels && sizes.rows <= kFewRows) {
          multiply_few_rows(ctx, rows.count, columns, sizes.depth, a, b, sink);
        } else if (!has_panels && 0 < sizes.depth && sizes.depth <= kShallow) {
          multiply_shallow(ctx, rows, columns, sizes.depth, a, b, sink);
        } else if (is_plain && sizes.rows <= kSomeRows) {
          multiply_some_rows(ctx, rows, columns, sizes.depth, a, b, sink);
        } else if (in_pairs) {
          multiply_block<C, kMayPair>(ctx, rows, columns, sizes.depth, a, b, sink);
        } else {
          multiply_block(ctx, rows, columns, sizes.depth, a, b, sink);
        }
      });
    }
  });
}

template <class C>
void pack(const jo::Context& ctx, int64_t depth, int64_t columns, Matrix b, C* panels) {
  ctx.parallel_for(divide_up(columns, kBlockColumns), 1, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kBlockColumns, last = std::min(end * kBlockColumns, columns);
    pack_right(b, {0, depth}, {first, last - first}, panels + first * depth);
  });
}

template void pack(const jo::Context&, int64_t, int64_t, Matrix, float*);

template void multiply(const jo::Context&, Sizes, Matrix, Matrix, const Sink<float>&);
template void multiply(const jo::Context&, Sizes, Matrix, Matrix, const Sink<double>&);

}  // namespace products
