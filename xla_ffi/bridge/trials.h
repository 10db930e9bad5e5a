// Chooses which numbers of an `.autodiff()` item to move, and runs it at those nearby points, for
// hidden_slopes.cc to judge.
//
// A number of the arguments is a suspect if it reaches the results through comparisons alone. That
// needs no form of test and no units. But a solver's argument may also be its first guess or its
// bound. So where the body has found a comparison doubtful, all that reach a comparison are tried.
#pragma once

#include <cmath>
#include <limits>
#include <optional>

#include "dual_items.h"
#include "hidden_slopes.h"

namespace jo::bridge {

// Number `index` of an item's array `array`.
struct Place {
  size_t array;
  int64_t index;
};

// Each mode of differentiation extends this, with how it runs the body.
template <class T, class Number>
class Trials : Subject {
  // A number near 0 moves by up to so many of the body's tolerances.
  static constexpr double kTolerances = 16;
  // A nearby run is given up after this many comparisons more than the item's own.
  static constexpr uint64_t kMostFurtherComparisons = 1 << 20;

 protected:
  struct Move {
    Number* number;
    T from, by;
    double stride;  // The part of itself that `by` is.
  };
  struct Moves {
    const Move *first, *last;
    const Move* begin() const { return first; }
    const Move* end() const { return last; }
  };

  // A number starts with its value, and goes on with its tangent if it has one. The derivative is
  // that of the outputs' part `observed`.
  Trials(const Kernel& kernel, const JoHost& host, int observed)
      : kernel_(kernel), host_(host), observed_(observed) {
    epsilon = std::numeric_limits<T>::epsilon();
  }
  ~Trials() = default;

  // Throws if a branch hides a slope. `start` is the item before its run, in memory of our own,
  // and `done` has its outputs.
  void check_item(const Items& start, const Items& done, const JoBranches& branches,
                  const std::vector<Place>& suspects) {
    if (!moved_) moved_.emplace(start), moved_->allocate_outputs();
    start_ = &start, has_digests = host_.reports_branches;
    own.branches = branches, own.values.clear();
    read_values(done, own);
    inputs = 0;
    for (size_t k = 0; k < start.arrays.size(); ++k) inputs += count_inputs(k);
    largest_.assign(start.arrays.size(), 0);

    moves_.clear();
    for (Place place : suspects) add_move(place);
    refuse_if_hidden();
    if (!branches.is_doubtful) return;
    moves_.clear();
    for (size_t k = 0; k < start.arrays.size(); ++k) {
      for (int64_t j = 0, n = count_inputs(k); j < n; ++j) {
        if (may_be_compared({k, j})) add_move({k, j});
      }
    }
    // Without digests, one report may stand for several items, so this one must repeat it.
    Sample alone;
    if (!has_digests && !(sample({0, moves_.size()}, 0, true, alone) && alone.branches.is_doubtful))
      return;
    if (moves_.size() > suspects.size()) refuse_if_hidden();
  }

  // Whether the number varies and, as far as the library tells, reaches a comparison.
  virtual bool may_be_compared(Place place) const = 0;
  // Runs the body on `moved`, from the arrays that check_item was given.
  virtual bool run_moved(Items& moved, Moves moves, uint64_t most_comparisons, bool for_slopes) = 0;
  virtual void read_slopes(const Items& moved, Moves moves, Sample& sample) = 0;
  // Reads the slopes from the item's own run, if the mode can.
  virtual bool read_own_slopes(Moves, Sample&) { return false; }

  const Kernel& kernel_;
  Host host_;

 private:
  static T& value_of(Number& number) { return *reinterpret_cast<T*>(&number); }
  Number* numbers(size_t k) const { return static_cast<Number*>(start_->views[k].data); }
  int64_t count_inputs(size_t k) const {
    const Items::Array& array = start_->arrays[k];
    return array.is_numbers && array.is_input ? array.bytes / sizeof(Number) : 0;
  }

  void read_values(const Items& done, Sample& sample) const {
    done.for_outputs<Number>([&](const Number& y) {
      sample.values.push_back(reinterpret_cast<const T*>(&y)[observed_]);
    });
  }

  // Each number moves away from 0, by a weight of its own, so that differences move too.
  void add_move(Place place) {
    Number* number = numbers(place.array) + place.index;
    const T from = value_of(*number);
    if (!std::isfinite(from)) return;
    // A 0 has no size to move by a part of. It borrows its array's, and for short steps 1.
    const double size = from ? std::abs(from) : largest_in(place.array);
    const double reach = std::max(kNearby * size, kTolerances * own.branches.tolerance);
    const double by = reach * (1 - uint32_t(moves_.size() * 0x9E3779B9u) * 0x1p-33);
    const double stride = by / (from ? size : std::min(size, 1.0));
    moves_.push_back({number, from, T(std::copysign(by, from)), stride});
  }

  T largest_in(size_t k) {
    if (largest_[k]) return largest_[k];
    for (int64_t j = 0, n = count_inputs(k); j < n; ++j) {
      const T size = std::abs(value_of(numbers(k)[j]));
      if (std::isfinite(size)) largest_[k] = std::max(largest_[k], size);
    }
    return largest_[k] = largest_[k] ? largest_[k] : 1;
  }

  void refuse_if_hidden() {
    if (!guard_.any_in({0, moves_.size()})) return;
    throw std::runtime_error(
        "its automatic derivative is wrong here, because a branch hides how the result depends on "
        "an argument, as a solver's test for convergence does, or a shortcut for x == 0. Give that "
        "part its exact rule with jo::with_slopes, or the op with def_jvp or .jvp. If the result "
        "is meant to jump, compare jo::value_of(x)");
  }

  Moves moves_of(Line line) const { return {moves_.data() + line.begin, moves_.data() + line.end}; }

  double stride(Line line) const override {
    double least = INFINITY;
    for (const Move& move : moves_of(line)) least = std::min(least, move.stride);
    return least;
  }

  bool sample(Line line, double step, bool with_slopes, Sample& into) override {
    const Moves moves = moves_of(line);
    into.values.clear(), into.slopes.clear();
    if (step == 0 && read_own_slopes(moves, into)) {
      into.values = own.values, into.branches = own.branches;
      return true;
    }
    bool crosses = false;
    for (const Move& move : moves) {
      const T to = value_of(*move.number) = T(move.from + step * move.by);
      crosses |= move.from > 0 ? to <= 0 : move.from < 0 && to >= 0;
    }
    const uint64_t most = 2 * own.branches.count + kMostFurtherComparisons;
    const bool has_run = !crosses && run_moved(*moved_, moves, most, with_slopes);
    for (const Move& move : moves) value_of(*move.number) = move.from;
    if (!has_run) return false;
    into.branches = host_.branches_of(0);
    read_values(*moved_, into);
    if (with_slopes) read_slopes(*moved_, moves, into);
    return true;
  }

  const int observed_;
  const Items* start_ = nullptr;
  std::optional<Items> moved_;
  std::vector<Move> moves_;
  std::vector<T> largest_;  // In each array, or 0 until it is needed.
  HiddenSlopes guard_{*this};
};

}  // namespace jo::bridge
