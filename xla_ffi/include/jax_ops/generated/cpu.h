// Runs a generated kernel over the items of a call, on XLA's threads.
//
// The items come in groups, of as many as the call's one attribute says, or all in one if that is
// 0. A shared argument is the same throughout a group, and a summed result has one total for each.
// A task is a part of one group. Tasks follow from the shapes and the pool's size alone, and their
// totals are added in order, so a sum does not depend on which thread ran what.
#pragma once

// The generator has chosen which products to fuse with a sum; rewrite/products.py says why.
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
// Copies of its loops would gain nothing, and take a sixth of the build.
#pragma GCC optimize("no-unswitch-loops", "no-version-loops-for-strides")
#endif

#include "../detail/manifest.h"
#include "tables.h"

namespace jo::generated {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t clamped(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : x > high ? high : x;
}

// The bytes from an array's first item to another.
JO_APART inline int64_t offset_of(const JoCall& call, const JoArray& array, int64_t item) {
  int64_t offset = 0;
  for (int axis = call.batch_rank - 1; axis > 0; --axis) {
    offset += item % call.batch_shape[axis] * array.strides[axis];
    item /= call.batch_shape[axis];
  }
  return offset + item * array.strides[0];
}

struct Summed {
  int array;
  int64_t size;  // In real numbers.
  // With no more steps than this, an element takes so few terms that it needs no total in double.
  // A group's first task then adds to the result itself, and any other to an array of that type.
  int64_t plain_steps = 0;
};

struct Task {
  const JoCall& call;
  int64_t first, last;
  char* workspace;
  double* totals;  // Of its summed results, one after the other.
  bool is_alone;   // Whether there are too few tasks to keep the threads busy.
  int64_t steps;   // Of its whole group.
  bool is_first;   // In that.

  // The arguments are numbered first, and then the results.
  const JoArray& array(int k) const {
    return *(k < call.num_args ? call.args[k] : call.results[k - call.num_args]).arrays;
  }
  template <class S>
  S* item(int k, int64_t item) const {
    const JoArray& a = array(k);
    const int64_t offset = call.batch_rank == 1 ? item * a.strides[0] : offset_of(call, a, item);
    return reinterpret_cast<S*>(static_cast<char*>(a.data) + offset);
  }
  template <class T>
  T* buffer(int64_t offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }
  bool is_plain(const Summed& sum) const { return steps <= sum.plain_steps; }
  double* place_of(const Summed* sums, int s) const {
    double* place = totals;
    while (s--) place += sums[s].size;
    return place;
  }
  // Where items add to a sum, and the totals in double that this is emptied into, if any.
  template <class Element>
  Element* sum(const Summed* sums, int s, Element* recent) const {
    if (!is_plain(sums[s])) return recent;
    return is_first ? item<Element>(sums[s].array, first)
                    : reinterpret_cast<Element*>(place_of(sums, s));
  }
  double* totals_of(const Summed* sums, int s) const {
    return is_plain(sums[s]) ? nullptr : place_of(sums, s);
  }
  // Whether a result is so large that it would leave the cache before anything reads it.
  bool should_stream(int k, int64_t item_bytes) const {
    for (int axis = 0; axis < call.batch_rank; ++axis) item_bytes *= call.batch_shape[axis];
    return item_bytes >= 8 << 20 && reinterpret_cast<uintptr_t>(array(k).data) % 64 == 0;
  }
  void fail(const char* message) const { call.host->fail(&call, message); }

  // Covers [0, n) by calls of body(task, first, last), each with a workspace of its own.
  template <class Body>
  void share(int64_t n, int64_t grain, int64_t bytes, const Body& body) const {
    auto range = [&](int64_t begin, int64_t end) {
      Task own = *this;
      own.workspace = static_cast<char*>(call.host->allocate(&call, bytes, 0));
      if (own.workspace) body(own, begin, end);
      finish_streams();
      return int(!own.workspace);
    };
    auto run = [](void* f, int64_t begin, int64_t end) {
      return (*static_cast<decltype(range)*>(f))(begin, end);
    };
    call.host->parallel_for(&call, n, is_alone ? grain : n, run, &range);
  }
};

// A vector of items. Lanes past the task's end repeat its last item, so they do no harm.
template <int N>
struct Items {
  const Task& task;
  int64_t first;

