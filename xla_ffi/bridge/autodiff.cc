// A library compiles its body for numbers that carry a derivative, and no more. For reverse mode
// this file turns an item's arrays into such numbers, runs the body, and sweeps the tape backwards.
//
// Either mode differentiates the steps that the body took. That is wrong where a branch hides a
// dependence, as in a solver whose first guess passes its test. So where the body has reported a
// doubtful comparison, the item runs again at nearby points, and the call fails if differences
// clearly contradict the derivative, and do so by a jump and not by a kink or a curve.
#include "autodiff.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <utility>

#include "arena.h"
#include "elements.h"
#include "pages.h"

namespace jo::bridge {
namespace {

constexpr int64_t kMostTapeBytes = int64_t{1} << 30, kMostKeptBytes = 64 << 20;
// Forward mode runs this many items between looks at the report.
constexpr int64_t kItemsAtOnce = 64;
// A check moves the inputs by these parts of their scales.
constexpr double kLong = 0x1p-8, kShort = 0x1p-10;
constexpr double kNearZero = 0x1p-17;

// The numbers of jax_ops/dual.h, as abi.h lays them out.
template <class T>
struct Plain {
  T value;
};
template <class T>
struct WithTangent {
  T value, tangent;
  uint32_t live;
};
template <class V>
struct Taped {
  V plain;
  uint32_t live;
};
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

// The body's host. It lends the tape, keeps the body on this thread, and holds back its error.
struct Host : JoHost {
  JoTape report{};
  std::string error;

  explicit Host(const JoHost& base) : JoHost(base) {
    tape = [](const JoCall* call) { return &of(call).report; };
    fail = [](const JoCall* call, const char* message) noexcept {
      Run::of(call).guard([&] {
        if (of(call).error.empty()) of(call).error = message;
      });
    };
    num_threads = [](const JoCall*) { return int64_t{1}; };
    parallel_for = [](const JoCall*, int64_t n, int64_t, int (*body)(void*, int64_t, int64_t),
                      void* arg) { return n > 0 ? body(arg, 0, n) : 0; };
  }
  static Host& of(const JoCall* call) {
    return *static_cast<Host*>(const_cast<JoHost*>(call->host));
  }
};

// A kernel's arguments and then its outputs, of which the `mut` arguments are the first.
struct Slots {
  struct Slot {
    bool is_differentiated;
    int source = -1;  // The argument that a `mut` output is the new value of.
  };
  std::vector<Slot> all;
  int num_args;
  bool is_single = false;  // Whether the numbers are float32.

  explicit Slots(const Kernel& kernel) {
    std::vector<Slot> updated, results;
    for (const JoParam& param : kernel.params) {
      const int32_t role = param.role;
      const bool is_sparse = role >= JO_ROLE_CSR_IN && role <= JO_ROLE_ROWS_OUT;
      if (!is_sparse && role > JO_ROLE_KEY) continue;
      const bool is_result = role == JO_ROLE_OUT || role == JO_ROLE_ACC ||
                             role == JO_ROLE_CSR_OUT || role == JO_ROLE_ROWS_OUT;
      const bool numbers = param.is_differentiated;
      if (numbers) is_single = size_of(param.dtype) == 4;
      if (role == JO_ROLE_MUT) updated.push_back({numbers, int(all.size())});
      auto& side = is_result ? results : all;
      side.push_back({numbers});
      side.insert(side.end(), is_sparse ? 3 : 0, Slot{false});
    }
    num_args = all.size();
    all.insert(all.end(), updated.begin(), updated.end());
    all.insert(all.end(), results.begin(), results.end());
  }

  bool is_updated(int slot) const {
    return std::any_of(all.begin(), all.end(), [&](Slot other) { return other.source == slot; });
  }
};

int64_t elements_of(const JoArray& array) {
  int64_t size = 1;
  for (int axis = 0; axis < array.rank; ++axis) size *= array.shape[axis];
  return size;
}

char* item_of(const JoArray& array, int64_t item) {
  return static_cast<char*>(array.data) + item * array.strides[0];
}

// Some items as the body takes them.
class Items {
 public:
  struct Array {
    int slot, position;
    int64_t bytes;  // Of one item.
    bool is_numbers, is_input, is_output;
  };

