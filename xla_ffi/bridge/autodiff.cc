// A library compiles its body for numbers that carry a derivative, and no more. For reverse mode
// this file turns an item's arrays into such numbers, runs the body, and sweeps the tape backwards.
//
// Either mode differentiates the steps that the body took, which is wrong where a branch hides a
// dependence. So each mode lists an item's suspects, and extends the Trials that check them.
#include "autodiff.h"

#include <cstdlib>
#include <optional>
#include <utility>

#include "dual_items.h"
#include "pages.h"
#include "trials.h"

namespace jo::bridge {
namespace {

constexpr int64_t kMostTapeBytes = int64_t{1} << 30, kMostKeptBytes = 64 << 20;

template <class V>
struct Node {
  V slope[2];
  uint32_t from[2];
};

// An adjoint takes a term for each use of its number, and there may be millions. So adjoints are
// float64 whatever the body computes in.
template <class T>
Plain<double> widened(Plain<T> x) {
  return {x.value};
}
template <class T>
WithTangent<double> widened(const WithTangent<T>& x) {
  return {x.value, x.tangent, 0};
}

template <class T>
bool is_zero(Plain<T> x) {
  return x.value == 0;
}
template <class T>
bool is_zero(const WithTangent<T>& x) {
  return x.value == 0 && x.tangent == 0;
}
template <class T>
Plain<T> plus(Plain<T> a, Plain<T> b) {
  return {a.value + b.value};
}
template <class T>
WithTangent<T> plus(const WithTangent<T>& a, const WithTangent<T>& b) {
  return {a.value + b.value, a.tangent + b.tangent, 0};
}
template <class T>
Plain<T> times(Plain<T> a, Plain<T> b) {
  return {a.value * b.value};
}
template <class T>
WithTangent<T> times(const WithTangent<T>& a, const WithTangent<T>& b) {
  return {a.value * b.value, a.tangent * b.value + a.value * b.tangent, 0};
}
// The part that a derivative of V's order is asked for.
template <class T>
T highest(Plain<T> x) {
  return x.value;
}
template <class T>
T highest(const WithTangent<T>& x) {
  return x.tangent;
}

// Memory that grows in place where it can, and that a thread keeps between calls.
class Growing {
 public:
  ~Growing() { std::free(data_); }

  void* data() const { return data_; }
  int64_t size() const { return size_; }

  bool reserve(int64_t bytes) {
    if (bytes <= size_) return true;
    void* grown = std::realloc(data_, bytes);
    if (grown) ask_for_huge_pages(data_ = grown, size_ = bytes);
    return grown;
  }
  void trim() {
    if (size_ > kMostKeptBytes) std::free(data_), data_ = nullptr, size_ = 0;
  }

 private:
  void* data_ = nullptr;
  int64_t size_ = 0;
};

thread_local Growing nodes, adjoints;

template <class T>
class Pushforward final : Trials<T, WithTangent<T>> {
  using Number = WithTangent<T>;
  using Base = Trials<T, Number>;
  using Base::host_, Base::kernel_;
  using typename Base::Moves;

 public:
  Pushforward(const Kernel& kernel, const Slots& slots, const Frame& frame)
      : Base(kernel, *frame.call.host, 0),
        frame_(frame),
        items_(
            frame.call, host_, slots,
            [&](int s) {
              return s < slots.num_args ? frame.call.args[s]
                                        : frame.call.results[s - slots.num_args];
            },
            1),
        before_(frame.arrays.size()) {
    for (size_t k = 0; k < before_.size(); ++k) {
      if (frame.operands[k].use != Use::kInOut) continue;
      if (items_.arrays[k].bytes > 1024) at_once_ = 1;
      before_[k] = arena::allocate(std::min(at_once_, frame.items) * items_.arrays[k].bytes);
    }
  }

