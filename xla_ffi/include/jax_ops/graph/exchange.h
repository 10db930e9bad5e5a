// How a back end and the partitioner talk. Only C types cross between them.
//
// A message is a run of words, each written as its length, a colon and its text. The library asks
// for a "request", which is the format's number, a task, a step's index and a graph, and then sends
// what it finds. A subgraph that is to run arrives in the same form, as its op's attribute. Stored
// programs hold that text, so a format never changes meaning.
#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "../check.h"
#include "../context.h"

namespace jo::graph::detail {

using jo::detail::raise;

inline constexpr int64_t format = 1;

// The C library would write and read a decimal comma in some locales.
template <class T>
std::string to_text(const T& value) {
  if constexpr (jo::detail::is_float<T>) {
    std::ostringstream stream;
    stream.imbue(std::locale::classic());
    stream.precision(17);
    stream << value;
    return stream.str();
  } else if constexpr (jo::detail::is_same<T, bool> || jo::detail::is_integer<T>) {
    return std::to_string(value);
  } else {
    return std::string(value);
  }
}

inline double to_number(const std::string& text) {
  if (text == "inf" || text == "-inf" || text == "nan") return std::stod(text);
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  double number;
  if (!(stream >> number)) raise("'", text, "' is not a number");
  return number;
}

class Message {
 public:
  template <class... Words>
  explicit Message(const Words&... words) {
    (add(words), ...);
  }

  template <class T>
  void add(const T& word) {
    const std::string text = to_text(word).c_str();  // A NUL would end the whole message.
    text_ += std::to_string(text.size()) + ":" + text;
  }
  template <class T>
  void add(const std::vector<T>& words) {
    for (const T& word : words) add(word);
  }
  const char* c_str() const { return text_.c_str(); }

 private:
  std::string text_;
};

class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  std::string word() {
    const size_t colon = rest_.find(':');
    if (colon == rest_.npos) raise("the subgraph's text is cut short");
    const size_t size = std::stoull(std::string(rest_.substr(0, colon)));
    if (size > rest_.size() - colon - 1) raise("the subgraph's text is cut short");
    const std::string text(rest_.substr(colon + 1, size));
    rest_.remove_prefix(colon + 1 + size);
    return text;
  }
  int64_t integer() { return std::stoll(word()); }

  // A count, and then what `read` takes for each item.
  template <class F>
  auto list(F read) {
    std::vector<decltype(read())> items;
    for (int64_t count = integer(); count > 0; --count) items.push_back(read());
    return items;
  }

  void check_format() {
    const int64_t found = integer();
    if (found != format) {
      raise("the library reads graphs of format ", format, ", not ", found, ". Rebuild it");
    }
  }

 private:
  std::string_view rest_;
};

// Returns a reply that lives until the library returns to the partitioner, or null after an error.
using Callback = const void* (*)(const char* message, const void* data);

struct Host {
  Callback callback = nullptr;

  const void* send(const Message& message, const void* data = nullptr) const {
    if (!callback) raise("a running subgraph gets its values as inputs, and cannot be edited");
    const void* reply = callback(message.c_str(), data);
    if (!reply) raise("the partitioner refused the request");
    return reply;
  }
  Reader ask(const Message& message, const void* data = nullptr) const {
    return Reader(static_cast<const char*>(send(message, data)));
  }
};

}  // namespace jo::graph::detail
