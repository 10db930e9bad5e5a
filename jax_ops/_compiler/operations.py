"""The operations on single values: how C++ spells each, and roughly what it costs."""

import re
from typing import NamedTuple

from jax_ops._compiler import thresholds


class Operation(NamedTuple):
    # {0} and on are the arguments, {T} is the result's lane type and {V} the arguments' vector
    # type. An operation with two results sets {out}.
    spelling: str
    cost: int = 1  # In simple vector instructions.
    results: int = 1
    header: str | None = None  # One that few kernels need.

    @property
    def arity(self) -> int:
        return len(set(re.findall(r"\{\d\}", self.spelling)))


_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
COMPARISONS = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
PREDICATES = COMPARISONS | {"isfinite"}  # They give a bool.
COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "eq", "ne", "min", "max"))
FOLDS = ("add", "mul", "max", "min", "and", "or", "xor")  # What a reduction may combine by.

# The functions of jo:: math, by cost.
_UNARY = {
    1: "abs floor ceil trunc round isfinite",
    4: "sign",
    8: "sqrt",
    16: "rsqrt exp exp2",
    24: "expm1 log log2 log1p sigmoid tanh",
    32: "cbrt sin cos tan asin acos atan sinh cosh erf",
    48: "asinh acosh atanh erfc erfinv",
    96: "lgamma digamma i0e i1e",
}
_BINARY = {16: "hypot", 48: "atan2 fmod", 64: "pow", 256: "polygamma zeta"}
COMPLEX_UNARY = ("exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh")


def _complex(expression: str, cost: int) -> Operation:
    return Operation(f"gen::split({expression}, {{out}})", cost, 2, "jax_ops/complex.h")


_Z, _W = "jo::Complex<{V}>({0}, {1})", "jo::Complex<{V}>({2}, {3})"

OPERATIONS: dict[str, Operation] = {
    **{name: Operation(f"{{0}} {symbol} {{1}}") for name, symbol in _INFIX.items()},
    **{n: Operation(f"jo::{n}({{0}})", c) for c, names in _UNARY.items() for n in names.split()},
    **{
        name: Operation(f"jo::{name}({{0}}, {{1}})", cost)
        for cost, names in _BINARY.items()
        for name in names.split()
    },
    **{f"complex_{name}": _complex(f"jo::{name}({_Z})", 128) for name in COMPLEX_UNARY},
    "complex_div": _complex(f"{_Z} / {_W}", 40),
    "complex_pow": _complex(f"jo::pow({_Z}, {_W})", 256),
    "max": Operation("gen::maximum({0}, {1})", 2),
    "min": Operation("gen::minimum({0}, {1})", 2),
    # The same, where the second is a constant that is neither a zero nor a NaN.
    "at_least": Operation("jo::at_least({0}, {1})"),
    "at_most": Operation("jo::at_most({0}, {1})"),
    # Its result is rounded to its type, and nothing is fused across it.
    "barrier": Operation("{0}", 0),
    "neg": Operation("-{0}"),
    "not": Operation("~{0}"),
    "div": Operation("{0} / {1}", 8),
    "rem": Operation("{0} % {1}", 16),
    "fma": Operation("jo::fma({0}, {1}, {2})"),
    "select": Operation("jo::select({0}, {1}, {2})"),
    "convert": Operation("jo::convert<{T}>({0})", 2),
    "bitcast": Operation("jo::bit_cast<{T}>({0})", 0),
    "shift_right_logical": Operation("gen::shift_right<false>({0}, {1})"),
    "shift_right_arithmetic": Operation("gen::shift_right<true>({0}, {1})"),
    "threefry": Operation("gen::threefry({0}, {1}, {2}, {3}, {out})", 80, 2),
    # A half type's values are held as float32. These give its bits, and take them back.
    "float16_bits": Operation("gen::to_bits<jo::half>({0})"),
    "bfloat16_bits": Operation("gen::to_bits<jo::bfloat16>({0})", 6),
    "float16_from_bits": Operation("gen::from_bits<jo::half>({0})"),
    "bfloat16_from_bits": Operation("gen::from_bits<jo::bfloat16>({0})", 2),
    "round_to_float16": Operation("gen::round_to<jo::half>({0})", 2),
    "round_to_bfloat16": Operation("gen::round_to<jo::bfloat16>({0})", 6),
    # A condition as integers whose lanes are 0 or -1, and back.
    "mask_bits": Operation("gen::mask_bits<{T}>({0})", 0),
    "mask_from_bits": Operation("gen::mask_from_bits({0})", 0),
    # The largest value that any item of a vector has. The result is uniform.
    "largest": Operation("jo::reduce_max({0})", 8),
    # The indices from {0} on, of which those past the first {1} repeat; and a mask of the first
    # {0}.
    "indices": Operation("gen::indices<N>({0}[0], {1}[0])", 2),
    "first_lanes": Operation("gen::first_lanes<Lane, N>({0}[0])", 2),
    # In the lanes where {1} holds, the numbers that follow the largest of {0}. Elsewhere {0}.
    "following": Operation("gen::following({0}, {1})", 12),
    # Whether a condition holds in any lane, and the lanes joined by a fold. These are uniform too.
    "any": Operation("{0}.any()", 2),
    **{f"fold_{name}": Operation(f"gen::fold({{0}}, gen::By_{name}())", 12) for name in FOLDS},
    # The same over the threads of a GPU's block.
    "team_largest": Operation("warp.largest({0})", 20),
    **{f"team_{name}": Operation(f"Team::fold({{0}}, gen::By_{name}())", 60) for name in FOLDS},
}


def call_cost(elements: int) -> int:
    """Of calling an op whose arrays have so many in all."""
    return thresholds.CALL_OF_AN_OP + thresholds.CALLED_ELEMENT * elements