  // `from(slot)` gives the arrays of a slot, and a number takes the room of `width` elements.
  template <class From>
  Items(const JoCall& base, Host& host, const Slots& slots, From from, int width) : call_(base) {
    for (int s = 0; s < int(slots.all.size()); ++s) {
      const auto [is_numbers, source] = slots.all[s];
      const bool is_output = s >= slots.num_args;
      const bool is_input = is_output ? source >= 0 : !slots.is_updated(s);
      const JoSlot slot = from(s);
      slots_.push_back({slot.count, nullptr});
      for (int i = 0; i < slot.count; ++i) {
        const JoArray& view = views.emplace_back(slot.arrays[i]);
        const int64_t bytes = elements_of(view) * size_of(view.dtype) * (is_numbers ? width : 1);
        arrays.push_back({s, i, bytes, is_numbers && (is_input || is_output), is_input, is_output});
      }
    }
    call_.host = &host;
    call_.num_args = slots.num_args;
    call_.num_results = slots.all.size() - slots.num_args;
  }

  // Gives memory of its own to each array that a run or a perturbation changes.
  void allocate() {
    for (size_t k = 0; k < arrays.size(); ++k) {
      if (is_staged(k)) views[k].data = arena::allocate(arrays[k].bytes);
    }
  }
  bool is_staged(size_t k) const { return arrays[k].is_numbers || arrays[k].is_output; }

  void copy(const Items& other) {
    call_.index = other.call_.index;
    for (size_t k = 0; k < arrays.size(); ++k) {
      if (!is_staged(k)) views[k].data = other.views[k].data;
      if (is_staged(k)) std::memcpy(views[k].data, other.views[k].data, arrays[k].bytes);
    }
  }

  void move_to(const JoCall& base, int64_t item) {
    call_.index = base.index + item * base.index_strides[0];
  }

  // Calls visit(number, k) for the inputs' numbers, or the outputs'.
  template <class Number, class Visit>
  void for_numbers(bool Array::* side, Visit visit) const {
    for (size_t k = 0; k < arrays.size(); ++k) {
      if (!arrays[k].is_numbers || !(arrays[k].*side)) continue;
      auto* numbers = static_cast<Number*>(views[k].data);
      for (size_t j = 0; j < arrays[k].bytes / sizeof(Number); ++j) visit(numbers[j], k);
    }
  }

  bool try_run(const Kernel& kernel, int64_t count = 1) {
    const JoArray* next = views.data();
    for (JoSlot& slot : slots_) slot.arrays = next, next += slot.count;
    call_.args = slots_.data();
    call_.results = slots_.data() + call_.num_args;
    call_.batch_shape[0] = count;
    Host& host = Host::of(&call_);
    host.error.clear();
    host.report.is_doubtful = 0, host.report.tolerance = 0;
    arena::Scope scope;
    return kernel.run(kernel.functor, &call_) == 0;
  }
  void run(const Kernel& kernel, int64_t count = 1) {
    if (!try_run(kernel, count)) throw std::runtime_error(Host::of(&call_).error);
  }

  std::vector<Array> arrays;
  std::vector<JoArray> views;

