// The guard on `.autodiff()`: finds an argument whose derivative a branch has hidden.
#pragma once

#include <jax_ops/abi.h>

#include <vector>

namespace jo::bridge {

// At a step of 1, a number moves by up to this part of itself.
inline constexpr double kNearby = 0x1p-7;

// Some of the numbers that a Subject can move, which then move together.
struct Line {
  size_t begin, end;
};

// One run of an item.
struct Sample {
  std::vector<double> values;  // Of its outputs.
  std::vector<double> slopes;  // Their automatic derivatives by the step, if those were asked for.
  JoBranches branches;
};

// An item, as the guard sees it.
class Subject {
 public:
  // False if the body refuses that point, or a number would change its sign.
  virtual bool sample(Line line, double step, bool with_slopes, Sample& into) = 0;
  // The least part of itself by which a number of the line moves at a step of 1.
  virtual double stride(Line line) const = 0;

  double epsilon = 0;
  int64_t inputs = 0;  // How many numbers the item has, moving or not.
  Sample own;          // At its true arguments, without slopes.
  // A library of release 0.1.0 reports only `is_doubtful` and `tolerance`.
  bool has_digests = false;

 protected:
  ~Subject() = default;
};

// It keeps its memory from one item to the next.
class HiddenSlopes {
 public:
  explicit HiddenSlopes(Subject& subject) : subject_(subject) {}

  // Whether the result depends on a number of the line in a way that its derivative denies.
  bool any_in(Line line);

 private:
  struct Side {
    double sign;
    bool has_run = false, has_slopes = false;
    Sample sample = {};
  };

  bool is_hidden_along(Line line);
  bool is_hidden_in(size_t output, double step);
  bool is_fine_staircase(size_t output, double step, double excess);
  bool slope_departs_by(size_t output, double step, double excess);
  bool leaps(size_t output, double step, double excess);
  bool iterates(const Sample& nearby) const;
  bool branches_alike(const Sample& a, const Sample& b) const;
  double excess_of(const Sample& nearby, size_t output, double step) const;
  double rounding_of(size_t output, double step) const;
  double least_step() const;

  Subject& subject_;
  Line line_{};
  double stride_ = 0;
  Sample here_, spare_;
  Side sides_[2] = {{1}, {-1}};
};

}  // namespace jo::bridge
