// A matrix product that hands its result, piece by piece and still in cache, to a function.
#pragma once

#include <functional>
#include <type_traits>

#include "copy.h"

namespace products {

// A factor, as it lies in memory. It holds C or, where C is float, a half type. A right factor may
// also be the panels of int8.h, for a left one of float. `step` is then the depth.
struct Matrix {
  enum Storage { kCompute, kHalf, kBfloat16, kInt8 };

  template <class S>
  Matrix(const S* data, int64_t step)
      : data(data),
        step(step),
        storage(std::is_same_v<S, jo::half>       ? kHalf
                : std::is_same_v<S, jo::bfloat16> ? kBfloat16
                : std::is_same_v<S, int8_t>       ? kInt8
                                                  : kCompute) {}

  Matrix transposed() const {
    Matrix other = *this;
    other.flipped = !flipped;
    return other;
  }

  const void* data;
  int64_t step;
  Storage storage;
  bool packed = false;   // Whether it is what `pack` wrote. `step` is then its number of rows.
  bool flipped = false;  // Whether it is the columns that are contiguous.
};

// Part of one row of a product. The values may be overwritten, up to a whole panel.
template <class C>
struct Piece {
  int64_t row, column, count;
  C* values;
};

// What becomes of a product. One thread gives it the pieces of a block, in no fixed order of
// blocks.
template <class C>
struct Sink {
  template <class T, class F>
  Sink(Rows<T> target, F take)
      : take(take),
        target(reinterpret_cast<const char*>(target.data)),
        row_bytes(target.step * sizeof(T)),
        element_bytes(sizeof(T)) {}

  std::function<void(const Piece<C>&)> take;
  // The array that `take` touches, if any, to be fetched into the cache meanwhile.
  const char* target;
  int64_t row_bytes, element_bytes;
};

// Pieces start at multiples of this many columns, given `aligned`.
inline constexpr int64_t kBlockColumns = 256;

struct Sizes {
  int64_t rows, columns, depth;
  bool aligned = false;
};

template <class C>
void multiply(const jo::Context& ctx, Sizes sizes, Matrix a, Matrix b, const Sink<C>& sink);

// Lays a right factor out as tiles read it: [panel, depth, kPanel].
template <class C>
void pack(const jo::Context& ctx, int64_t depth, int64_t columns, Matrix b, C* panels);

// Sinks that store the product, and that add it.
template <class T>
Sink<jo::Compute<T>> store_in(Rows<T> target) {
  using C = jo::Compute<T>;
  return {target, [=](const Piece<C>& piece) {
            copy_row(piece.values, target[piece.row] + piece.column, piece.count);
          }};
}

template <class C>
Sink<C> add_to(Rows<C> target) {
  return {target, [=](const Piece<C>& piece) {
            C* to = target[piece.row] + piece.column;
            const C* from = piece.values;
            jo::for_lanes<C>(piece.count, [&](auto j) { j.store(to, j.load(to) + j.load(from)); });
          }};
}

}  // namespace products
