// Objects made from the values of arrays, such as factorisations, kept for later calls:
//
//   static jo::Cache<Factors> cache(256 << 20);
//   cache.get(a)->solve(b, x);  // Makes Factors(a), unless these values have been seen.
//
// An object is found by the whole contents of its arguments, so no order, repetition or omission
// of calls can change a result. For the host only.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "views.h"

namespace jo {

// S has `int64_t bytes() const`, the memory that it holds.
template <class S>
class Cache {
  struct Entry {
    std::string key;
    size_t hash;
    int64_t bytes = 0;  // Counted once the object exists.
    std::mutex in_use;
    std::optional<S> object;
  };

 public:
  // The use of one object, which no other thread has meanwhile. Hold one lease at a time.
  class Lease {
   public:
    S& operator*() const { return *entry_->object; }
    S* operator->() const { return &*entry_->object; }

   private:
    friend Cache;
    explicit Lease(std::shared_ptr<Entry> entry)
        : entry_(std::move(entry)), lock_(entry_->in_use) {}

    std::shared_ptr<Entry> entry_;
    std::unique_lock<std::mutex> lock_;
  };

  // Past `most_bytes`, with the copies of their arguments, the objects used longest ago go.
  explicit Cache(int64_t most_bytes) : most_bytes_(most_bytes) {}

  // The S(args...) for these views and numbers. It must not keep pointers into the views.
  template <class... Args>
  Lease get(const Args&... args) {
    std::string key;
    (append(key, args), ...);
    Lease lease(find(std::move(key)));
    Entry& entry = *lease.entry_;
    if (entry.object) return lease;
    try {
      entry.object.emplace(args...);
    } catch (...) {
      forget(entry);
      throw;
    }
    count(entry, entry.object->bytes() + entry.key.size());
    return lease;
  }

 private:
  // The search is linear.
  static constexpr size_t most_entries = 256;

  template <class A>
  static void append(std::string& key, const A& arg) {
    if constexpr (detail::is_number<A>) {
      key.append(reinterpret_cast<const char*>(&arg), sizeof(arg));
    } else {
      append(key, arg.rank());
      for (int axis = 0; axis < arg.rank(); ++axis) append(key, arg.dim(axis));
      key.append(reinterpret_cast<const char*>(arg.data()), arg.size() * sizeof(*arg.data()));
    }
  }

  std::shared_ptr<Entry> find(std::string key) {
    const size_t hash = std::hash<std::string>()(key);
    std::lock_guard lock(mutex_);
    auto at = entries_.begin();
    while (at != entries_.end() && ((*at)->hash != hash || (*at)->key != key)) ++at;
    if (at == entries_.end()) {
      at = entries_.insert(at, std::make_shared<Entry>());
      (*at)->key = std::move(key), (*at)->hash = hash;
    }
    entries_.splice(entries_.begin(), entries_, at);
    return *at;
  }

  void forget(const Entry& entry) {
    std::lock_guard lock(mutex_);
    entries_.remove_if([&](const auto& other) { return other.get() == &entry; });
  }

  // An object that goes while it is leased lives until the lease ends.
  void count(Entry& made, int64_t bytes) {
    if (bytes > most_bytes_) return forget(made);
    std::list<std::shared_ptr<Entry>> gone;
    std::lock_guard lock(mutex_);
    made.bytes = bytes;
    int64_t total = 0;
    auto at = entries_.begin();
    for (size_t kept = 0; at != entries_.end() && kept < most_entries; ++at, ++kept) {
      if ((total += (*at)->bytes) > most_bytes_) break;
    }
    gone.splice(gone.end(), entries_, at, entries_.end());
  }

  const int64_t most_bytes_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Entry>> entries_;  // The one used last comes first.
};

}  // namespace jo
