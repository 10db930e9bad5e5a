"""What newcomers write: it works as it reads, or the error is short and gives the fix."""

import shutil

import numpy as np
import pytest
from support import inline

import jax_ops as jo

COORDINATES = """
void scan(jo::In<float, 2> a, jo::Out<float, 2> h, jo::Acc<float, 2> both) {
  for (int64_t t = 0; t < a.dim(0); ++t) {
    jo::for_lanes<float>(a.dim(1), [&](auto i) {
      h(t, i) = a(t, i);
      auto copy = +h(t, i);
      copy *= 2;
      if (t) h(t, i) += copy * h[t * a.dim(1) + i - a.dim(1)];
      both(t, i) += copy;
      both.row(t)[i] += h(t, i);
    });
  }
}
JO_LIBRARY(m) { m.op("scan(a: T[t, d]) -> (h: T[t, d], both: like a)").each(scan); }
"""

SLIPS = """
struct Slips {
  template <class T>
  JO_FN void operator()(jo::In<T, 2> x, jo::Out<T, 2> y, jo::Acc<T, 2> dx) const {
    jo::for_lanes<T>(x.size(), [&](auto i) { auto v = y[i]; v *= 2; });
    jo::for_lanes<T>(x.dim(0), [&](auto i) { y[0] = jo::reduce_sum(x(i, 0) + y[i]); });
    dx(0, 0) = 1;
    y[0][1] = 1;
  }
};
JO_LIBRARY(m) {
  m.op("f(x: T[m, n]) -> (y: T[m, n], dx: like x)").each(Slips{});
  m.op("g() -> float32").each([](jo::Out<float>) mutable {});
  m.op("h() -> float32").each([](jo::Out<float>&) {});
}
"""


def test_the_last_coordinate_may_be_a_vector_of_positions():
    a = np.random.default_rng(0).random((4, 19), np.float32)
    expected = a.copy()
    for t in range(1, 4):
        expected[t] += 2 * a[t] * expected[t - 1]
    h, both = inline(COORDINATES).scan(a)
    np.testing.assert_allclose(h, expected, rtol=1e-5)
    np.testing.assert_allclose(both, 2 * a + expected, rtol=1e-5)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_each_slip_is_reported_once_at_the_users_line(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(jo.BuildError) as caught:
        inline(SLIPS)
    message = str(caught.value)
    errors = [line for line in message.splitlines() if " error: " in line]
    for words in ("v = +y[i]", "last one", "+= and -=", "subscripted", "be const", "by value"):
        assert sum(words in line for line in errors) == 1
    assert all(f"inline.cc:{line}:" in message for line in (6, 7, 8, 9))
    assert len(message) < 6000 and "EachImpl" not in message


def test_verbose_keeps_all_that_the_compiler_said():
    source = "template <class T> int f(T x) { return *x; }\nint a = f(1), b = f(1.0);"
    for verbose, count in ((False, 1), (True, 2)):
        with pytest.raises(jo.BuildError) as caught:
            jo.load_inline(source, verbose=verbose)
        assert str(caught.value).count(" error: ") == count