  int count() const { return int(clamped(task.last - first, 0, N)); }

  template <class S>
  JO_APART Spread<S, N> spread(int k) const {
    const int last_axis = task.call.batch_rank - 1, n = count();
    const int64_t run = task.call.batch_shape[last_axis];
    Spread<S, N> found;
    if (n == N && (last_axis == 0 || first % run + N <= run)) {
      S* const base = task.item<S>(k, first);
      const int64_t step = task.array(k).strides[last_axis] / sizeof(S);
      for (int lane = 0; lane < N; ++lane) found.rows[lane] = base + lane * step;
    } else {
      for (int lane = 0; lane < N; ++lane) {
        found.rows[lane] = task.item<S>(k, first + (lane < n ? lane : n - 1));
      }
    }
    return found;
  }

  // Whether each lane's item is one element, and they lie side by side.
  template <class S, int64_t Size>
  JO_FN bool is_vector(int k) const {
    return Size == 1 && task.call.batch_rank == 1 && task.array(k).strides[0] == sizeof(S) &&
           count() == N;
  }
  template <class S, int64_t Size>
  JO_FN void read(int k, Vec<Held<S>, N>* to) const {
    if (!is_vector<S, Size>(k)) return read_items<Size>(spread<const S>(k), to);
    *to = load<Vec<Held<S>, N>>(task.item<S>(k, first));
  }
  template <class S, int64_t Size>
  JO_FN void write(int k, Vec<Held<S>, N>* from) const {
    if (!is_vector<S, Size>(k)) return write_items<Size>(from, spread<S>(k));
    store(task.item<S>(k, first), *from);
  }

  // The same where each lane of a mask has an item of its own, so many past the first.
  template <class S, int64_t Size, class Lane>
  JO_FN void read(int k, Vec<Held<S>, N>* to, Vec<int32_t, N> items, Mask<Lane, N> mask) const {
    if (are_in_step(items, mask)) return Items{task, first + items[0]}.read<S, Size>(k, to);
    each(items, mask, [&](int lane, int64_t item) {
      const S* const row = task.item<const S>(k, item);
      for (int64_t j = 0; j < Size; ++j) element(to, lane, j) = row[j];
    });
  }
  template <class S, int64_t Size, class Lane>
  JO_FN void write(int k, Vec<Held<S>, N>* from, Vec<int32_t, N> items, Mask<Lane, N> mask) const {
    if (are_in_step(items, mask)) return Items{task, first + items[0]}.write<S, Size>(k, from);
    each(items, mask, [&](int lane, int64_t item) {
      S* const row = task.item<S>(k, item);
      for (int64_t j = 0; j < Size; ++j) row[j] = S(element(from, lane, j));
    });
  }
  template <class Lane>
  static JO_FN bool are_in_step(const Vec<int32_t, N>& items, const Mask<Lane, N>& mask) {
    return (mask & Mask<Lane, N>(items == Vec<int32_t, N>::iota() + items[0])).all();
  }
  template <class Lane, class Move>
  JO_APART void each(Vec<int32_t, N> items, Mask<Lane, N> mask, Move move) const {
    // The lanes are listed first, since a branch for each would be mispredicted.
    const Listed<N> numbers(items), active = by_lane(mask);
    int chosen[N], n = 0;
    for (int lane = 0; lane < N; ++lane) chosen[n] = lane, n -= active.each[lane];
    for (int k = 0; k < n; ++k) move(chosen[k], first + numbers[chosen[k]]);
  }
};

// The most items that lanes take in turn, so that their numbers fit in a lane.
inline constexpr int kQueued = 1 << 30;

template <class Lane, int N>
JO_FN Vec<int32_t, N> following(Vec<int32_t, N> numbers, Mask<Lane, N> wanted) {
  int32_t last = reduce_max(numbers);
  if (wanted.all()) return Vec<int32_t, N>::iota() + (last + 1);
  Listed<N> found(numbers), active = by_lane(wanted);
  for (int lane = 0; lane < N; ++lane) found.each[lane] = last -= active.each[lane];
  return select(wanted, Vec<int32_t, N>::load(found.each), numbers);
}

// Looks after the buffer to which a task's items add a result. Element is a Vec where each lane has
// an item. Every so often the buffer is emptied into totals in double, to keep the error small.
template <class Element>
class Sum {
 public:
  Sum(Element* recent, double* totals, int64_t size, int interval)
      : recent_(recent), totals_(totals), size_(size), interval_(interval) {
    __builtin_memset(static_cast<void*>(recent), 0, size * sizeof(Element));
  }
  ~Sum() { flush(); }

