"""The operations on single values: how C++ spells each, and roughly what it costs."""

from typing import NamedTuple


class Operation(NamedTuple):
    # {0} and on are the arguments, {T} is the result's lane type and {V} the arguments' vector
    # type. An operation with two results sets {out}.
    spelling: str
    cost: int = 1  # In simple vector instructions.
    results: int = 1
    header: str | None = None  # One that few kernels need.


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
_BINARY = {2: "min max", 16: "hypot", 48: "atan2 fmod", 64: "pow", 256: "polygamma zeta"}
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
    # The largest value that any item of a vector has. The result is uniform.
    "largest": Operation("jo::reduce_max({0})", 8),
}
