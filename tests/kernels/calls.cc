// `.cpu` ops and host-only `.each` ops for the tests.
#include <jax_ops/op.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <complex>
#include <thread>

using jo::Acc, jo::Batch, jo::Context, jo::In, jo::Mut, jo::Out;

namespace {

void echo(bool flag, int8_t small, int64_t large, double real, const std::string& text,
          jo::DType type, std::vector<int> ints, jo::List<std::string_view> words,
          std::optional<float> maybe, Batch<Out<float, 1>> out) {
  float bytes = 0, total = 0, letters = 0;
  for (unsigned char byte : text) bytes += byte + 1;
  for (int value : ints) total += value;
  for (std::string_view word : words) letters += word.size();
  const float values[] = {float(flag),     float(small), float(large >> 40),
                          float(1 / real), bytes,        float(type == jo::dtype_of<jo::bfloat16>),
                          total,           letters,      maybe.value_or(-1)};
  std::copy(values, values + 9, out[0].begin());
}

void fail(Context& ctx, Batch<In<float>>, std::string_view how, Batch<Out<float>>) {
  if (how == "text") throw std::runtime_error("it broke");
  if (how == "bytes") throw std::runtime_error("bad \xff\xfe bytes \xc3\xa9");
  if (how == "int") throw 3;
  if (how == "memory") ctx.workspace<char>(int64_t(1) << 60);
  if (how == "negative") ctx.workspace<char>(-1);
  ctx.parallel_for(1000, 1, [](int64_t, int64_t end) { JO_CHECK(end < 1000, "in a range"); });
}

// Counts how often nested ranges reach each index.
void cover(Context& ctx, Batch<In<int32_t>> start, Batch<Out<int32_t, 2>> hits) {
  const auto out = hits[0];
  ctx.parallel_for(out.dim(0), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      int32_t* row = ctx.workspace<int32_t>(out.dim(1));
      std::fill_n(row, out.dim(1), *start[0]);
      ctx.parallel_for(out.dim(1), 3, [&](int64_t from, int64_t to) {
        for (int64_t j = from; j < to; ++j) jo::atomic_add(row + j, 1);
      });
      std::copy_n(row, out.dim(1), out.row(i).begin());
    }
  });
}

