#include "drivers.h"

#include "arena.h"
#include "elements.h"
#include "pages.h"
#include "parallel.h"
#include "schedule.h"

namespace jo::bridge {
namespace {

constexpr int64_t kFillGrain = 1 << 16;

// The kernel does all, but for giving `like` results zeroed memory of their compute type.
void drive_whole(const Kernel& kernel, Run& run, Frame& frame) {
  struct Widened {
    size_t k;
    JoArray result;
  };
  std::vector<Widened> widened;
  for (size_t k = 0; k < frame.arrays.size(); ++k) {
    const Frame::Operand& operand = frame.operands[k];
    if (operand.use != Use::kSum) continue;
    JoArray& array = frame.arrays[k];
    if (array.dtype != operand.kernel_dtype) {
      widened.push_back({k, array});
      array.data = arena::allocate(operand.size * sizeof(float));
      array.dtype = JO_FLOAT32;
      for (int64_t& stride : array.strides) stride *= 2;
    }
    zero(run, array.data, operand.size * size_of(array.dtype));
  }
  call_kernel(kernel, run, frame);
  for (const Widened& sum : widened) {
    for_ranges(run, 0, frame.operands[sum.k].size, kFillGrain, [&](int64_t begin, int64_t end) {
      convert(static_cast<char*>(sum.result.data) + 2 * begin, sum.result.dtype,
              static_cast<char*>(frame.arrays[sum.k].data) + 4 * begin, JO_FLOAT32, end - begin);
    });
  }
}

}  // namespace

void call_kernel(const Kernel& kernel, Run& run, const Frame& frame) {
  arena::Scope scope;
  if (kernel.run(kernel.functor, &frame.call)) run.fail("the kernel failed");
}

void drive(const Kernel& kernel, Run& run, Frame& frame) {
  arena::Scope scope;
  for (size_t k = 0; kernel.platform == JO_PLATFORM_CPU && k < frame.arrays.size(); ++k) {
    const JoArray& array = frame.arrays[k];
    if (!frame.operands[k].is_result) continue;
    ask_for_huge_pages(array.data, frame.operands[k].size * size_of(array.dtype));
  }
  if (frame.items == 0) {
    for (size_t k = 0; k < frame.arrays.size(); ++k) {
      if (frame.operands[k].use != Use::kSum) continue;
      zero(run, frame.arrays[k].data, frame.operands[k].size * size_of(frame.arrays[k].dtype));
    }
  } else if (kernel.platform != JO_PLATFORM_CPU) {
    call_kernel(kernel, run, frame);
  } else if (kernel.form == JO_FORM_ELEMENTWISE) {
    schedule_items(kernel, run, frame, kBlock, process_elements);
  } else if (kernel.form == JO_FORM_EACH) {
    schedule_items(kernel, run, frame, 1, process_items);
  } else {
    drive_whole(kernel, run, frame);
  }
}

}  // namespace jo::bridge