  void run() {
    for (first_ = 0; first_ < frame_.items; first_ += at_once_) {
      const int64_t count = std::min(at_once_, frame_.items - first_);
      items_.move_to(frame_.call, first_);
      for (size_t k = 0; k < before_.size(); ++k) {
        items_.views[k].data = item_of(frame_.arrays[k], first_);
        if (before_[k])
          std::memcpy(before_[k], items_.views[k].data, count * items_.arrays[k].bytes);
      }
      items_.run(kernel_, count);
      // A check runs the body again, which overwrites the host's report.
      JoBranches branches[Host::kMostItems];
      for (int64_t i = 0; i < count; ++i) branches[i] = host_.branches_of(i);
      for (int64_t i = 0; i < count; ++i) {
        item_ = first_ + i;
        // A program of release 0.1.0 gives no labels, so the bit for a number that varies serves.
        compared_ = branches[i].compared > 1 ? branches[i].compared & ~1u : branches[i].compared;
        list_suspects();
        if (branches[i].is_doubtful || !suspects_.empty()) check(branches[i]);
      }
    }
  }

 private:
  // What an array of the item in hand held before the run.
  char* given(size_t k) const {
    if (!before_[k]) return item_of(frame_.arrays[k], item_);
    return before_[k] + (item_ - first_) * items_.arrays[k].bytes;
  }

  // Those whose labels some comparison has seen, and no output bears.
  void list_suspects() {
    uint32_t labels = compared_;
    suspects_.clear();
    auto for_numbers = [&](size_t k, const char* data, auto visit) {
      const auto* numbers = reinterpret_cast<const Number*>(data);
      for (int64_t j = 0, n = items_.arrays[k].bytes / sizeof(Number); j < n; ++j)
        visit(numbers[j].live, j);
    };
    for (size_t k = 0; labels && k < before_.size(); ++k) {
      if (!items_.arrays[k].is_numbers || !items_.arrays[k].is_output) continue;
      for_numbers(k, item_of(frame_.arrays[k], item_),
                  [&](uint32_t live, int64_t) { labels &= ~live; });
    }
    for (size_t k = 0; labels && k < before_.size(); ++k) {
      if (!items_.arrays[k].is_numbers || !items_.arrays[k].is_input) continue;
      for_numbers(k, given(k), [&](uint32_t live, int64_t j) {
        if (live & labels) suspects_.push_back({k, j});
      });
    }
  }

  // The trials take a copy of the item that has no tangents, and give it their own.
  void check(const JoBranches& branches) {
    const bool is_fresh = !start_;
    if (is_fresh) start_.emplace(items_), start_->allocate(), done_.emplace(items_);
    start_->move_to(frame_.call, item_);
    for (size_t k = 0; k < before_.size(); ++k) {
      const Items::Array& array = items_.arrays[k];
      done_->views[k].data = item_of(frame_.arrays[k], item_);
      if (!items_.is_staged(k)) start_->views[k].data = given(k);
      if (!items_.is_staged(k) || (!is_fresh && is_shared(k))) continue;
      std::memcpy(start_->views[k].data, given(k), array.bytes);
      if (!array.is_numbers || !array.is_input) continue;
      auto* numbers = static_cast<Number*>(start_->views[k].data);
      std::for_each(numbers, numbers + array.bytes / sizeof(Number), drop_tangent);
    }
    this->check_item(*start_, *done_, branches, suspects_);
  }
  static void drop_tangent(Number& x) { x.tangent = 0, x.live = JO_ARGUMENT_BIT; }

  bool is_shared(size_t k) const {
    return !items_.arrays[k].is_output && frame_.arrays[k].strides[0] == 0;
  }
  bool may_be_compared(Place place) const override {
    const uint32_t live = reinterpret_cast<const Number*>(given(place.array))[place.index].live;
    return live & (host_.reports_branches ? compared_ : 1);
  }

  bool run_moved(Items& moved, Moves moves, uint64_t most_comparisons, bool) override {
    for (const auto& move : moves) move.number->tangent = move.by, move.number->live |= 1;
    moved.start_from(*start_);
    const bool has_run = moved.try_run(kernel_, 1, most_comparisons);
    for (const auto& move : moves) drop_tangent(*move.number);
    return has_run;
  }
  void read_slopes(const Items& moved, Moves, Sample& sample) override {
    moved.for_outputs<Number>([&](const Number& y) { sample.slopes.push_back(y.tangent); });
  }