 private:
  JoCall call_;
  std::vector<JoSlot> slots_;
};

// Every kind of number starts with its value, and goes on with its tangent if it has one.
template <class T, class Number>
T& part(Number& number, int index) {
  return reinterpret_cast<T*>(&number)[index];
}

// For each input, the size of a change that is large for it. Near 0 that is a guess.
template <class T, class Number>
std::vector<double> input_scales(const Items& start) {
  std::vector<double> largest(start.arrays.size()), scales;
  start.for_numbers<Number>(&Items::Array::is_input, [&](Number& x, size_t k) {
    largest[k] = std::max<double>(largest[k], std::abs(part<T>(x, 0)));
  });
  start.for_numbers<Number>(&Items::Array::is_input, [&](Number& x, size_t k) {
    const double size = std::abs(part<T>(x, 0));
    const double guess = largest[k] > kNearZero ? std::min(largest[k], 1.0) : 1;
    scales.push_back(size > kNearZero && std::isfinite(size) ? size : guess);
  });
  return scales;
}

// What a derivative says of one output, and what differences have shown.
struct Claim {
  double value, slope;
  double low = INFINITY, high = -INFINITY;
  int samples = 0;
  struct Sample {
    double step, secant;
  } nearest[2] = {};  // Ahead and behind. The step is 0 where there is none.

  // A kink, one jump or noise spreads the samples, so the slope must be `spreads` away from them.
  bool is_contradicted(double spreads, double rounding) const {
    const double margin = spreads * (high - low) + 0.01 * std::max(std::abs(low), std::abs(high)) +
                          rounding * std::abs(value);
    return samples >= 2 && low * high > 0 && (slope < low - margin || slope > high + margin);
  }
};

// A direction in which the inputs move, and what the derivative says of each output then.
struct Line {
  std::vector<double> direction;
  std::vector<Claim> claims;
};

// Runs an item at points of a line, and looks at the outputs' part `observed`.
template <class T, class Number>
class Probe {
  static constexpr double kEpsilon = std::numeric_limits<T>::epsilon();
  static constexpr double kRounding = 32 * kEpsilon / kShort;
  static constexpr int kMostSuspects = 8;

 public:
  Probe(const Kernel& kernel, const Items& start, Line line, int observed)
      : kernel_(kernel), start_(start), moved_(start), line_(std::move(line)), observed_(observed) {
    moved_.allocate();
  }

  // `is_far` is for the second line, which often has samples on one side only.
  bool finds_hidden_slope(bool is_far) {
    auto& claims = line_.claims;
    auto is_suspect = [](const Claim& claim) { return claim.is_contradicted(0.5, kRounding); };
    bool all_ran = true;
    for (double step : {kLong, -kLong, kShort, -kShort}) {
      if (step == kShort && all_ran && std::none_of(claims.begin(), claims.end(), is_suspect))
        break;
      const std::vector<double> slopes = secants(step);
      for (size_t k = 0; k < claims.size(); ++k) {
        all_ran &= std::isfinite(slopes[k]);
        if (!std::isfinite(slopes[k])) continue;
        Claim& claim = claims[k];
        claim.low = std::min(claim.low, slopes[k]), claim.high = std::max(claim.high, slopes[k]);
        claim.nearest[step < 0] = {step, slopes[k]}, ++claim.samples;
      }
    }
    for (size_t k = 0, tried = 0; k < claims.size() && tried < kMostSuspects; ++k) {
      if (!is_suspect(claims[k])) continue;
      auto leaps = [&](Claim::Sample side) {
        return !side.step || departs_at_once(k, side, is_far);
      };
      if (leaps(claims[k].nearest[0]) && leaps(claims[k].nearest[1])) return true;
      ++tried;
    }
    return false;
  }

 private:
  // They are NaN where the body refuses the point, or an input would change its sign.
  std::vector<double> secants(double step) {
    std::vector<double> slopes(line_.claims.size(), NAN);
    moved_.copy(start_);
    const double* move = line_.direction.data();
    bool crosses = false;
    moved_.for_numbers<Number>(&Items::Array::is_input, [&](Number& x, size_t) {
      const double from = part<T>(x, 0), to = from + step * *move++;
      crosses |= std::abs(from) > kNearZero && from * to <= 0;
      part<T>(x, 0) = T(to), x.live = 0;
    });
    if (crosses || !moved_.try_run(kernel_)) return slopes;
    size_t k = 0;
    moved_.for_numbers<Number>(&Items::Array::is_output, [&](Number& y, size_t) {
      slopes[k] = (part<T>(y, observed_) - line_.claims[k].value) / step, ++k;
    });
    return slopes;
  }

