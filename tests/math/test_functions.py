"""Holds each function to the bound that docs/math.md gives for it, against wider arithmetic."""

import ctypes
import ctypes.util
import functools
import itertools
import os
import re
from pathlib import Path

import jax
import mpmath
import numpy as np
import pytest
import scipy.special

SAMPLES = int(os.environ.get("JO_MATH_SAMPLES", 1 << 13))
ROWS = re.findall(
    r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|",
    (Path(__file__).parents[2] / "docs/math.md").read_text(),
    re.MULTILINE,
)
BOUNDS = {
    name: {np.float32: float(single), np.float64: float(double)}
    for names, single, double in ROWS
    for name in re.findall(r"`(\w+)`", names)
}
BINARY = {"min", "max", "copysign", "hypot", "pow", "atan2", "fmod"}


class LongDouble(ctypes.c_longdouble):
    """As a subclass, ctypes does not round it to a Python float."""


def from_libm(name):
    f = ctypes.CDLL(ctypes.util.find_library("m"))[name + "l"]
    f.argtypes, f.restype = [ctypes.c_longdouble], LongDouble

    def apply(x):
        if x.dtype == np.float64:
            return getattr(scipy.special, name)(x)
        return np.frombuffer(b"".join(bytes(f(v)) for v in x.astype(float).tolist()), x.dtype)

    return apply


erf, erfc = from_libm("erf"), from_libm("erfc")


def erfinv(x):
    """SciPy's value, improved by a Newton step."""
    a = abs(x)
    y = scipy.special.erfinv(a.astype(float)).astype(x.dtype)
    step = np.where(a < 0.5, erf(y) - a, (1 - a) - erfc(y)) * np.exp(y * y) * np.sqrt(np.pi) / 2
    return np.copysign(np.where(a < 1, y - step, y), x)


REFERENCES = {
    "erf": erf,
    "erfc": erfc,
    "erfinv": erfinv,
    "exp_nonpositive": np.exp,
    "max": np.maximum,
    "min": np.minimum,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
}


def hurwitz(s, q):
    """The sum, and its largest term."""
    if q > 0:
        # mpmath's error is absolute, so a small result needs more digits.
        with mpmath.workdps(30 + max(0, int(s * mpmath.log10(q)))):
            return mpmath.zeta(s, q), 0
    terms = [(q + k) ** -s for k in range(int(-q) + 2)]
    return sum(terms) + mpmath.zeta(s, q + len(terms)), max(map(abs, terms))


def polygamma(n, x):
    return [(-1) ** (n + 1) * mpmath.factorial(n) * part for part in hurwitz(n + 1, x)]


def lgamma(x):
    return mpmath.loggamma(x).real, max(1, mpmath.loggamma(1 - x)) if x < 0 else 0


def digamma(x):
    return mpmath.digamma(x), max(1, mpmath.digamma(1 - x)) if x < 0 else 0


# The exact value and the largest term that cancels in it, and XLA's function.
SPECIAL = {
    "lgamma": (lgamma, jax.lax.lgamma),
    "digamma": (digamma, jax.lax.digamma),
    "polygamma": (polygamma, jax.lax.polygamma),
    "zeta": (hurwitz, jax.lax.zeta),
    "i0e": (lambda x: (mpmath.besseli(0, x) * mpmath.exp(-abs(x)), 0), jax.lax.bessel_i0e),
    "i1e": (lambda x: (mpmath.besseli(1, x) * mpmath.exp(-abs(x)), 0), jax.lax.bessel_i1e),
}


def special_values(dtype):
    info = np.finfo(dtype)
    edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 4, info.tiny, info.smallest_subnormal, info.max, np.inf]
    edges += [np.log(info.max), np.log(info.tiny), np.log(info.max) + np.log(2), info.maxexp]
    edges += [1 / info.eps, 2 / info.eps, np.pi / 2, np.pi, 2**16, 2**20, np.nan]
    x = np.array(edges, dtype)
    x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
    return np.concatenate([x, -x])