  const Frame& frame_;
  Items items_;
  std::optional<Items> start_, done_;
  std::vector<Place> suspects_;
  std::vector<char*> before_;  // Of the outputs that the body also reads.
  int64_t at_once_ = Host::kMostItems, first_ = 0, item_ = 0;
  uint32_t compared_ = 0;  // The labels that the comparisons of the item in hand have seen.
};

// Ids from 1 belong to the inputs, and later ones to the nodes. An input that all items share is
// staged once, and its adjoints add up over the items.
template <class T, class V>
class Pullback final : Trials<T, Taped<V>> {
  using Number = Taped<V>;
  using Base = Trials<T, Number>;
  using Base::host_, Base::kernel_;
  using typename Base::Moves;
  using Adjoint = decltype(widened(V()));
  static constexpr bool kSecondOrder = sizeof(V) > sizeof(T);
  // What a number leads to: a result, or a comparison in which it is the higher or the lower side.
  enum Mark : uint8_t { kResult = 1, kHigher = 2, kLower = 4, kBothSides = kHigher | kLower };
  static constexpr uint8_t kMirrored[] = {0, 1, 4, 5, 2, 3, 6, 7};  // With the sides exchanged.

 public:
  Pullback(const Kernel& kernel, const Slots& slots, const Frame& frame)
      : Base(kernel, *frame.call.host, kSecondOrder),
        slots_(slots),
        call_(frame.call),
        item_(
            call_, host_, slots, [&](int s) { return call_.args[s]; }, sizeof(Number) / sizeof(T)) {
    item_.allocate();
    for (size_t k = 0; k < item_.arrays.size(); ++k) {
      first_ids_.push_back(gradient(k) ? first_node_ : 0);
      if (gradient(k)) first_node_ += count(k);
    }
  }
  ~Pullback() { nodes.trim(), adjoints.trim(); }

  void run() {
    const int64_t items = call_.batch_shape[0];
    for (int64_t i = 0; i < items; ++i) {
      item_.move_to(call_, i);
      for (size_t k = 0; k < item_.arrays.size(); ++k) {
        if (i == 0 || !is_shared(k)) stage(item_, k, i);
      }
      const int64_t end = record(i);
      clear_adjoints(end);
      sweep(i, end);
      const JoBranches branches = host_.branches_of(0);
      suspects_.clear();
      if (branches.compared) list_suspects(i, end);
      if (branches.is_doubtful || !suspects_.empty()) check(i, end, branches);
      for (size_t k = 0; k < item_.arrays.size(); ++k) {
        if (gradient(k) && (i == items - 1 || !is_shared(k))) collect(k, i);
      }
    }
  }

 private:
  int64_t count(size_t k) const { return item_.arrays[k].bytes / sizeof(Number); }

  int argument(size_t k) const { return item_.arrays[k].argument; }
  const JoArray* array_in(const JoSlot& slot, size_t k) const {
    return slot.count ? slot.arrays + item_.arrays[k].position : nullptr;
  }
  // The cotangent of an output that holds numbers, and the first value of any other.
  const JoArray& seed(size_t k) const { return *array_in(call_.args[item_.arrays[k].slot], k); }
  const JoArray& values(size_t k) const {
    return item_.arrays[k].is_input ? *array_in(call_.args[argument(k)], k) : seed(k);
  }
  const JoArray* tangents(size_t k) const {
    return kSecondOrder ? array_in(call_.args[slots_.all.size() + argument(k)], k) : nullptr;
  }
  const JoArray* gradient(size_t k) const {
    const bool varies = item_.arrays[k].is_input && item_.arrays[k].is_numbers;
    return varies ? array_in(call_.results[argument(k)], k) : nullptr;
  }
  bool is_shared(size_t k) const {
    if (!item_.arrays[k].is_numbers || item_.arrays[k].is_output) return false;
    auto stays = [](const JoArray* array) { return !array || array->strides[0] == 0; };
    return stays(&values(k)) && stays(tangents(k)) && stays(gradient(k));
  }

