// Feeds an elementwise kernel contiguous runs of whole vectors. An array that is already so is used
// where it lies. Any other goes through a block-sized buffer: a half type, a broadcast argument, a
// summed result, and every array in the last, partial vector.
#include <algorithm>

#include "arena.h"
#include "drivers.h"
#include "elements.h"

namespace jo::bridge {
namespace {

// A block stops at the end of a row this long. Shorter rows are gathered, many to a block.
constexpr int64_t kLongRow = 256;

class Blocks {
 public:
  Blocks(const Kernel& kernel, Run& run, const Frame& frame)
      : kernel_(kernel), run_(run), frame_(frame), part_(frame), row_(frame.row_length()) {
    within_rows_ = frame.call.batch_rank == 1 || row_ >= kLongRow;
    for (size_t k = 0; k < frame.arrays.size(); ++k) {
      // A run's random indices have one stride, so it cannot cross a row.
      if (frame.operands[k].use == Use::kKey) within_rows_ = true;
    }
    streams_.reserve(frame.arrays.size());
    for (size_t k = 0; k < frame.arrays.size(); ++k) {
      if (frame.operands[k].use == Use::kKey) continue;
      const int64_t* strides = frame.arrays[k].strides;
      Stream stream{k, size_of(frame.operands[k].kernel_dtype), !frame.is_broadcast(k)};
      stream.periodic = !within_rows_ && !frame.operands[k].is_result &&
                        std::all_of(strides, strides + frame.call.batch_rank - 1,
                                    [](int64_t stride) { return stride == 0; });
      stream.direct =
          frame.arrays[k].dtype == frame.operands[k].kernel_dtype &&
          (stream.dense || (within_rows_ && frame.step(k) != 0 && !frame.operands[k].is_result));
      stream.buffer = arena::allocate((kBlock + kLongRow) * stream.size);
      if (stream.periodic) gather(stream, 0, std::min(kBlock + row_, frame.items));
      all_direct_ &= stream.direct;
      streams_.push_back(stream);
    }
  }

  void process(int64_t begin, int64_t end) {
    for (int64_t at = begin, count; at < end && !run_.failed(); at += count) {
      count = within_rows_ ? std::min(end - at, row_ - at % row_) : end - at;
      if (!all_direct_) count = std::min(count, kBlock);
      if (count >= kernel_.lanes) count -= count % kernel_.lanes;
      run_block(at, count);
    }
  }

 private:
  struct Stream {
    size_t k;
    int64_t size;  // Of an element in the buffer.
    bool dense;    // Not broadcast at all.
    bool direct = false;
    bool periodic = false;  // The same in every row, so its buffer is filled once.
    char* buffer = nullptr;
    const char* repeats = nullptr;  // The element that fills the whole buffer, if one does.
  };

  void run_block(int64_t at, int64_t count) {
    const bool partial = count < kernel_.lanes;
    part_.narrow_to(frame_, at, count);
    for (Stream& stream : streams_) {
      JoArray& array = part_.arrays[stream.k];
      const char* source = static_cast<char*>(array.data);
      array.strides[0] = stream.size;
      if (stream.direct && !partial) continue;
      array.data = stream.buffer;
      if (frame_.operands[stream.k].is_result) continue;
      if (partial) {
        // The padding repeats a real element, so that it takes no path that real ones do not.
        stream.periodic = false;
        stream.repeats = nullptr;
        gather(stream, at, count);
        repeat(stream.buffer + count * stream.size, stream.buffer, stream.size,
               kernel_.lanes - count);
      } else if (stream.periodic) {
        array.data = stream.buffer + at % row_ * stream.size;
      } else if (within_rows_ && frame_.step(stream.k) == 0) {
        if (stream.repeats != source) fill(stream, stream.buffer, source, std::min(row_, kBlock));
        stream.repeats = source;
      } else {
        gather(stream, at, count);
      }
    }
    call_kernel(kernel_, run_, part_);
    for (const Stream& stream : streams_) {
      if (frame_.operands[stream.k].is_result && (partial || !stream.direct)) {
        scatter(stream, at, count);
      }
    }
  }

  // Calls visit(array's data, buffer's data, length) for each piece of a row in a block.
  template <class Visit>
  void for_rows(const Stream& stream, int64_t at, int64_t count, Visit visit) const {
    const int outer = frame_.call.batch_rank - 2;
    const int64_t rows = outer < 0 ? 1 : frame_.call.batch_shape[outer];
    const int64_t next_row = outer < 0 ? 0 : frame_.arrays[stream.k].strides[outer];
    int64_t column = at % row_, row = at / row_ % rows;
    char* data = frame_.item(stream.k, at - column);
    for (int64_t done = 0, length; done < count; done += length, column = 0) {
      length = std::min(count - done, row_ - column);
      visit(data + column * frame_.step(stream.k), stream.buffer + done * stream.size, length);
      if (++row < rows) {
        data += next_row;
      } else if (done + length < count) {
        data = frame_.item(stream.k, at + done + length);
        row = 0;
      }
    }
  }

  void fill(const Stream& stream, char* to, const char* element, int64_t count) const {
    const int32_t stored = frame_.arrays[stream.k].dtype;
    char widened[sizeof(float)];
    if (is_half(stored)) convert(widened, JO_FLOAT32, element, stored, 1);
    repeat(to, is_half(stored) ? widened : element, stream.size, count);
  }

  void gather(const Stream& stream, int64_t at, int64_t count) const {
    const int32_t from = frame_.arrays[stream.k].dtype, to = frame_.operands[stream.k].kernel_dtype;
    if (stream.dense) return convert(stream.buffer, to, frame_.item(stream.k, at), from, count);
    const bool steps = frame_.step(stream.k) != 0;
    for_rows(stream, at, count, [&](const char* data, char* buffer, int64_t length) {
      steps ? convert(buffer, to, data, from, length) : fill(stream, buffer, data, length);
    });
  }

  void scatter(const Stream& stream, int64_t at, int64_t count) const {
    const int32_t to = frame_.arrays[stream.k].dtype, from = frame_.operands[stream.k].kernel_dtype;
    if (stream.dense) return convert(frame_.item(stream.k, at), to, stream.buffer, from, count);
    const auto add = frame_.step(stream.k) != 0 ? add_elements : add_total;
    for_rows(stream, at, count, [&](char* data, const char* buffer, int64_t length) {
      add(data, buffer, to, length);
    });
  }

  const Kernel& kernel_;
  Run& run_;
  const Frame& frame_;
  Frame part_;
  const int64_t row_;
  bool within_rows_, all_direct_ = true;
  std::vector<Stream> streams_;
};

}  // namespace

void process_elements(const Kernel& kernel, Run& run, const Frame& frame, int64_t begin,
                      int64_t end) {
  arena::Scope scope;
  Blocks(kernel, run, frame).process(begin, end);
}

}  // namespace jo::bridge