def random_values(rng, dtype):
    n, info = SAMPLES // 8, np.finfo(dtype)
    parts = [
        2 ** rng.uniform(info.minexp - info.nmant, info.maxexp, n),
        2 ** rng.uniform(-30, 22, n),
        1 + rng.choice([-1, 1], n) * 2 ** rng.uniform(-info.nmant - 1, 0, n),
        np.floor(2 ** rng.uniform(0, 20, n)) * (np.pi / 2),
        *(rng.uniform(0, high, n) for high in [1, 3, info.maxexp**0.5, info.maxexp * 1.2]),
    ]
    return (np.concatenate(parts) * rng.choice([-1, 1], 8 * n)).astype(dtype)


@functools.cache
@np.errstate(all="ignore")
def case(name, dtype):
    """The arguments, and the result in a wider type."""
    rng, special = np.random.default_rng(0), special_values(dtype)
    args = [random_values(rng, dtype)]
    if name in BINARY:
        x, y = args[0], rng.permutation(random_values(rng, dtype))
        if name == "pow":  # Most random pairs overflow or are NaN.
            x[1::2] = abs(x[1::2])
            y[1::2] = rng.uniform(-1, 1, SAMPLES // 2) * np.finfo(dtype).maxexp / np.log2(x[1::2])
            y[::4] = np.rint(y[::4])
        args, special = [x, y], np.array(list(itertools.product(special, special))).T
    args = np.hstack([np.atleast_2d(special), args])
    args = np.pad(args, [(0, 0), (0, -args.shape[1] % 64)], constant_values=1)
    if name == "exp_nonpositive":
        args = -abs(args)
    wide = np.float64 if dtype is np.float32 else np.longdouble
    return args, (REFERENCES.get(name) or getattr(np, name))(*args.astype(wide)).astype(wide)


@np.errstate(all="ignore")
def ulp_errors(got, exact):
    """Infinite where a NaN or an infinity is wrong."""
    info, rounded = np.finfo(got.dtype), exact.astype(got.dtype)
    exponent = np.maximum(np.frexp(np.maximum(abs(exact), info.tiny))[1] - 1, info.minexp)
    error = abs(got - exact) / np.ldexp(exact.dtype.type(1), exponent - info.nmant)
    same = (got == rounded) | (np.isnan(got) & np.isnan(exact))
    return np.where(np.isfinite(rounded) & np.isfinite(got), error, np.where(same, 0, np.inf))


def test_every_function_has_a_bound():
    source = (Path(__file__).parents[2] / "xla_ffi/include/jax_ops/math.h").read_text()
    assert set(re.findall(r"^JO_(?:UNARY|BINARY|PREDICATE)\((\w+)", source, re.M)) == set(BOUNDS)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [name for name in BOUNDS if name not in SPECIAL])
def test_error_is_within_the_documented_bound(functions, name, dtype):
    if dtype is np.float64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("the reference needs a long double wider than double")
    args, exact = case(name, dtype)
    tiny = np.finfo(dtype).tiny
    for flush in [False, True]:
        got = functions(name, *args, flush=flush)
        error = ulp_errors(got, exact)
        if name not in ["min", "max"]:
            error[(exact == 0) & (np.signbit(got) != np.signbit(exact))] = np.inf
        if flush or name in ["sigmoid", "exp_nonpositive"]:
            error[(exact != 0) & (abs(exact) < tiny) & (got == 0)] = 0
        if flush:
            error[((args != 0) & (abs(args) < tiny)).any(axis=0)] = 0
        i = error.argmax()
        assert error[i] <= BOUNDS[name][dtype], (
            f"{name}{tuple(args[:, i].tolist())} = {got[i]}, not {exact[i]} ({flush=})"
        )