  void stage(Items& to, size_t k, int64_t item) {
    const Items::Array& array = item_.arrays[k];
    char* from = item_of(values(k), item);
    if (!item_.is_staged(k)) {
      to.views[k].data = from;
    } else if (!array.is_numbers) {
      std::memcpy(to.views[k].data, from, array.bytes);
    } else if (!array.is_input) {
      std::memset(to.views[k].data, 0, array.bytes);
    } else {
      const T* given = reinterpret_cast<const T*>(from);
      const T* dots = tangents(k) ? reinterpret_cast<T*>(item_of(*tangents(k), item)) : nullptr;
      auto* staged = static_cast<Number*>(to.views[k].data);
      const uint32_t first = first_ids_[k];
      for (int64_t j = 0, n = count(k); j < n; ++j) {
        V plain{};
        plain.value = given[j];
        if constexpr (kSecondOrder) {
          if (dots) plain.tangent = dots[j], plain.live = dots[j] != 0;
        }
        staged[j] = {plain, first ? first + uint32_t(j) : JO_ARGUMENT_BIT};
      }
    }
  }

  void stage_outputs(Items& to, int64_t item) {
    for (size_t k = 0; k < item_.arrays.size(); ++k) {
      if (item_.arrays[k].is_output) stage(to, k, item);
    }
  }

  // Gives the body a tape with room for the ids below `end`, if there is the memory.
  bool lend_tape(int64_t end) {
    constexpr int64_t kNodeBytes = sizeof(Node<V>);
    int64_t capacity = 1 << 12;
    while (capacity < end || 2 * capacity * kNodeBytes <= nodes.size()) capacity *= 2;
    if (end * kNodeBytes > kMostTapeBytes || !nodes.reserve(capacity * kNodeBytes)) return false;
    host_.lent = {nodes.data(), first_node_, capacity - 1, 0, 0};
    return true;
  }

  // Returns the id after the last. A run that outgrows the tape has still counted its nodes.
  int64_t record(int64_t item) {
    for (int64_t end = first_node_;; stage_outputs(item_, item)) {
      if (!lend_tape(end)) {
        throw std::runtime_error(
            "the tape of one item has outgrown the memory, or its limit of 1 GiB. Split the work "
            "over several calls, as lax.scan does, or add a rule with def_vjp or .vjp");
      }
      item_.run(kernel_);
      end = host_.lent.next;
      if (end <= host_.lent.mask + 1 && end * int64_t(sizeof(Node<V>)) <= kMostTapeBytes)
        return end;
    }
  }

  // Adjoints are zero between items, but for those of shared inputs.
  void clear_adjoints(int64_t end) {
    if (end <= cleared_) return;
    if (!adjoints.reserve(end * sizeof(Adjoint))) throw std::bad_alloc();
    std::fill_n(static_cast<Adjoint*>(adjoints.data()) + cleared_, end - cleared_, Adjoint{});
    cleared_ = end;
  }

  // Also false for what a body read from memory that it never wrote.
  static bool precedes(uint32_t id, int64_t other) { return id - 1u < uint32_t(other - 1); }

  // Calls visit(id, cotangent) for each number of the outputs.
  template <class Visit>
  void for_seeds(int64_t item, Visit visit) const {
    for (size_t k = 0; k < item_.arrays.size(); ++k) {
      if (!item_.arrays[k].is_output || !item_.arrays[k].is_numbers) continue;
      const T* cotangents = reinterpret_cast<T*>(item_of(seed(k), item));
      const auto* outputs = static_cast<const Number*>(item_.views[k].data);
      for (int64_t j = 0, n = count(k); j < n; ++j) visit(outputs[j].live, cotangents[j]);
    }
  }

