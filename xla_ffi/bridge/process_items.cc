// Feeds an `.each` kernel runs of items along the last batch axis. Half types go through float32
// buffers, a few items at a time so that they stay in the first-level cache.
#include <algorithm>
#include <cstring>

#include "arena.h"
#include "autodiff.h"
#include "drivers.h"
#include "elements.h"

namespace jo::bridge {
namespace {

constexpr int64_t kRunBytes = 8 << 10;

// An array that needs work before or after each run.
struct Stage {
  size_t k;
  bool converts, reads, zeroes;
  char* buffer = nullptr;
  const char* holds = nullptr;  // The item of a broadcast argument that `buffer` has already.
};

}  // namespace

void process_items(const Kernel& kernel, Run& run, const Frame& frame, int64_t begin, int64_t end) {
  arena::Scope scope;
  std::vector<Stage> stages;
  int64_t item_bytes = 0;
  for (size_t k = 0; k < frame.arrays.size(); ++k) {
    const Frame::Operand& operand = frame.operands[k];
    const bool converts = operand.kernel_dtype != frame.arrays[k].dtype;
    const bool zeroes = operand.use == Use::kSum && !frame.is_broadcast(k);
    if (operand.use == Use::kAliased || operand.item_size == 0 || !(converts || zeroes)) continue;
    stages.push_back({k, converts, !operand.is_result || operand.use == Use::kInOut, zeroes});
    if (frame.step(k)) item_bytes += operand.item_size * size_of(operand.kernel_dtype);
  }
  const int64_t longest = item_bytes ? std::max<int64_t>(kRunBytes / item_bytes, 1) : end - begin;
  for (Stage& stage : stages) {
    if (!stage.converts) continue;
    const int64_t items = frame.step(stage.k) ? longest : 1;
    stage.buffer = arena::allocate(items * frame.operands[stage.k].item_size * sizeof(float));
  }

  const auto run_items = is_differentiating(kernel) ? differentiate_items : call_kernel;
  Frame part(frame);
  const int64_t row = frame.row_length();
  for (int64_t at = begin, count; at < end && !run.failed(); at += count) {
    count = std::min({longest, end - at, row - at % row});
    part.narrow_to(frame, at, count);
    for (Stage& stage : stages) {
      JoArray& array = part.arrays[stage.k];
      const char* source = static_cast<char*>(array.data);
      const bool steps = array.strides[0] != 0;
      const int64_t elements = (steps ? count : 1) * frame.operands[stage.k].item_size;
      if (stage.converts) {
        array.data = stage.buffer;
        array.strides[0] *= 2;
        if (stage.reads && stage.holds != source) {
          convert(stage.buffer, JO_FLOAT32, source, frame.arrays[stage.k].dtype, elements);
        }
        if (!steps) stage.holds = source;
      }
      if (stage.zeroes) std::memset(array.data, 0, elements * size_of(array.dtype));
    }
    run_items(kernel, run, part);
    for (const Stage& stage : stages) {
      if (!stage.converts || !frame.operands[stage.k].is_result) continue;
      convert(frame.item(stage.k, at), frame.arrays[stage.k].dtype, stage.buffer, JO_FLOAT32,
              count * frame.operands[stage.k].item_size);
    }
  }
}

}  // namespace jo::bridge
