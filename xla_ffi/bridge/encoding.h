// Reads the `layout` and `attrs` attributes of a custom call. jax_ops/_native/abi.py writes them,
// and describes the format.
#pragma once

#include <jax_ops/abi.h>

#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace jo::bridge {

// How a slot's arrays are used.
enum class Use : int64_t {
  kPlain = 0,
  kAliased = 1,  // A `mut` argument: the kernel reaches it through its result.
  kKey = 2,
  kInOut = 3,  // A result that holds values when the kernel starts.
  kSum = 4,    // A `like` result that the bridge zeroes and sums.
};

struct Layout {
  struct Slot {
    int64_t count;
    Use use;
  };

  explicit Layout(std::string_view text);

  int64_t batch_rank;
  int64_t num_args;
  std::vector<Slot> slots;  // Arguments, then results.
  // One for each batch axis if the op draws random bits. -1 stands for the row-major stride.
  std::vector<int64_t> index_strides;
};

// Attributes, and the memory that they point to.
class Values {
 public:
  explicit Values(std::string_view text);
  Values(const Values&) = delete;

  const JoValue* data() const { return values_.data(); }
  int64_t size() const { return values_.size(); }

 private:
  std::vector<JoValue> values_;
  std::deque<std::vector<int64_t>> ints_;
  std::deque<std::vector<double>> floats_;
  std::deque<std::vector<JoText>> texts_;
  std::deque<std::string> strings_;
};

}  // namespace jo::bridge
