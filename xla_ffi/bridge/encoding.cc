#include "encoding.h"

#include <charconv>
#include <cstring>
#include <stdexcept>

namespace jo::bridge {
namespace {

constexpr int64_t kFormat = 1;

class Reader {
 public:
  explicit Reader(std::string_view text) : at_(text.data()), end_(at_ + text.size()) {}

  bool done() const { return at_ == end_; }

  int64_t next(int64_t least = INT64_MIN, int64_t most = INT64_MAX) {
    int64_t value = 0;
    auto [rest, error] = std::from_chars(at_, end_, value);
    if (error != std::errc() || value < least || value > most) {
      throw std::runtime_error("the custom call's attributes are malformed");
    }
    at_ = rest == end_ ? rest : rest + 1;
    return value;
  }

  // The length of a sequence that follows, which the rest of the text must be able to hold.
  int64_t length() { return next(0, end_ - at_); }

 private:
  const char *at_, *end_;
};

}  // namespace

Layout::Layout(std::string_view text) {
  Reader reader(text);
  if (int64_t format = reader.next(); format != kFormat) {
    throw std::runtime_error("the program has call format " + std::to_string(format) +
                             ", but this jax_ops reads " + std::to_string(kFormat) +
                             ". Upgrade jax-ops.");
  }
  batch_rank = reader.next(0, JO_MAX_RANK);
  num_args = reader.length();
  slots.resize(num_args + reader.length());
  for (Slot& slot : slots) slot = {reader.next(0), Use(reader.next(0, int64_t(Use::kSum)))};
  if (reader.done()) return;
  index_strides.resize(batch_rank);
  for (int64_t& stride : index_strides) stride = reader.next(-1);
}

Values::Values(std::string_view text) {
  for (Reader reader(text); !reader.done();) {
    JoValue value{int32_t(reader.next(JO_VALUE_NONE, JO_VALUE_FUNCTION)), reader.length(), nullptr};
    if (value.kind == JO_VALUE_TEXT) {
      for (JoText& item : texts_.emplace_back(value.count)) {
        std::string& bytes = strings_.emplace_back(reader.length(), '\0');
        for (char& byte : bytes) byte = char(reader.next(0, 255));
        item = {bytes.c_str(), int64_t(bytes.size())};
      }
      value.data = texts_.back().data();
    } else if (value.kind == JO_VALUE_FLOAT) {
      for (double& item : floats_.emplace_back(value.count)) {
        const int64_t bits = reader.next();
        std::memcpy(&item, &bits, sizeof(item));
      }
      value.data = floats_.back().data();
    } else {
      for (int64_t& item : ints_.emplace_back(value.count)) item = reader.next();
      value.data = ints_.back().data();
    }
    values_.push_back(value);
  }
}

}  // namespace jo::bridge
