"""Sparse storage in the schema language."""

import pytest

import jax_ops as jo
from jax_ops._schema import parse


@pytest.mark.parametrize(
    "text",
    [
        "f(a: csr T[m, n], x: T[n]) -> T[m]",
        "f(a: csr[I](c) T[m, n]) -> (b: csr[I](2 * c) T[n, m], da: like a)",
        "f(g: rows[int64] float32[m, 4], *, k: int = 3) -> rows(min(k, m)) float32[m, 4]",
    ],
)
def test_text_is_kept(text):
    assert str(parse(text, sparse=True)) == text


@pytest.mark.parametrize(
    ("text", "capacity"),
    [
        ("f(a: csr(c) T[m, n], b: csr(d) T[m, n]) -> csr T[m, n]", "c + d"),
        ("f(a: rows(c) T[m, n]) -> rows T[m, n]", "c"),
        ("f(a: rows(c) T[m, n]) -> rows T[n, m]", "n"),
    ],
)
def test_default_capacity(text, capacity):
    assert str(parse(text, sparse=True).results[0].dims[0]) == capacity


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("f(a: csr T[n]) -> T", "must have two dimensions"),
        ("f(a: mut csr T[m, n])", "cannot be `mut`"),
        ("f(a: list[csr T[m, n]]) -> T", "cannot be optional or a list"),
        ("f(a: csr[int8] T[m, n]) -> T", "indices must be int32, int64"),
        ("f(a: csr T[m, n]) -> csr T[m, n] = 1", "cannot be saved or filled"),
        ("f(a: T[m, n]) -> csr T[m, n]", "nothing gives the capacity of out"),
        ("f(a: csr T[m, n], a_data: T) -> T", "a_data is used twice"),
    ],
)
def test_bad_schema(text, problem):
    with pytest.raises(jo.SchemaError, match=problem):
        parse(text, sparse=True)


def test_ops_that_would_not_check_the_structure_refuse_it():
    with pytest.raises(jo.SchemaError, match="Declare its parts as dense arrays"):
        parse("f(a: csr T[m, n]) -> T")