  void sweep(int64_t item, int64_t end) {
    auto* adjoint = static_cast<Adjoint*>(adjoints.data());
    for_seeds(item, [&](uint32_t id, T cotangent) {
      if (precedes(id, end)) adjoint[id].value += cotangent;
    });
    const auto* tape = static_cast<const Node<V>*>(nodes.data());
    // Most nodes pass something to the one just before them, which is quicker in a register.
    Adjoint passed{};
    for (int64_t id = end - 1, first = first_node_; id >= first; --id) {
      const Adjoint total = plus(adjoint[id], std::exchange(passed, {}));
      adjoint[id] = {};
      // What no result used may have a slope that is not finite.
      if (is_zero(total)) continue;
      const Node<V>& node = tape[id];
      const uint32_t a = node.from[0], b = node.from[1];
      if (b == id - 1) {
        passed = times(total, widened(node.slope[1]));
      } else if (precedes(b, id)) {
        adjoint[b] = plus(adjoint[b], times(total, widened(node.slope[1])));
      }
      if (precedes(a, id)) adjoint[a] = plus(adjoint[a], times(total, widened(node.slope[0])));
    }
    adjoint[first_node_ - 1] = plus(adjoint[first_node_ - 1], passed);
  }

  void collect(size_t k, int64_t item) {
    T* sums = reinterpret_cast<T*>(item_of(*gradient(k), item));
    auto* adjoint = static_cast<Adjoint*>(adjoints.data()) + first_ids_[k];
    for (int64_t j = 0, n = count(k); j < n; ++j) sums[j] += highest(adjoint[j]), adjoint[j] = {};
  }

  // A hidden slope shows on both sides of a number, so a loser of a search for the largest is no
  // suspect, and nor is a knot of a table.
  void list_suspects(int64_t item, int64_t end) {
    if (int64_t(marks_.size()) < end) marks_.resize(end);
    while (num_marked_) marks_[marked_inputs_[--num_marked_]] = 0;
    bool has_weight = false;
    for_seeds(item, [&](uint32_t id, T cotangent) { has_weight |= cotangent != 0; });
    if (!has_weight) return;
    mark_tape(item, end);
    size_t k = 0;
    for (size_t i = 0; i < num_marked_; ++i) {
      const uint32_t id = marked_inputs_[i];
      if (marks_[id] != kBothSides) continue;
      while (!first_ids_[k] || id - first_ids_[k] >= uint64_t(count(k)))
        k = (k + 1) % first_ids_.size();
      suspects_.push_back({k, id - first_ids_[k]});
    }
  }

  // Follows the tape backwards from the comparisons, and from the outputs that have weight. This
  // visits no input that the item did not read, so a shared table costs nothing.
  void mark_tape(int64_t item, int64_t end) {
    marked_inputs_.resize(first_node_);
    uint8_t* const marks = marks_.data();
    uint32_t* listed = marked_inputs_.data();
    const uint32_t first = first_node_;
    auto mark = [&](uint32_t id, uint32_t before, unsigned with) __attribute__((always_inline)) {
      if (!precedes(id, before)) return;
      const unsigned had = marks[id];
      if (id < first) *listed = id, listed += (had == 0) & (with != 0);
      marks[id] = had | with;
    };
    for_seeds(item, [&](uint32_t id, T cotangent) { mark(id, end, cotangent != 0 ? kResult : 0); });
    const auto* tape = static_cast<const Node<V>*>(nodes.data());
    for (uint32_t id = end - 1; id >= first; --id) {
      const uint32_t a = tape[id].from[0], b = tape[id].from[1];
      const T x = tape[id].slope[0].value, y = tape[id].slope[1].value;
      const unsigned own = std::exchange(marks[id], 0);
      if (a & b & JO_ARGUMENT_BIT) {
        const unsigned sides = !(x < y) * kHigher | !(x > y) * kLower;
        mark(a ^ JO_ARGUMENT_BIT, id, sides), mark(b ^ JO_ARGUMENT_BIT, id, kMirrored[sides]);
      } else if (x == 1 && std::abs(y) == 1) {
        mark(a, id, own), mark(b, id, y > 0 ? own : kMirrored[own]);
      } else {
        // Anything but a sum or a difference may fold two sides into one, as abs does.
        mark(a, id, own | kMirrored[own]), mark(b, id, own | kMirrored[own]);
      }
    }
    num_marked_ = listed - marked_inputs_.data();
  }

  // The outputs of item_ are the item's results, so the trials start from others.
  void check(int64_t item, int64_t end, const JoBranches& branches) {
    if (!start_) start_.emplace(item_), start_->allocate_outputs();
    start_->start_from(item_);
    stage_outputs(*start_, item);
    end_of_own_tape_ = end;
    this->check_item(*start_, item_, branches, suspects_);
  }