  // As the step grows, the secant of a continuous function leaves its derivative gradually. That of
  // a solver leaps, at the step that first fails its test. This finds where it is halfway.
  bool departs_at_once(size_t k, Claim::Sample side, bool is_far) {
    const Claim& claim = line_.claims[k];
    const double whole = side.secant - claim.slope;
    auto share = [&](double step) {
      return (secants(std::copysign(step, side.step))[k] - claim.slope) / whole;
    };
    // Below this step there is only rounding.
    double near = 16 * kEpsilon * std::max(1.0, std::abs(claim.value / whole));
    double far = std::abs(side.step), near_share = near < far ? share(near) : 1, far_share = 1;
    // It has left at the very start, as it also may where several kinks meet.
    if (!(near_share <= 0.5))
      return (!is_far || claim.samples == 4) && claim.is_contradicted(2, kRounding);
    for (int halving = 0; halving < 10; ++halving) {
      const double middle = std::sqrt(near * far), found = share(middle);
      if (found <= 0.5) {
        near = middle, near_share = found;
      } else {
        far = middle, far_share = found;
      }
    }
    return !(far_share - near_share < 0.25);
  }

  const Kernel& kernel_;
  const Items& start_;
  Items moved_;
  Line line_;
  int observed_;
};

// Throws if a branch hides a slope. `line_for(scales, is_far)` moves no input past its scale.
template <class T, class Number, class LineFor>
void verify(const Kernel& kernel, const Items& start, double tolerance, int observed,
            LineFor line_for) {
  arena::Scope scope;
  std::vector<double> scales = input_scales<T, Number>(start), wider = scales;
  // Small moves may all pass the same test, so a second line has ones that outgrow its tolerance.
  for (double& scale : wider) scale = std::max(scale, 4 * tolerance / kShort);
  // The runs overwrite the tape that the lines are drawn from.
  Line lines[] = {line_for(scales, false), line_for(wider, true)};
  if (lines[1].direction == lines[0].direction) lines[1] = {};
  for (bool is_far : {false, true}) {
    if (lines[is_far].claims.empty()) continue;
    Probe<T, Number> probe(kernel, start, std::move(lines[is_far]), observed);
    if (!probe.finds_hidden_slope(is_far)) continue;
    throw std::runtime_error(
        "its automatic derivative is wrong here, because a branch hides how the result depends on "
        "an argument, as a solver's test for convergence does, or a shortcut for x == 0. Give that "
        "part its exact rule with jo::with_slopes, or the op with def_jvp or .jvp. If the result "
        "is meant to jump, compare jo::value_of(x)");
  }
}

template <class T>
void check_tangents(const Kernel& kernel, Host& host, const Items& start) {
  using Number = WithTangent<T>;
  arena::Scope scope;
  Items done(start);
  done.allocate(), done.copy(start), done.run(kernel);
  if (!host.report.is_doubtful) return;

  verify<T, Number>(
      kernel, start, host.report.tolerance, 0, [&](const std::vector<double>& scales, bool) {
        Line line;
        double length = 0;
        start.for_numbers<Number>(&Items::Array::is_input, [&](Number& x, size_t) {
          length = std::max(length, std::abs(x.tangent) / scales[line.direction.size()]);
          line.direction.push_back(x.tangent);
        });
        if (length == 0 || !std::isfinite(length)) return line;
        for (double& move : line.direction) move /= length;
        done.for_numbers<Number>(&Items::Array::is_output, [&](Number& y, size_t) {
          line.claims.push_back({y.value, y.tangent / length});
        });
        return line;
      });
}

template <class T>
void push_forward(const Kernel& kernel, const Slots& slots, const Frame& frame) {
  const JoCall& call = frame.call;
  Host host(*call.host);
  auto from = [&](int slot) {
    return slot < slots.num_args ? call.args[slot] : call.results[slot - slots.num_args];
  };
  Items items(call, host, slots, from, 1), start(items);
  // A check needs what the outputs held before the run.
  std::vector<char*> before(frame.arrays.size());
  int64_t at_once = kItemsAtOnce;
  for (size_t k = 0; k < before.size(); ++k) {
    if (frame.operands[k].use != Use::kInOut) continue;
    if (items.arrays[k].bytes > 1024) at_once = 1;
    before[k] = arena::allocate(std::min(at_once, frame.items) * items.arrays[k].bytes);
  }

  for (int64_t first = 0; first < frame.items; first += at_once) {
    const int64_t count = std::min(at_once, frame.items - first);
    items.move_to(call, first);
    for (size_t k = 0; k < before.size(); ++k) {
      items.views[k].data = item_of(frame.arrays[k], first);
      if (before[k]) std::memcpy(before[k], items.views[k].data, count * items.arrays[k].bytes);
    }
    items.run(kernel, count);
    if (!host.report.is_doubtful) continue;
    for (int64_t i = 0; i < count; ++i) {
      start.move_to(call, first + i);
      for (size_t k = 0; k < before.size(); ++k) {
        start.views[k].data =
            before[k] ? before[k] + i * items.arrays[k].bytes : item_of(frame.arrays[k], first + i);
      }
      check_tangents<T>(kernel, host, start);
    }
  }
}

// Ids from 1 belong to the inputs, and later ones to the nodes. An input that all items share is
// staged once, and its adjoints add up over the items.
template <class T, class V>
class Pullback {
  using Number = Taped<V>;
  using Adjoint = decltype(widened(V()));
  static constexpr bool kSecondOrder = sizeof(V) > sizeof(T);

