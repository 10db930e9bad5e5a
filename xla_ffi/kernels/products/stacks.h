// Turns the items of a call, each a row times a matrix, into as few matrix products as it can.
#pragma once

#include "tile.h"

namespace products {

// The longest batch axis that shares one weight matrix gives the rows of a product. Each position
// on the other axes has a product of its own. (The library has merged adjacent axes that it could.)
class Stacks {
 public:
  template <class V>
  explicit Stacks(const jo::Batch<V>& weights) {
    int64_t inner = 1, sharing = 1;
    for (int axis = weights.batch_rank() - 1; axis >= 0; --axis) {
      const int64_t size = weights.batch_dim(axis);
      if (weights.batch_stride(axis) == 0) {
        sharing *= size;
        if (size > height_) height_ = size, axis_ = axis, inner_ = inner;
      }
      inner *= size;
    }
    count_ = inner / height_;
    shares_weights_ = sharing > height_;
    cost_ = (height_ + 8) * (weights.item_size() + 64);
  }

  int64_t height() const { return height_; }

  // The rows of an array in the product whose first item is `first`.
  template <class V>
  __attribute__((noinline)) auto rows(const jo::Batch<V>& array, int64_t first) const {
    return Rows<typename V::Element>{array[first].data(),
                                     axis_ < 0 ? 0 : array.batch_stride(axis_)};
  }

  template <class V>
  auto rows(const jo::Optional<jo::Batch<V>>& array, int64_t first) const {
    return array ? rows(*array, first) : Rows<typename V::Element>{};
  }

  // Calls f(first) for each product.
  template <class F>
  void for_each(const jo::Context& ctx, F f) const {
    run(ctx, 1 + (1 << 19) / cost_, f);
  }

  // The same for an `f` that adds to the gradient of the weights, which no two may do at once.
  template <class F>
  void for_each_adding(const jo::Context& ctx, F f) const {
    shares_weights_ ? run(ctx, count_, f) : for_each(ctx, f);
  }

 private:
  template <class F>
  void run(const jo::Context& ctx, int64_t grain, F f) const {
    ctx.parallel_for(count_, grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) f(i / inner_ * inner_ * height_ + i % inner_);
    });
  }

  int axis_ = -1;
  int64_t height_ = 1, inner_ = 1, count_, cost_;
  bool shares_weights_;
};

}  // namespace products
