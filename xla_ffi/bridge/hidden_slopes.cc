// An automatic derivative is that of the branches taken. It misses whatever reaches the results
// through a comparison, as the right-hand side of an equation does when a solver's first guess
// passes its test. No form or size of comparison tells that from a harmless one. So a suspect item
// runs at nearby points, and a slope counts as hidden if all of these hold for one number of its
// arguments:
//
// - The branches differ on both sides of it.
// - The secants on both sides agree, and not with the derivative. Those of a kink or a jump do not.
// - The result follows those secants in one of two ways.
//   * A plateau: the derivative is right nearby, and the result jumps where the plateau ends. A
//     dead band does so too, so the plateau must be narrow, or the body must iterate outside it.
//   * A staircase: the derivative is as wrong nearby, as in a bisection. A count is one too, so
//     there must be more stairs than the item has comparisons and numbers to make them from.
//
// Below, a secant's "excess" is what it has beyond the derivative.
#include "hidden_slopes.h"

#include <algorithm>
#include <cmath>

namespace jo::bridge {
namespace {

// A plateau that ends within this distance, or this part of its number, is no dead band.
constexpr double kNarrow = 0x1p-10;
// A derivative may be wrong by this part of itself, as a solver's is when it stops.
constexpr double kTolerated = 0.01;
// Each step is so many times shorter than the last.
constexpr double kShrink = 8;
// Further runs are spent on so many outputs at each step.
constexpr int kMostSuspects = 8;

bool is_about(double found, double expected) { return std::abs(found / expected - 1) < 0.5; }

}  // namespace

// Kinks in several numbers may add up to the look of a hidden slope, so one must show it alone.
bool HiddenSlopes::any_in(Line line) {
  if (line.begin == line.end || !is_hidden_along(line)) return false;
  while (line.end - line.begin > 1) {
    const size_t middle = (line.begin + line.end) / 2;
    if (is_hidden_along({line.begin, middle})) {
      line.end = middle;
    } else if (is_hidden_along({middle, line.end})) {
      line.begin = middle;
    } else {
      return false;
    }
  }
  return true;
}

// Takes ever shorter steps, since the scale at which the body is linear is not known.
bool HiddenSlopes::is_hidden_along(Line line) {
  // One run with no slopes clears most items.
  Side& ahead = sides_[0];
  ahead.has_run = subject_.sample(line, 1, false, ahead.sample);
  if (ahead.has_run &&
      (branches_alike(ahead.sample, subject_.own) || ahead.sample.values == subject_.own.values)) {
    return false;
  }
  line_ = line, stride_ = subject_.stride(line);
  if (!subject_.sample(line, 0, true, here_)) return false;
  struct Suspect {
    size_t output;
    double excess;  // At the last step.
  };
  std::vector<Suspect> suspects;
  for (size_t k = 0; k < here_.values.size(); ++k) {
    if (std::isfinite(here_.values[k] + here_.slopes[k])) suspects.push_back({k, NAN});
  }
  auto acquit = [&](auto is_cleared) {
    suspects.erase(std::remove_if(suspects.begin(), suspects.end(), is_cleared), suspects.end());
  };

  for (double step = 1; step > least_step() && !suspects.empty(); step /= kShrink) {
    for (Side& side : sides_) {
      if (step < 1 || &side != &ahead)
        side.has_run = subject_.sample(line, side.sign * step, false, side.sample);
      side.has_slopes = false;
      if (!side.has_run) continue;
      if (branches_alike(side.sample, here_)) return false;
      acquit([&](const Suspect& suspect) {
        const size_t k = suspect.output;
        const double allowed = kTolerated * std::abs(here_.slopes[k]) + rounding_of(k, step);
        return std::abs(excess_of(side.sample, k, side.sign * step)) <= allowed;
      });
      if (suspects.empty()) return false;
    }
    const Side& side = sides_[!sides_[0].has_run];
    if (!side.has_run) continue;
    int tried = 0;
    for (const Suspect& suspect : suspects) {
      const size_t k = suspect.output;
      // A side that has no answer, as at the edge of a domain, is left out.
      const double up = sides_[0].has_run ? excess_of(sides_[0].sample, k, step) : NAN;
      const double down = sides_[1].has_run ? excess_of(sides_[1].sample, k, -step) : NAN;
      if (std::abs(up - down) > std::abs(up + down) / 4) continue;
      if (is_hidden_in(k, step)) return true;
      if (++tried == kMostSuspects) break;
    }
    // Where a secant has stopped changing, shorter steps would show the same.
    for (Suspect& suspect : suspects) {
      const double excess = excess_of(side.sample, suspect.output, side.sign * step);
      const bool is_settled = std::abs(excess / suspect.excess - 1) < kTolerated;
      suspect.excess = is_settled ? 0 : excess;
    }
    acquit([](const Suspect& suspect) { return suspect.excess == 0; });
  }
  return false;
}

// The secants at this step agree.
bool HiddenSlopes::is_hidden_in(size_t k, double step) {
  Side* sides[2];
  int count = 0;
  double excess = 0;
  for (Side& side : sides_) {
    const double own = side.has_run ? excess_of(side.sample, k, side.sign * step) : NAN;
    if (std::isfinite(own)) sides[count++] = &side, excess += own;
  }
  if (count == 0) return false;
  excess /= count;

  bool is_staircase = count == 2, is_plateau = true, all_iterate = true;
  for (int s = 0; s < count; ++s) {
    Side& side = *sides[s];
    if (!side.has_slopes && !subject_.sample(line_, side.sign * step, true, side.sample)) {
      return side.has_run = false;
    }
    side.has_slopes = true;
    const double share = (side.sample.slopes[k] - here_.slopes[k]) / excess;
    all_iterate &= iterates(side.sample);
    is_staircase &= std::abs(share) < 1 / kShrink;
    is_plateau &= is_about(share, 1);
  }
  if (is_staircase) return is_fine_staircase(k, step, excess);
  if (!is_plateau) return false;
  // With no other side to agree with, it must be straight. p log p at 0 is not.
  if (count == 1 && !all_iterate) {
    if (!subject_.sample(line_, sides[0]->sign * step / 2, true, spare_)) return false;
    if (!(std::abs((spare_.slopes[k] - sides[0]->sample.slopes[k]) / excess) < kTolerated))
      return false;
  }
  const JoBranches& own = subject_.own.branches;
  const bool ends_at_tolerance = here_.slopes[k] == 0 && own.passes > 0 && own.tolerance <= kNarrow;
  const bool is_narrow = all_iterate || ends_at_tolerance ||
                         slope_departs_by(k, std::min(step, kNarrow / stride_), excess);
  if (!is_narrow) return false;
  return std::all_of(sides, sides + count,
                     [&](const Side* side) { return leaps(k, side->sign * step, excess); });
}

// Whether the secants are the same at a step so short that a count would seldom change in it. The
// branches must change too, or the cause is a jo::value_of, which is meant to stop a derivative.
bool HiddenSlopes::is_fine_staircase(size_t k, double step, double excess) {
  const double fine = step / (here_.branches.count + subject_.inputs);
  if (fine < least_step() || rounding_of(k, fine) > std::abs(excess)) return false;
  Sample halfway;
  for (double to : {fine, -fine}) {
    if (!subject_.sample(line_, to, false, spare_) || !is_about(excess_of(spare_, k, to), excess) ||
        !subject_.sample(line_, to / 2, false, halfway) || branches_alike(here_, halfway) ||
        branches_alike(halfway, spare_)) {
      return false;
    }
  }
  return true;
}

// Whether the derivative itself has changed at this distance, on each side that runs.
bool HiddenSlopes::slope_departs_by(size_t k, double step, double excess) {
  bool has_departed = false;
  for (double to : {step, -step}) {
    if (!subject_.sample(line_, to, true, spare_) || !std::isfinite(spare_.values[k])) continue;
    has_departed = (spare_.slopes[k] - here_.slopes[k]) / excess > 0.5;
    if (!has_departed) return false;
  }
  return has_departed;
}

// As the step grows, the secant of a continuous function leaves its derivative gradually. That of
// a solver leaps, at the step that first fails its test. This finds where it is halfway.
bool HiddenSlopes::leaps(size_t k, double step, double excess) {
  auto share = [&](double length) {
    const double to = std::copysign(length, step);
    return subject_.sample(line_, to, false, spare_) ? excess_of(spare_, k, to) / excess : 1;
  };
  double near = std::max(least_step(), 4 * rounding_of(k, 1) / std::abs(excess));
  double far = std::abs(step), near_share = near < far ? share(near) : 1, far_share = 1;
  if (!(near_share <= 0.5)) {
    // Any jump is lost in rounding. A fine table's slopes are slightly off for that reason alone.
    const bool is_slight = std::abs(excess) < std::abs(here_.slopes[k]) / 4;
    return !is_slight || slope_departs_by(k, least_step(), excess);
  }
  while (far > near * (1 + kTolerated)) {
    const double middle = std::sqrt(near * far), found = share(middle);
    if (found <= 0.5) {
      near = middle, near_share = found;
    } else {
      far = middle, far_share = found;
    }
  }
  // A steep slope that starts there climbs too, over what is left between the two.
  if (!subject_.sample(line_, std::copysign(far, step), true, spare_)) return true;
  const double left = (far - near + subject_.epsilon / stride_) / near;
  const double climb = std::abs((spare_.slopes[k] - here_.slopes[k]) / excess) * left;
  return !(far_share - near_share < 0.25 + climb);
}

// A solver makes more comparisons there, and still ends within its tolerance.
bool HiddenSlopes::iterates(const Sample& nearby) const {
  // A library that reports no branches has asked for this check only where it saw a solver's test.
  if (!subject_.has_digests) return true;
  return nearby.branches.count > here_.branches.count &&
         nearby.branches.passes >= here_.branches.passes;
}

bool HiddenSlopes::branches_alike(const Sample& a, const Sample& b) const {
  return subject_.has_digests && a.branches.digest == b.branches.digest;
}

double HiddenSlopes::excess_of(const Sample& nearby, size_t k, double step) const {
  return (nearby.values[k] - here_.values[k]) / step - here_.slopes[k];
}

// What the rounding of an output may add to a secant.
double HiddenSlopes::rounding_of(size_t k, double step) const {
  return 4 * subject_.epsilon * std::abs(here_.values[k]) / step;
}

// Shorter steps are mostly the rounding of the moved numbers.
double HiddenSlopes::least_step() const { return 16 * subject_.epsilon / stride_; }

}  // namespace jo::bridge
