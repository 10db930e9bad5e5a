import random

import pytest

import jax_ops as jo
from jax_ops._schema import parse, parse_size

CANONICAL = [
    "f(x: T) -> T",
    "f(x: T[d], w: T[d], *, eps: float = 1e-06) -> (y: T[d], rstd: saved compute[T])",
    "f(x: T[n]) -> complex[T][n // 2 + 1]",
    "f(a: T[m, n]) -> (int32[min(m, n)], real[T][(m + 1) * (n - 1), m - (n - 1)])",
    "f(xs: list[T[...]], b: U[2] | None = None) -> (dxs: like xs, db: like b)",
    "f(p: mut T, key: Key) -> ()",
    "f(x: T[n]) -> (keep: int32[n] = -1, best: T = -inf, extra: bool | None)",
    "f(*, n: int, to: dtype = bfloat16, s: list[str] | None = ['a\\'\"', '\\xe9']) -> to[n]",
]


@pytest.mark.parametrize("text", CANONICAL)
def test_canonical_text_round_trips(text):
    assert str(parse(text)) == text


def test_spacing_and_spelling_do_not_change_the_canonical_text():
    text = "f ( x:T[ n ] ,\r\n *, on : bool=true, k:float=2, )->(T[(n)])"
    assert str(parse(text)) == "f(x: T[n], *, on: bool = True, k: float = 2.0) -> T[n]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected the op's name"),
        ("f(x T) -> T", "expected ':'"),
        ("f(Tensor x) -> Tensor", "as in `x: T"),
        ("f(x: Tensor) -> Tensor", "An array is written"),
        ("f(x: Float32[n]) -> T", "is written float32"),
        ("f(x: Optional[T[n]]) -> T", "An optional array"),
        ("f(x: T[n]?) -> T", "An optional array"),
        ("f(x: T[..., n]) -> T", "name only the last"),
        ("f(x: T[n]) -> T[n / 2]", "divide with `//`"),
        ("f(x: T) -> tuple[T, T]", "Several results"),
        ("f(x: T) -> T T", "expected the end"),
        ("f(x: T, eps: float) -> T", "attributes follow `\\*`"),
        ("f(*, x: T) -> int32", "arrays come before"),
        ("f(x: T, x: T) -> T", "x is used twice"),
        ("f(x: T) -> U", "no argument or dtype attribute gives U"),
        ("f(x: flaot32) -> int32", "unknown dtype flaot32"),
        ("f(x: T) -> like y", "the name of an array argument"),
        ("f(x: T) -> (a: T, T)", "name all the results"),
        ("f(x: T)", "yields nothing"),
        ("f(x: T | None = None, y: T) -> T", "y has no default"),
        ("f(x: T, *, n: int = 1.5) -> T", "n must be int"),
        ("f(x: T, *, n: float) -> T[n]", "must be an int"),
        ("f(x: T) -> uint8 = -1", "cannot hold -1"),
        ("f(lambda: T) -> T", "a Python name"),
        ("f(x: T, *, s: str = __import__) -> T", "expected a value"),
        (f"f(x: T[{'n, ' * 13}]) -> T", "more than 12 core"),
        (f"f({''.join(f'x{k}: T, ' for k in range(64))}) -> T", "at most 64"),
        (f"f(x: T[{'(' * 1000}n{')' * 1000}]) -> T", "at most 64 terms"),
        ("f(x: T) -> T" + " " * 5000, "the limit is 4096"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_schema_says_what_is_wrong(text, message):
    with pytest.raises(jo.SchemaError, match=message):
        parse(text)


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_a_mutated_schema_round_trips_or_raises_schema_error():
    rng, parsed = random.Random(0), 0
    pieces = [
        *"()[],:*=|-+'\"\\.é\0 09T",
        "->",
        "//",
        "...",
        "like",
        "None",
        "mut",
        "list",
        "1e999",
    ]
    for _ in range(5000):
        text = rng.choice(CANONICAL)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", rng.choice(pieces)]) + text[at + rng.randint(0, 2) :]
        try:
            schema = parse(text)
        except jo.SchemaError:
            continue
        parsed += 1
        assert parse(str(schema)) == schema
    assert parsed > 300


def test_sizes_evaluate_as_python_does():
    rng = random.Random(0)

    def expression(depth):
        if not depth:
            return rng.choice(["m", "n", "3"])
        a, b = expression(depth - 1), expression(rng.randrange(depth))
        return rng.choice(
            [f"{a} + {b}", f"{a} - ({b})", f"({a}) * {b}", f"{a} // 2", f"max({a}, {b})"]
        )

    for _ in range(300):
        text, sizes = expression(4), {"m": 17, "n": 5}
        assert parse_size(str(parse_size(text))).evaluate(sizes) == eval(text, dict(sizes))