  // Comes before each vector of items. What the lanes past `items` then add is left out.
  JO_FN void expect(int items) {
    if (pending_ == interval_ || (pending_ && items != items_)) flush();
    items_ = items, ++pending_;
  }

 private:
  JO_APART void flush() {
    if (!totals_) return;
    if constexpr (detail::is_vec<Element>) {
      auto counted = Element::iota() < items_;
      for (int64_t k = 0; k < size_; ++k) totals_[k] += reduce_sum(select(counted, recent_[k], 0));
    } else {
      using V = Vec<double>;
      int64_t k = 0;
      for (; k + V::size <= size_; k += V::size) {
        (V::load(totals_ + k) + convert<double>(Vec<Element, V::size>::load(recent_ + k)))
            .store(totals_ + k);
      }
      for (; k < size_; ++k) totals_[k] += recent_[k];
    }
    __builtin_memset(static_cast<void*>(recent_), 0, size_ * sizeof(Element));
    pending_ = 0;
  }

  Element* recent_;
  double* totals_;
  int64_t size_;
  int interval_, pending_ = 0, items_ = 0;
};

struct Plan {
  const char* schema;
  const JoParam* params;
  int num_params;
  void (*run)(const Task&);
  int lanes;          // Items at a time.
  int64_t cost;       // Of those, in instructions.
  int64_t workspace;  // Bytes for one task.
  const Summed* sums;
  int num_sums;
  bool refills = false;  // Lanes take a task's items in turn, and idle only at its end.
};

class Driver {
 public:
  static int run(const void* plan, const JoCall* call) {
    return Driver(*static_cast<const Plan*>(plan), *call).run();
  }

 private:
  // About what a thread does in the time that it takes to start.
  static constexpr int64_t kWorthAThread = 60000;

  Driver(const Plan& plan, const JoCall& call) : plan_(plan), call_(call) {
    int64_t items = 1;
    for (int axis = 0; axis < call.batch_rank; ++axis) items *= call.batch_shape[axis];
    const int64_t given = *static_cast<const int64_t*>(call.attrs[0].data);
    group_ = given ? given : items;
    groups_ = items / group_;
    vectors_ = divide_up(group_, plan.lanes);
    parts_ = clamped(vectors_ / divide_up(kWorthAThread, plan.cost), 1, vectors_);
    for (int s = 0; s < plan.num_sums; ++s) totals_size_ += plan.sums[s].size;
    totals_size_ = divide_up(totals_size_, 16) * 16;  // No two tasks write to one cache line.
    if (parts_ > 1 || plan.cost > kWorthAThread) {
      const int64_t threads = call.host->num_threads(&call);
      // Each task has totals to clear and add up, so large ones call for few tasks.
      const double worth = double(plan.cost) * vectors_ * groups_ / (256.0 * threads * plan.lanes);
      const int64_t each = plan.refills ? 2 : !totals_size_ ? 16 : worth < totals_size_ ? 1 : 4;
      parts_ = clamped(parts_, 1, divide_up(threads * each, groups_));
      const double repaid = 1 + double(plan.cost) * vectors_ / (4 * totals_size_ + 1);
      if (repaid < parts_) parts_ = repaid;
      is_alone_ = groups_ * parts_ < threads;
    }
  }