@functools.cache
@mpmath.workdps(30)
def special_case(name, dtype):
    """The arguments, and the exact results, and the unit in which each error is measured."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    if name in ["polygamma", "zeta"]:
        n = SAMPLES // 128
        x = np.hstack([2 ** rng.uniform(-4, 4, n), rng.uniform(-20, 0, n)])
        first = np.hstack([rng.integers(1, 20, n), rng.integers(1, 8, n)]) + (name == "zeta") * 1.0
        if name == "zeta":
            first[:n], x[: n // 2] = 1 + 2 ** rng.uniform(-20, 4, n), 2 ** rng.uniform(0, 7, n // 2)
        args = np.array([first, x], dtype)
    else:
        n = SAMPLES // 64
        roots = rng.choice([1, 1.4616321449683622, 2], n)
        parts = [
            2 ** rng.uniform(info.minexp + 2, info.maxexp - 12, n),
            roots + rng.choice([-1, 1], n) * 2 ** rng.uniform(-info.nmant, -1, n),
            -(2 ** rng.uniform(-30, 10, n)),
            *(high * rng.random(n) for high in [-12, 4, 10, 100]),
        ]
        args = np.array([np.hstack(parts)], dtype)
    if not name.startswith("i"):
        args[-1, (args[-1] <= 0) & (args[-1] % 1 == 0)] = 0.5  # Poles have a test of their own.
    exact, terms = zip(*(SPECIAL[name][0](*map(mpmath.mpf, row)) for row in args.T.tolist()))
    sizes = np.array([max(abs(y), abs(term)) for y, term in zip(exact, terms)], float)
    return args, exact, np.spacing(np.minimum(sizes, info.max / 2).astype(dtype)).astype(float)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SPECIAL)
def test_special_function_is_within_the_documented_bound(functions, name, dtype):
    args, exact, units = special_case(name, dtype)
    got = functions(name, *args).tolist()
    error = np.array([abs(a - b) / unit for a, b, unit in zip(got, exact, units)], float)
    error[np.isinf(got) & (abs(np.array(exact, float)) > np.finfo(dtype).max)] = 0
    i = error.argmax()
    assert error[i] <= BOUNDS[name][dtype], f"{name}{args[:, i]} = {got[i]}, not {exact[i]}"


@pytest.mark.parametrize("name", SPECIAL)
def test_special_function_has_the_edges_of_xla(functions, name):
    x = np.float32([0, -0.0, -1, -2, -1e30, np.inf, -np.inf, np.nan, -0.25, 0.25, 3])
    first = np.float32([-1, 0, 0.5, 1, 2, 2.5, 3, np.inf, np.nan])
    grid = np.meshgrid(first, x) if name in ["polygamma", "zeta"] else [x]
    args = [np.resize(arg, 128) for arg in grid]
    expected = np.array(SPECIAL[name][1](*args))
    # JAX 0.10 has NaN for these limits.
    order, at = args if len(args) == 2 else (np.zeros(128), *args)
    if name in ["digamma", "polygamma"]:
        poles = (order == 0) & (at == 0)
        expected[poles] = np.copysign(np.inf, -at[poles])
    if name in ["polygamma", "zeta"]:
        orders = [1, 2, 3] if name == "polygamma" else [2, 2.5, 3]
        expected[np.isin(order, orders) & (at == np.inf)] = 0
    for dtype in [np.float32, np.float64]:
        got = functions(name, *(arg.astype(dtype) for arg in args), flush=True)
        np.testing.assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_anchors_are_exact(functions, dtype):
    anchors = {
        "exp": {0: 1, -np.inf: 0},
        "exp2": {-3: 0.125, 10: 1024},
        "expm1": {-np.inf: -1},
        "log": {1: 0},
        "log2": {8: 3, 0.25: -2},
        "log10": {10: 1, 100: 2, 1000: 3},
        "cbrt": {27: 3, -8: -2},
        "cos": {0: 1},
        "cosh": {0: 1},
        "tanh": {30: 1, -np.inf: -1},
        "erf": {7: 1, -np.inf: -1},
        "erfc": {0: 1, np.inf: 0, -np.inf: 2},
        "lgamma": {1: 0, 2: 0},
        "i0e": {0: 1},
        "sigmoid": {0: 0.5, np.inf: 1, -np.inf: 0},
    }
    for name, values in anchors.items():
        got = functions(name, np.resize(np.array(list(values), dtype), 64))
        assert got[: len(values)].tolist() == list(values.values()), name
