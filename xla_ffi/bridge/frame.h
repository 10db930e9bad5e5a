// A call's arrays as a kernel sees them: batch axes merged, and strides 0 where broadcast.
#pragma once

#include <jax_ops/abi.h>

#include <vector>

#include "encoding.h"
#include "registry.h"

namespace jo::bridge {

// An array as XLA hands it over.
struct Buffer {
  void* data;
  int32_t dtype;
  int64_t rank;
  const int64_t* shape;
};

class Frame {
 public:
  // What the drivers need to know of an array beyond its JoArray.
  struct Operand {
    Use use;
    bool is_result;
    int32_t kernel_dtype;  // Differs from the array's where a half type is computed as float32.
    int64_t item_size;     // In elements, as is `size`.
    int64_t size;
  };

  // `buffers` has one entry for each array of the layout. Throws if they disagree.
  Frame(const JoCall& base, const Layout& layout, const Entry& entry,
        const std::vector<Buffer>& buffers);
  Frame(const Frame& other);
  Frame& operator=(const Frame&) = delete;

  int64_t row_length() const { return call.batch_shape[call.batch_rank - 1]; }
  int64_t step(size_t k) const { return arrays[k].strides[call.batch_rank - 1]; }
  // The sum of an item's coordinates times `strides`.
  int64_t offset(const int64_t* strides, int64_t item) const;
  char* item(size_t k, int64_t item) const {
    return static_cast<char*>(arrays[k].data) + offset(arrays[k].strides, item);
  }
  bool is_broadcast(size_t k) const { return operands[k].size != items * operands[k].item_size; }

  // Makes this frame, a copy of `whole`, the `count` items from `first` on, along the last axis.
  void narrow_to(const Frame& whole, int64_t first, int64_t count);

  JoCall call;
  int64_t items;
  std::vector<JoArray> arrays;  // Arguments, then results.
  std::vector<Operand> operands;

 private:
  void merge_axes();
  void link();

  std::vector<JoSlot> slots_;
};

}  // namespace jo::bridge