  int run() {
    const int64_t tasks = groups_ * parts_;
    if (totals_size_) {
      totals_ = static_cast<double*>(call_.host->allocate(&call_, 8 * tasks * totals_size_, 0));
      if (!totals_) return 1;
    }
    const int64_t grain = divide_up(divide_up(kWorthAThread, plan_.cost), vectors_ / parts_);
    auto range = [](void* self, int64_t begin, int64_t end) {
      return static_cast<const Driver*>(self)->run_tasks(begin, end);
    };
    if (call_.host->parallel_for(&call_, tasks, grain, range, this)) return 1;
    for (int64_t group = 0; totals_size_ && group < groups_; ++group) write_sums(group);
    return 0;
  }

  Task task_of(int64_t group, int64_t part, char* workspace = nullptr) const {
    auto bound = [&](int64_t k) {
      return group * group_ + clamped(vectors_ * k / parts_ * plan_.lanes, 0, group_);
    };
    double* totals = totals_ + (group * parts_ + part) * totals_size_;
    return {call_, bound(part), bound(part + 1), workspace, totals, is_alone_, vectors_, part == 0};
  }

  int run_tasks(int64_t begin, int64_t end) const {
    char* workspace = static_cast<char*>(call_.host->allocate(&call_, plan_.workspace, 0));
    if (!workspace) return 1;
    for (int64_t task = begin; task < end; ++task) {
      const Task own = task_of(task / parts_, task % parts_, workspace);
      for (int s = 0; s < plan_.num_sums; ++s) {
        double* totals = own.totals_of(plan_.sums, s);
        if (totals) __builtin_memset(totals, 0, 8 * plan_.sums[s].size);
      }
      plan_.run(own);
    }
    finish_streams();
    return 0;
  }

  void write_sums(int64_t group) const {
    const Task first = task_of(group, 0);
    for (int s = 0; s < plan_.num_sums; ++s) {
      const int32_t dtype = first.array(plan_.sums[s].array).dtype;
      const bool is_single = dtype == JO_FLOAT32 || dtype == JO_COMPLEX64;
      is_single ? write_sum<float>(first, s) : write_sum<double>(first, s);
    }
  }

  template <class T>
  void write_sum(const Task& first, int s) const {
    const Summed& sum = plan_.sums[s];
    T* const result = first.item<T>(sum.array, first.first);
    double* const totals = first.place_of(plan_.sums, s);
    auto add_others = [&](auto* to) {
      for (int64_t part = 1; part < parts_; ++part) {
        const auto from = reinterpret_cast<decltype(to)>(totals + part * totals_size_);
        for (int64_t k = 0; k < sum.size; ++k) to[k] += from[k];
      }
    };
    if (first.is_plain(sum)) return add_others(result);
    add_others(totals);
    for (int64_t k = 0; k < sum.size; ++k) result[k] = totals[k];
  }

  const Plan& plan_;
  const JoCall& call_;
  int64_t group_, groups_, vectors_, parts_, totals_size_ = 0;
  double* totals_ = nullptr;
  bool is_alone_ = false;
};

template <const Plan& plan>
void declare(const JoRegistry& registry) {
  const JoKernel kernel{sizeof(JoKernel), JO_PLATFORM_CPU, JO_FORM_WHOLE, JO_PURPOSE_VALUE, 1,    0,
                        nullptr,          plan.num_params, plan.params,   Driver::run,      &plan};
  const int64_t op = registry.add_op(&registry, plan.schema);
  registry.add_kernel(&registry, op, &kernel);
  registry.add_property(&registry, op, "generated", "");
}

}  // namespace jo::generated