 public:
  Pullback(const Kernel& kernel, const Slots& slots, const Frame& frame)
      : kernel_(kernel),
        slots_(slots),
        call_(frame.call),
        host_(*call_.host),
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
        if (i == 0 || !is_shared(k)) stage(k, i);
      }
      const int64_t end = record(i);
      clear_adjoints(end);
      sweep(i, end);
      if (host_.report.is_doubtful) check(i, end);
      for (size_t k = 0; k < item_.arrays.size(); ++k) {
        if (gradient(k) && (i == items - 1 || !is_shared(k))) collect(k, i);
      }
    }
  }

 private:
  int64_t count(size_t k) const { return item_.arrays[k].bytes / sizeof(Number); }
  Number* numbers(size_t k) const { return static_cast<Number*>(item_.views[k].data); }

  // The argument that an input's values come from.
  int argument(size_t k) const {
    const int slot = item_.arrays[k].slot;
    return item_.arrays[k].is_output ? slots_.all[slot].source : slot;
  }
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

  void stage(size_t k, int64_t item) {
    const Items::Array& array = item_.arrays[k];
    char* from = item_of(values(k), item);
    if (!item_.is_staged(k)) {
      item_.views[k].data = from;
    } else if (!array.is_numbers) {
      std::memcpy(item_.views[k].data, from, array.bytes);
    } else if (!array.is_input) {
      std::memset(item_.views[k].data, 0, array.bytes);
    } else {
      const T* given = reinterpret_cast<const T*>(from);
      const T* dots = tangents(k) ? reinterpret_cast<T*>(item_of(*tangents(k), item)) : nullptr;
      Number* staged = numbers(k);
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

  void stage_outputs(int64_t item) {
    for (size_t k = 0; k < item_.arrays.size(); ++k) {
      if (item_.arrays[k].is_output) stage(k, item);
    }
  }

  // Returns the id after the last. A run that outgrows the tape has still counted its nodes.
  int64_t record(int64_t item) {
    constexpr int64_t kNodeBytes = sizeof(Node<V>);
    for (int64_t end = first_node_;; stage_outputs(item)) {
      int64_t capacity = 1 << 12;
      while (capacity < end || 2 * capacity * kNodeBytes <= nodes.size()) capacity *= 2;
      if (end * kNodeBytes > kMostTapeBytes || !nodes.reserve(capacity * kNodeBytes)) {
        throw std::runtime_error(
            "the tape of one item has outgrown the memory, or its limit of 1 GiB. Split the work "
            "over several calls, as lax.scan does, or add a rule with def_vjp or .vjp");
      }
      host_.report = {nodes.data(), first_node_, capacity - 1, 0, 0};
      item_.run(kernel_);
      end = host_.report.next;
      if (end <= capacity && end * kNodeBytes <= kMostTapeBytes) return end;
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

  void sweep(int64_t item, int64_t end) {
    auto* adjoint = static_cast<Adjoint*>(adjoints.data());
    for (size_t k = 0; k < item_.arrays.size(); ++k) {
      if (!item_.arrays[k].is_output || !item_.arrays[k].is_numbers) continue;
      const T* cotangents = reinterpret_cast<T*>(item_of(seed(k), item));
      const Number* outputs = numbers(k);
      for (int64_t j = 0, n = count(k); j < n; ++j) {
        if (precedes(outputs[j].live, end)) adjoint[outputs[j].live].value += cotangents[j];
      }
    }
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

  void check(int64_t item, int64_t end) {
    arena::Scope scope;
    Items start(item_);
    start.allocate(), start.copy(item_);
    std::swap(start.views, item_.views);
    stage_outputs(item);
    std::swap(start.views, item_.views);
    verify<T, Number>(kernel_, start, host_.report.tolerance, kSecondOrder,
                      [&](const std::vector<double>& scales, bool is_far) {
                        return line(start, end, scales, is_far);
                      });
  }

  // Sweeps the tape forwards in an arbitrary direction, which leads away from 0. The two lines
  // weigh the inputs differently, since errors may cancel along one.
  Line line(const Items& start, int64_t end, const std::vector<double>& scales, bool is_far) const {
    arena::Scope scope;
    V* slopes = reinterpret_cast<V*>(arena::allocate(end * sizeof(V)));
    std::fill_n(slopes, end, V{});
    Line line{scales, {}};
    double* move = line.direction.data();
    start.for_numbers<Number>(&Items::Array::is_input, [&](Number& x, size_t) {
      const double chance = (x.live * 0x9E3779B9u) * 0x1p-32;
      const double share = is_far ? 1 - 0.5 * chance : 0.5 + 0.5 * chance;
      const bool varies = precedes(x.live, end);
      *move *= varies ? std::copysign(share, x.plain.value) : 0;
      if (varies) slopes[x.live].value = *move;
      ++move;
    });
    const auto* tape = static_cast<const Node<V>*>(nodes.data());
    for (int64_t id = first_node_; id < end; ++id) {
      for (int side = 0; side < 2; ++side) {
        const uint32_t from = tape[id].from[side];
        if (!precedes(from, id) || is_zero(slopes[from])) continue;
        slopes[id] = plus(slopes[id], times(slopes[from], tape[id].slope[side]));
      }
    }
    item_.template for_numbers<Number>(&Items::Array::is_output, [&](Number& y, size_t) {
      line.claims.push_back(
          {highest(y.plain), precedes(y.live, end) ? highest(slopes[y.live]) : 0});
    });
    return line;
  }

  const Kernel& kernel_;
  const Slots& slots_;
  const JoCall& call_;
  Host host_;
  Items item_;
  std::vector<int64_t> first_ids_;  // Of each array, or 0 where its gradient is not wanted.
  int64_t first_node_ = 1, cleared_ = 0;
};

template <class T>
void differentiate(const Kernel& kernel, const Slots& slots, const Frame& frame) {
  switch (kernel.purpose) {
    case JO_PURPOSE_GRADIENT: return Pullback<T, Plain<T>>(kernel, slots, frame).run();
    case JO_PURPOSE_HESSIAN: return Pullback<T, WithTangent<T>>(kernel, slots, frame).run();
    default: return push_forward<T>(kernel, slots, frame);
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
