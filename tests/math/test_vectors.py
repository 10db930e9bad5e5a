"""Vec's operations against NumPy, XLA's integer rules and ml_dtypes."""

import functools
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from jax import device_put, enable_x64, lax
from ml_dtypes import bfloat16

SOURCE = (Path(__file__).parent / "vectors.cc").read_text()
SHAPES = [(dtype, int(n)) for dtype, n in re.findall(r'CASE\("(\w+)", \w+, (\d+)\)', SOURCE)]
FLOAT16_SHAPES = list(itertools.product([np.float16, bfloat16], [1, 4, 16]))


def assert_same(got, expected, label=""):
    """Equal, with NaN equal to NaN and -0 unlike 0."""
    with np.errstate(all="ignore"):
        if got.dtype.itemsize == 2:
            got, expected = got.astype(float), expected.astype(float)
    np.testing.assert_array_equal(got, expected, label)
    zero = expected == 0
    np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(expected[zero]), label)


def operands(dtype):
    rng = np.random.default_rng(0)
    if "float" in dtype:
        edges = [
            0,
            -0.0,
            1,
            -1,
            2.5,
            2.0**31,
            -(2.0**31),
            2.0**63,
            2.0**64,
            np.inf,
            -np.inf,
            np.nan,
        ]
        random = (100 * rng.normal(size=(2, 512))).astype(dtype)
    else:
        info = np.iinfo(dtype)
        edges = [0, 1, 2, info.bits - 1, info.bits, info.min, info.max, -1 if info.min else 5]
        random = rng.integers(info.min, info.max, (2, 512), dtype)
        random[1, ::3] %= 70
    pairs = np.array(list(itertools.product(edges, edges)), dtype).T
    random[:, : pairs.shape[1]] = pairs
    return random


@functools.cache
@np.errstate(all="ignore")
def expected_results(dtype, n):
    a, b = operands(dtype).reshape(2, -1, n)
    zipped, joined = np.stack([a, b], axis=2).reshape(-1, 2 * n), np.hstack([a, b])
    with enable_x64():
        results = {
            "+": a + b,
            "-": a - b,
            "*": a * b,
            "/": lax.div(a, b),
            "negate": -a,
            "+=": a + 3,
            "<": a < b,
            "<=": a <= b,
            "==": a == b,
            "logic": ((a > 0) & ~(b >= 1)) ^ (a != b),
            "select": np.where(a > b, a, 7),
            "min": np.minimum(a, b),
            "max": np.maximum(a, b),
            "abs": abs(a),
            "sign": lax.sign(a),
            "clamp": np.clip(a, 2, 9),
            "reduce_max": a.max(axis=1, keepdims=True),
            "reduce_min": a.min(axis=1, keepdims=True),
            "reduce_sum": n * (n + 1) // 2,
            "any": (a == b).any(axis=1, keepdims=True),
            "all": (a != b).all(axis=1, keepdims=True),
            "lane": a[:, -1:],
            "iota": np.arange(n),
            "interleave lo": zipped[:, :n],
            "interleave hi": zipped[:, n:],
            "even": joined[:, ::2],
            "odd": joined[:, 1::2],
        }
        if "float" in dtype:
            results |= {"literal": 0.1 * a, "-0": -0.0, "fma": a * 0.5 + b}
        else:
            right = lax.shift_right_logical if "u" in dtype else lax.shift_right_arithmetic
            results |= {"%": lax.rem(a, b), "&": a & b, "|": a | b, "^": a ^ b, "~": ~a}
            results |= {"<<": lax.shift_left(a, b), ">>": right(a, b), "<< 3": a << 3}
            results |= {">> 3": a >> 3, "<< 64": 0, ">> 64": np.where(a < 0, -1, 0)}
    if dtype == "uint32":
        results |= {"mul_wide hi": a.astype(np.uint64) * b >> 32, "mul_wide lo": a * b}
    return {k: np.broadcast_to(np.asarray(v), a.shape).astype(dtype) for k, v in results.items()}


@pytest.mark.parametrize(("dtype", "n"), SHAPES)
def test_operators(vectors, dtype, n):
    a, b = operands(dtype)
    expected = expected_results(dtype, n)
    got = vectors("operators", a, b, lanes=n, shape=(a.size // n, len(expected), n))
    for i, (name, value) in enumerate(expected.items()):
        if "min" in name or "max" in name:  # Either zero may win.
            assert_same(got[:, i] + 0, value + 0, name)
        else:
            assert_same(got[:, i], value, name)


@pytest.mark.parametrize(("dtype", "n"), SHAPES + FLOAT16_SHAPES)
def test_partial_access_stays_within_n(vectors, dtype, n):
    a = np.arange(1, n + 1).astype(dtype)
    lane_type = dtype if (dtype, n) in SHAPES else np.float32
    got = vectors("partial", a, lanes=n, shape=(n + 3, 2, n), dtype=lane_type)
    inside = np.arange(n) < np.arange(-1, n + 2)[:, None]
    np.testing.assert_array_equal(got[:, 0], np.where(inside, np.arange(1, n + 1), 99))
    np.testing.assert_array_equal(got[:, 1], np.where(inside, np.arange(2, n + 2), 0))


@pytest.mark.parametrize(("dtype", "n"), SHAPES)
def test_convert_agrees_with_xla(vectors, dtype, n):
    a = operands(dtype)[0]
    for to in ["float32", "float64", *["int32", "uint64"] * ("float" in dtype)]:
        with enable_x64():
            expected = np.asarray(lax.convert_element_type(device_put(a), to))
        assert_same(vectors(f"to {to}", a, lanes=n, dtype=to), expected, to)


@pytest.mark.parametrize(("dtype", "n"), FLOAT16_SHAPES)
@np.errstate(all="ignore")
def test_every_16_bit_value_and_rounding_boundary(vectors, dtype, n):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    exact = values.astype(np.float32)
    ties = exact / 2 + np.roll(exact, 1) / 2
    ties[~np.isfinite(ties)] = 65520 if dtype is np.float16 else float.fromhex("0x1.ffp127")
    bits = [
        x.view(np.uint32) + np.uint32(step) for x in [exact, ties] for step in [0, 1, 2**32 - 1]
    ]
    floats = np.concatenate(bits).view(np.float32)
    for flush in [False, True]:
        assert_same(vectors("widen", values, lanes=n, dtype=np.float32, flush=flush), exact)
        got = vectors(f"to {values.dtype.name}", floats, lanes=n, dtype=dtype, flush=flush)
        nan = np.isnan(floats)
        assert np.isnan(got[nan]).all()
        assert np.array_equal(got[~nan].view(np.uint16), floats[~nan].astype(dtype).view(np.uint16))