  bool may_be_compared(Place place) const override {
    const int64_t first = first_ids_[place.array];
    return first && (!host_.reports_branches || marks_[first + place.index] & kBothSides);
  }

  bool run_moved(Items& moved, Moves, uint64_t most_comparisons, bool for_slopes) override {
    // Without slopes no tape is needed, and the item's own may yet be.
    Node<V> spare;
    host_.lent = {&spare, first_node_, 0, 0, 0};
    if (for_slopes) end_of_own_tape_ = 0;
    for (int64_t end = first_node_;;) {
      moved.start_from(*start_);
      if (for_slopes && !lend_tape(end)) return false;
      if (!moved.try_run(kernel_, 1, most_comparisons)) return false;
      end = host_.lent.next;
      if (!for_slopes || end <= host_.lent.mask + 1) return true;
    }
  }

  void read_slopes(const Items& moved, Moves moves, Sample& sample) override {
    sweep_forwards(moved, moves, host_.lent.next, sample);
  }

  bool read_own_slopes(Moves moves, Sample& sample) override {
    if (!end_of_own_tape_) return false;
    sweep_forwards(item_, moves, end_of_own_tape_, sample);
    return true;
  }

  void sweep_forwards(const Items& done, Moves moves, int64_t end, Sample& sample) {
    if (int64_t(slopes_.size()) < end) slopes_.resize(end);
    V* slope = slopes_.data();
    for (const auto& move : moves) slope[move.number->live].value = move.by;
    const auto* tape = static_cast<const Node<V>*>(nodes.data());
    for (int64_t id = first_node_; id < end; ++id) {
      V total{};
      for (int side = 0; side < 2; ++side) {
        const uint32_t from = tape[id].from[side];
        if (!precedes(from, id) || is_zero(slope[from])) continue;
        total = plus(total, times(slope[from], tape[id].slope[side]));
      }
      slope[id] = total;
    }
    done.for_outputs<Number>([&](const Number& y) {
      sample.slopes.push_back(precedes(y.live, end) ? highest(slope[y.live]) : 0);
    });
    for (const auto& move : moves) slope[move.number->live] = {};
  }

  const Slots& slots_;
  const JoCall& call_;
  Items item_;
  std::optional<Items> start_;
  std::vector<Place> suspects_;
  std::vector<uint8_t> marks_;  // Of each id. Between items, only marked_inputs_ have any.
  std::vector<uint32_t> marked_inputs_;
  size_t num_marked_ = 0;
  std::vector<V> slopes_;  // Of each id along a trial's line. Those of inputs are 0 between sweeps.
  int64_t end_of_own_tape_ = 0;     // 0 once a trial has written over the item's tape.
  std::vector<int64_t> first_ids_;  // Of each array, or 0 where its gradient is not wanted.
  int64_t first_node_ = 1, cleared_ = 0;
};

template <class T>
void differentiate(const Kernel& kernel, const Slots& slots, const Frame& frame) {
  switch (kernel.purpose) {
    case JO_PURPOSE_GRADIENT: return Pullback<T, Plain<T>>(kernel, slots, frame).run();
    case JO_PURPOSE_HESSIAN: return Pullback<T, WithTangent<T>>(kernel, slots, frame).run();
    default: return Pushforward<T>(kernel, slots, frame).run();
  }
}

}  // namespace

bool is_differentiating(const Kernel& kernel) {
  int64_t sizes = 0;
  for (const JoParam& param : kernel.params) {
    if (param.is_differentiated) sizes |= size_of(param.dtype);
  }
  // A body that mixes precisions has forward mode alone, which then runs as any kernel does.
  return sizes == 4 || sizes == 8;
}

void differentiate_items(const Kernel& kernel, Run& run, const Frame& frame) {
  arena::Scope scope;
  const Slots slots(kernel);
  run.guard([&] {
    if (slots.is_single) return differentiate<float>(kernel, slots, frame);
    differentiate<double>(kernel, slots, frame);
  });
}

}  // namespace jo::bridge
