#include "frame.h"

#include <algorithm>
#include <stdexcept>

#include "elements.h"

namespace jo::bridge {
namespace {

void require(bool condition) {
  if (condition) return;
  throw std::runtime_error(
      "the program's arrays do not fit the loaded kernel. Load the version of the library that "
      "the program was made with");
}

}  // namespace

Frame::Frame(const JoCall& base, const Layout& layout, const Entry& entry,
             const std::vector<Buffer>& buffers)
    : call(base), items(1), arrays(buffers.size()) {
  const int rank = call.batch_rank = layout.batch_rank;
  std::fill_n(call.batch_shape, rank, 1);
  for (const Buffer& buffer : buffers) {
    require(buffer.rank >= rank && buffer.rank - rank <= JO_MAX_RANK);
    for (int axis = 0; axis < rank; ++axis) {
      if (buffer.shape[axis] == 1) continue;
      require(call.batch_shape[axis] == 1 || call.batch_shape[axis] == buffer.shape[axis]);
      call.batch_shape[axis] = buffer.shape[axis];
    }
  }
  for (int axis = 0; axis < rank; ++axis) items *= call.batch_shape[axis];

  require(entry.slot_dtypes.size() == layout.slots.size());
  operands.reserve(buffers.size());
  slots_.reserve(layout.slots.size());
  for (size_t slot = 0; slot < layout.slots.size(); ++slot) {
    const auto [count, use] = layout.slots[slot];
    slots_.push_back({count, nullptr});
    const int32_t kernel_dtype = entry.slot_dtypes[slot];
    const bool converts = entry.kernel.platform == JO_PLATFORM_CPU && kernel_dtype == JO_FLOAT32 &&
                          (entry.kernel.form != JO_FORM_WHOLE || use == Use::kSum);
    const bool widens = entry.kernel.traits & JO_TRAIT_WIDE_RESULTS && is_half(kernel_dtype) &&
                        int64_t(slot) >= layout.num_args;
    for (int64_t i = 0; i < count; ++i) {
      const Buffer& buffer = buffers[operands.size()];
      JoArray& array = arrays[operands.size()];
      require(buffer.dtype == kernel_dtype || (converts && is_half(buffer.dtype)) ||
              (widens && buffer.dtype == JO_FLOAT32));
      array.data = buffer.data;
      array.dtype = buffer.dtype;
      array.rank = buffer.rank - rank;
      int64_t item_size = 1;
      for (int axis = 0; axis < array.rank; ++axis) {
        item_size *= array.shape[axis] = buffer.shape[rank + axis];
      }
      int64_t size = item_size;
      for (int axis = rank - 1; axis >= 0; --axis) {
        array.strides[axis] = buffer.shape[axis] == 1 ? 0 : size * size_of(buffer.dtype);
        size *= buffer.shape[axis];
      }
      operands.push_back({use, int64_t(slot) >= layout.num_args, kernel_dtype, item_size, size});
    }
  }

  int64_t row_major = 1;
  for (int axis = int(layout.index_strides.size()) - 1; axis >= 0; --axis) {
    const int64_t given = layout.index_strides[axis];
    call.index_strides[axis] = given < 0 ? row_major : given;
    if (given < 0) row_major *= call.batch_shape[axis];
  }

  call.num_args = layout.num_args;
  call.num_results = layout.slots.size() - layout.num_args;
  merge_axes();
  link();
}

Frame::Frame(const Frame& other)
    : call(other.call),
      items(other.items),
      arrays(other.arrays),
      operands(other.operands),
      slots_(other.slots_) {
  link();
}

void Frame::merge_axes() {
  auto for_strides = [&](auto visit) {
    visit(call.index_strides);
    for (JoArray& array : arrays) visit(array.strides);
  };
  int kept = 0;
  for (int axis = 0; axis < call.batch_rank; ++axis) {
    const int64_t size = call.batch_shape[axis];
    if (size == 1) continue;
    bool merges = kept > 0;
    for_strides([&](int64_t* steps) { merges = merges && steps[kept - 1] == steps[axis] * size; });
    if (!merges) call.batch_shape[kept++] = 1;
    call.batch_shape[kept - 1] *= size;
    for_strides([&](int64_t* steps) { steps[kept - 1] = steps[axis]; });
  }
  call.batch_rank = std::max(kept, 1);
  if (kept > 0) return;
  call.batch_shape[0] = 1;
  call.index_strides[0] = 0;
  for (size_t k = 0; k < arrays.size(); ++k) {
    arrays[k].strides[0] = operands[k].item_size * size_of(arrays[k].dtype);
  }
}

void Frame::link() {
  const JoArray* next = arrays.data();
  for (JoSlot& slot : slots_) {
    slot.arrays = next;
    next += slot.count;
  }
  call.args = slots_.data();
  call.results = slots_.data() + call.num_args;
}

int64_t Frame::offset(const int64_t* strides, int64_t item) const {
  int64_t total = 0;
  for (int axis = call.batch_rank - 1; axis > 0; --axis) {
    total += item % call.batch_shape[axis] * strides[axis];
    item /= call.batch_shape[axis];
  }
  return total + item * strides[0];
}

void Frame::narrow_to(const Frame& whole, int64_t first, int64_t count) {
  call.batch_rank = 1;
  call.batch_shape[0] = items = count;
  call.index = whole.offset(whole.call.index_strides, first);
  call.index_strides[0] = whole.call.index_strides[whole.call.batch_rank - 1];
  for (size_t k = 0; k < arrays.size(); ++k) {
    arrays[k].data = whole.item(k, first);
    arrays[k].dtype = operands[k].kernel_dtype;
    arrays[k].strides[0] = whole.step(k);
  }
}

}  // namespace jo::bridge