// Each item waits until a second thread has joined in, or gives up.
struct Meeting {
  mutable std::atomic<int> inside{0}, most{0};
};
void meet(const Context& ctx, In<float, 1>, Out<int32_t> together) {
  const Meeting& meeting = ctx.state<Meeting>();
  if (++meeting.inside > 1) meeting.most = 2;
  for (int i = 0; i < 5000 && meeting.most < 2; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  --meeting.inside;
  *together = meeting.most == 2;
}

void strides(Batch<In<float, 1>> x, Batch<In<float, 1>> w, Batch<Out<int32_t, 1>> out) {
  for (int64_t i = 0; i < out.count(); ++i) {
    const int last = x.batch_rank() - 1;
    out[i][0] = x.batch_rank();
    out[i][1] = x.batch_stride(last);
    out[i][2] = w.batch_stride(last);
    out[i][3] = x.contiguous() + 2 * w.contiguous();
  }
}

void concat(jo::List<Batch<In<float, jo::any_rank>>> xs, Batch<Out<float, jo::any_rank>> flat,
            jo::Optional<Batch<Out<int32_t>>> count) {
  float* at = flat.data();
  for (const auto& x : xs) at = std::copy(x[0].begin(), x[0].end(), at);
  if (count) *count[0] = xs.size();
}

struct Weigh {
  template <class T>
  void operator()(Batch<In<T, 1>> x, Batch<In<T, 1>>, Batch<Acc<T, 1>> sum) const {
    for (int64_t i = 0; i < x.count(); ++i) {
      jo::for_lanes<T>(x.dim(0), [&](auto j) { sum[i][j] += x[i][j]; });
    }
  }
};

struct Noise {
  template <class T>
  void operator()(Batch<jo::Key> key, int, jo::DType, Batch<Out<T, 1>> y) const {
    for (int64_t i = 0; i < y.count(); ++i) {
      jo::for_lanes<T>(y.dim(0), [&](auto j) { y[i][j] = key[i].template at<T>(j).normal(); });
    }
  }
};

std::atomic<int32_t> made, alive;

struct Tracked {
  int32_t tag;
  std::atomic<bool> held{false};
  explicit Tracked(int32_t tag) : tag(tag) {
    JO_CHECK(tag >= 0, "tag ", tag, " is negative");
    ++made, ++alive;
  }
  ~Tracked() { --alive; }
};

void tagged(Context& ctx, Batch<In<int32_t>> x, int tag, int hold, Batch<Out<int32_t>> y) {
  Tracked& state = ctx.state<Tracked>(tag);
  JO_CHECK(!state.held.exchange(true), "two calls hold one state");
  if (hold) std::this_thread::sleep_for(std::chrono::microseconds(hold));
  for (int64_t i = 0; i < x.count(); ++i) *y[i] = *x[i] + state.tag;
  state.held = false;
}

void two_states(Context& ctx, Batch<Out<int32_t>> y) {
  *y[0] = 10 * ctx.state<std::vector<char>>(3).size() + ctx.state<std::vector<char>>(5).size();
}

void census(Batch<In<int32_t>>, Batch<Out<int32_t>> ever, Batch<Out<int32_t>> now) {
  *ever[0] = made;
  *now[0] = alive;
}

void philox(In<uint32_t, 1> counter, In<uint32_t, 1> key, Out<uint32_t, 1> block) {
  using U = jo::Vec<uint32_t>;
  U c[4] = {counter[0], counter[1], counter[2], counter[3]};
  jo::detail::philox(c, U(key[0]), U(key[1]));
  for (int i = 0; i < 4; ++i) block[i] = c[i][U::size - 1];
}

void median(const Context& ctx, In<float, 1> x, Out<float> y) {
  float* copy = ctx.workspace<float>(x.size());
  std::nth_element(copy, copy + x.size() / 2, std::copy(x.begin(), x.end(), copy));
  *y = copy[x.size() / 2];
}

void standard(In<jo::complex64> x, Out<jo::complex64> y) {
  const std::complex<float> z = *x, same(*x);
  *y = std::conj(z) * *x + std::complex<double>(same);
}

void head(In<float, 1> x, Out<float, 1> y) { std::copy_n(x.begin(), y.size(), y.begin()); }

}  // namespace

JO_LIBRARY(m) {
  m.op("echo(*, flag: bool = False, small: int = 0, large: int = 0, real: float = 1, text: str = "
       "'', "
       "type: dtype = float32, ints: list[int] = [], words: list[str] = [], "
       "maybe: float | None = None) -> float32[9]")
      .cpu(echo);
  m.op("fail(x: float32, *, how: str) -> float32").cpu(fail);
  m.op("cover(start: int32) -> int32[37, 101]").cpu(cover);
  m.op("meet(x: float32[n]) -> int32").each(meet);
  m.op("strides(x: float32[d], w: float32[d]) -> int32[4]").cpu(strides);
  m.op("concat(xs: list[float32[...]]) -> (flat: float32[...], count: int32 | None)")
      .cpu(concat)
      .shape([](jo::Shapes& s) {
        int64_t total = 0;
        for (int64_t k = 0; k < s.count("xs"); ++k) {
          int64_t size = 1;
          for (int64_t dim : s.shape("xs", k)) size *= dim;
          total += size;
        }
        s.add_shape("flat", {total});
        s.set_count("count", s.count("xs") > 1);
      });
  m.op("weigh(x: T[d], w: T[d]) -> like w").cpu<jo::bfloat16, float>(Weigh{});
  m.op("noise(key: Key, *, n: int, T: dtype = float32) -> T[n]").cpu<jo::half, float>(Noise{});
  m.op("tagged(x: int32, *, tag: int, hold: int = 0) -> int32").cpu(tagged);
  m.op("two_states() -> int32").cpu(two_states);
  m.op("census(x: int32) -> (made: int32, alive: int32)").cpu(census);
  m.op("philox(counter: uint32[4], key: uint32[2]) -> uint32[4]").each(philox);
  m.op("standard(x: complex64) -> complex64").each(standard);
  m.op("median(x: T[n]) -> T").each(median);
  m.op("half(x: float32[n]) -> float32[min(n, n // 2 + 1)]").each(head);
  m.op("head(x: float32[n]) -> float32[m]").each(head);
}
