"""Writes xla_ffi/include/jax_ops/math/polynomials.h. Needs mpmath, NumPy and clang-format.

Each polynomial minimises the largest weighted error on a grid. Coefficients are rounded one at a
time, lowest order first, and the rest are fitted again where that makes up for it.
"""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

HEADER = Path(__file__).parents[1] / "xla_ffi/include/jax_ops/math/polynomials.h"
mp.mp.dps = 60
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)


class Fit(NamedTuple):
    """`target(x)` is the value at x, and the factor by which an error in it reaches the result."""

    name: str
    meaning: str
    target: Callable[[Any], tuple[Any, Any]]
    single: tuple[float, float, int] | None  # Interval and degree for float.
    double: tuple[float, float, int] | None


def odd(f: Callable) -> Callable:
    """f(s) = s + s z P(z), where z = s^2."""
    return lambda z: ((f(s := mp.sqrt(z)) - s) / (s * z), s * z / f(s))


def relative(f: Callable) -> Callable:
    return lambda x: (y := f(x), 1 / y)


def erfinv(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def erfc(t: Any) -> tuple[Any, Any]:
    a = 3 * (1 + t) / (1 - t)
    y = (1 + 2 * a) * mp.exp(a * a) * mp.erfc(a)
    return y - 1, 1 / y


def erf_tail(t: Any) -> tuple[Any, Any]:
    p = mp.root(mp.erfc(t + 1), 4)
    return p, 4 * p**3 + 1e-5


def atanh_from(order: int) -> Callable:
    """2 atanh(s) = its series below s^order + s^order P(s^2)."""

    def target(z: Any) -> tuple[Any, Any]:
        s = mp.sqrt(z)
        head = sum(s**k / k for k in range(1, order, 2))
        return 2 * (mp.atanh(s) - head) / s**order, s ** (order - 1) / 2

    return target


def lgamma(t: Any) -> Any:
    return mp.loggamma(t + 2) / (t * (t + 1))


def stirling(z: Any) -> tuple[Any, Any]:
    x = 1 / mp.sqrt(z)
    y = mp.loggamma(x)
    return x * (y - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2), 1 / (x * y)


def digamma(t: Any) -> Any:
    return (t + 2) * mp.digamma(t + 2) / (t + 2 - DIGAMMA_ROOT)


def digamma_far(z: Any) -> tuple[Any, Any]:
    x = 1 / mp.sqrt(z)
    y = mp.digamma(x)
    return (mp.log(x) - 1 / (2 * x) - y) / z, z / y


def bessel(order: int) -> Callable:
    def target(z: Any) -> tuple[Any, Any]:
        y = mp.besseli(order, mp.sqrt(z)) / mp.sqrt(z) ** order
        return (y - 0.5**order) / z, z / y

    return target


def bessel_far(order: int) -> Callable:
    return relative(lambda t: mp.besseli(order, a := 16 / (t + 1)) * mp.exp(-a) * mp.sqrt(a))


# fmt: off
FITS = [
    Fit("exp", "expm1(x) = x + x^2 P(x)", lambda x: ((mp.expm1(x) - x) / x**2, x**2 / mp.expm1(x)),
        (-0.3467, 0.3467, 4), (-0.3467, 0.3467, 9)),
    Fit("exp2", "2^x = 1 + x P(x)", lambda x: ((2**x - 1) / x, x / 2**x),
        (-0.5, 0.5, 5), (-0.5, 0.5, 10)),
    Fit("log", "log1p(x) = x + x^2 P(x)", lambda x: ((mp.log1p(x) - x) / x**2, x**2 / mp.log1p(x)),
        (-0.293, 0.4143, 7), None),
    Fit("atanh", "2 atanh(s) = 2 s + s^3 P(s^2)", atanh_from(3), None, (0, 0.02944, 6)),
    Fit("pow", "2 atanh(s) = 2 s + 2 s^3 / 3 + s^5 P(s^2)", atanh_from(5), None, (0, 0.02944, 6)),
    Fit("sin", "sin(s) = s + s^3 P(s^2)", odd(mp.sin), (0, 0.63, 2), (0, 0.617, 5)),
    Fit("cos", "cos(s) = 1 + s^2 P(s^2)", lambda z: (((c := mp.cos(mp.sqrt(z))) - 1) / z, z / c),
        (0, 0.63, 3), (0, 0.617, 6)),
    Fit("asin", "asin(s) = s + s^3 P(s^2)", odd(mp.asin), (0, 0.25, 4), (0, 0.25, 11)),
    Fit("atan", "atan(s) = s + s^3 P(s^2)", odd(mp.atan), (0, 1, 7), (0, 1, 19)),
    Fit("sinh", "sinh(s) = s + s^3 P(s^2)", odd(mp.sinh), (0, 1, 2), (0, 1, 6)),
    Fit("erf", "erf(s) = s + s P(s^2)",
        lambda z: (mp.erf(s := mp.sqrt(z)) / s - 1, s / mp.erf(s)), (0, 1, 5), (0, 1, 11)),
    Fit("erf_tail", "erfc(1 + x) = P(x)^4", erf_tail, (0, 3, 7), None),
    Fit("erfc", "(1 + 2 a) exp(a^2) erfc(a) = 1 + P((a - 3) / (a + 3))", erfc,
        (-1, 0.546, 10), (-1, 0.803, 24)),
    Fit("erfinv", "erfinv(x) = x P(w - 3.125), where w = -log(1 - x^2)",
        relative(lambda t: erfinv(t + 3.125)), (-3.125, 3.125, 10), (-3.125, 3.125, 24)),
    Fit("erfinv_tail", "erfinv(x) = x P(sqrt(w) - 3.25)",
        relative(lambda t: erfinv((t + 3.25) ** 2)), (-0.75, 0.75, 7), (-0.75, 0.75, 19)),
    Fit("erfinv_far", "erfinv(x) = x P(sqrt(w) - 5)",
        relative(lambda t: erfinv((t + 5) ** 2)), None, (-1, 1.01, 17)),
    Fit("sin_pi", "sin(pi s) / pi = s + s^3 P(s^2)", odd(lambda s: mp.sinpi(s) / mp.pi),
        (0, 0.25, 3), (0, 0.25, 7)),
    Fit("lgamma", "lgamma(2 + x) = x (x + 1) P(x)", relative(lgamma), (-1, 1, 11), (-1, 1, 26)),
    Fit("stirling", "lgamma(a) = (a - 1/2) log(a) - a + log(2 pi) / 2 + P(1 / a^2) / a", stirling,
        (0, 0.1112, 2), (0, 0.1112, 10)),
    Fit("digamma", "digamma(a) = (a - its root) P(a - 2) / a", relative(digamma),
        (-1, 1, 9), (-1, 1, 21)),
    Fit("digamma_far", "digamma(a) = log(a) - 1 / (2 a) - P(1 / a^2) / a^2", digamma_far,
        (0, 0.1112, 2), (0, 0.1112, 10)),
    Fit("i0", "I0(s) = 1 + s^2 P(s^2)", bessel(0), (0, 64, 8), (0, 64, 14)),
    Fit("i1", "I1(s) = s / 2 + s^3 P(s^2)", bessel(1), (0, 64, 8), (0, 64, 14)),
    Fit("i0_far", "I0(a) = exp(a) P(16 / a - 1) / sqrt(a)", bessel_far(0), (-1, 1, 5), (-1, 1, 22)),
    Fit("i1_far", "I1(a) = exp(a) P(16 / a - 1) / sqrt(a)", bessel_far(1), (-1, 1, 5), (-1, 1, 22)),
]
# fmt: on


def minimax(basis: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Lawson's iteration: least squares, with more weight each round where the error is large."""
    scale = np.abs(basis).max(axis=0)
    q, r = np.linalg.qr(basis / scale)
    weight = np.ones(len(y))
    tries = [np.zeros(len(scale))]
    for _ in range(60):
        tries.append(c := np.linalg.lstsq(q * weight[:, None] ** 0.5, y * weight**0.5)[0])
        weight *= np.abs(q @ c - y) + 1e-300
        weight /= weight.sum()
    return np.linalg.solve(r, min(tries, key=lambda c: np.abs(q @ c - y).max())) / scale


def horner(fit: Fit, dtype: type, low: float, high: float, degree: int) -> str:
    grid = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(200) + 0.5) / 200)
    xs = np.array([mp.mpf(x) for x in grid])
    ys, weights = np.array([fit.target(x) for x in xs]).T
    basis = xs[:, None] ** np.arange(degree + 1) * weights[:, None]
    c = np.array([mp.mpf(0)] * (degree + 1))
    # The residual is exact, so repeated solves in float64 reach far below its precision.
    for first in [0, 0, *range(degree + 1)]:
        c[:first] = [mp.mpf(float(dtype(v))) for v in c[:first]]
        residual = ys * weights - basis @ c
        c[first:] += minimax(basis[:, first:].astype(float), residual.astype(float))
    c[-1] = mp.mpf(float(dtype(c[-1])))
    error = float(max(abs(ys * weights - basis @ c)))
    terms = ", ".join(str(dtype(v)) + "f" * (dtype is np.float32) for v in c[::-1])
    return f"// On [{low}, {high}], with an error of {error:.1e}.\nreturn horner(x, {terms});"


def function(fit: Fit) -> str:
    single = fit.single and horner(fit, np.float32, *fit.single)
    double = fit.double and horner(fit, np.float64, *fit.double)
    if single and double:
        scalar, parameters = "T", "class T, int N"
        body = f"if constexpr (sizeof(T) == 4) {{\n{single}\n}} else {{\n{double}\n}}"
    else:
        scalar, parameters, body = "float" if single else "double", "int N", f"{single or double}"
    vec = f"Vec<{scalar}, N>"
    signature = f"template <{parameters}>\nJO_FN {vec} {fit.name}_poly(const {vec}& x)"
    return f"// {fit.meaning}\n{signature} {{\n{body}\n}}\n"


if __name__ == "__main__":
    HEADER.write_text(
        "// Written by tools/fit_polynomials.py. Errors are relative to the function's result.\n"
        '#pragma once\n\n#include "jax_ops/math/basic.h"\n\nnamespace jo::detail::math {\n\n'
        + "\n".join(map(function, FITS))
        + "\n}  // namespace jo::detail::math\n"
    )
    subprocess.run(["clang-format", "-i", HEADER], check=True)
