"""Where opcheck's inputs come from, and what it makes of right ops that are awkward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

import jax_ops as jo
from jax_ops.testing import OpCheckError, opcheck
from jax_ops.testing._command import check_file


def test_inputs_are_made_for_every_form_of_the_schema():
    @jo.op(
        "f(p: mut float32[n], xs: list[float32[2 * n]], i: int32, key: Key,"
        " b: float32[k] | None = None, *, k: int) -> (found: int32[n] = -1, db: like b)"
    )
    def f(p, xs, i, rng, b, *, k):
        p += xs[1][::2] + rng.random()
        return np.flatnonzero(xs[0][::2] > i), b

    report = opcheck(f)
    assert {"bounds", "sizes", "vmap", "sharding"} <= set(report.passed)
    assert "no reverse-mode derivative" in report.skipped["vjp"]
    assert not report.refused


def cholesky():
    op = jo.op("cholesky(a: T[n, n], *, form: str) -> T[n, n]", dtypes=["float32"])(
        lambda a, form: np.linalg.cholesky((a + a.T) / 2)
    )
    op.def_reference(lambda a, form: jnp.linalg.cholesky(a))
    return op


def test_an_op_that_refuses_made_inputs_asks_for_an_example():
    def refuse(x):
        raise ValueError("not sorted")

    with pytest.raises(OpCheckError, match=r"(?s)'runs'.*def_example.*not sorted"):
        opcheck(jo.op("f(x: T) -> T")(refuse))
    with pytest.raises(TypeError, match="cannot guess form"):
        opcheck(cholesky())


def test_an_example_gives_inputs_and_attributes():
    op = cholesky()

    @op.def_example
    def example(rng):
        n = rng.integers(2, 6)
        return rng.random((n, n), np.float32) + n * np.eye(n, dtype=np.float32), {"form": "L"}

    assert {"reference", "sizes", "jvp", "vjp"} <= set(opcheck(op).passed)


def test_given_inputs_may_lie_on_a_kink_and_come_by_keyword():
    op = jo.op("f(x: T, key: Key) -> T", batched=True, dtypes=["float32"])(lambda x, _: abs(x))
    op.def_jvp(lambda xs, _, dots: jnp.where(xs[0] < 0, -dots[0], dots[0]))
    x = jnp.array([-1.0, 0.0, 1e-3, 2.0])
    assert {"jvp", "vjp"} <= set(opcheck(op, x, key=jax.random.key(0)).passed)


def test_tolerance_admits_an_approximation():
    op = jo.op("f(x: float32) -> float32", batched=True)(lambda x: np.round(np.sin(x), 3))
    op.def_reference(jnp.sin)
    with pytest.raises(OpCheckError, match="'reference'"):
        opcheck(op, normal(9))
    assert {"reference", "jvp"} <= set(opcheck(op, normal(9), tolerance=1e-2).passed)


def test_bad_arguments():
    op = jo.op("f(x: T[n]) -> T")(np.sum)
    with pytest.raises(TypeError, match=r"takes a jax_ops\.Op"):
        opcheck(np.sum)
    with pytest.raises(TypeError, match="no argument or attribute named rtol"):
        opcheck(op, rtol=1)
    with pytest.raises(ValueError, match="tolerance must be a number"):
        opcheck(op, tolerance="loose")
    with pytest.raises(ValueError, match="must list some of x, out"):
        opcheck(op, nondifferentiable=["y"])
    with pytest.raises(ValueError, match="needs at least 1 dimensions"):
        opcheck(op, 1.0)


def test_the_command_goes_on_after_a_failure(tmp_path, capsys):
    file = tmp_path / "ops.py"
    file.write_text("import jax_ops as jo\n")
    assert check_file(file) == 1
    assert "no global that is an op" in capsys.readouterr().err
    file.write_text(
        "import jax_ops as jo\n"
        "bad = jo.op('bad(x: int32) -> int32')(abs)\n"
        "bad.def_reference(lambda x: x + 1)\n"
        "good = jo.op('good(x: int32) -> int32')(abs)\n"
        "assert __name__ != '__main__'\n"
    )
    assert check_file(file) == 1
    printed = capsys.readouterr().out
    assert "FAILED: bad failed the check 'reference'" in printed
    assert "good: passed bounds" in printed
    assert printed.endswith("1 of 2 ops failed\n")
