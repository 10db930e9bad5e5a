"""What the planner does otherwise for NEON. Nothing is built: .ci/platforms runs such kernels."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_ops as jo
from jax_ops._build import REGISTERS
from jax_ops._frontends.kernel import explanation, shipping, targets

RECURRENT = """
import jax, jax.numpy as jnp, jax_ops as jo
step = lambda w, h: jax.lax.scan(lambda h, _: (h @ w, None), h, length=3)[0]
jax.jit(jax.vmap(jo.kernel(step, strict=True), (None, 0))).lower(jnp.eye(24), jnp.ones((999, 24)))
"""


@pytest.fixture
def source(monkeypatch):
    def for_cpu(cpu, schema, function, *shapes):
        target = targets.target_of("cpu", REGISTERS[cpu])
        monkeypatch.setattr(explanation, "target_of", lambda _: target)
        return jo.kernel(schema, strict=True)(function).explain(*map(jnp.ones, shapes)).source

    return for_cpu


def lanes(source):
    return int(re.findall(r"JO_LANES\(float, (\d+)\)", source)[-1])


def test_two_registers_share_the_loads_of_a_weight(source):
    def step(w, h):
        return jax.lax.scan(lambda h, _: (h @ w, None), h, length=3)[0]

    case = ("step(w: T[d, d], h: T[d]) -> T[d]", step, (24, 24), (999, 24))
    assert [lanes(source(cpu, *case)) for cpu in ("baseline", "neon")] == [4, 8]


def test_a_products_tile_leaves_registers_for_its_factors(source):
    case = ("f(a: T[n, n], b: T[n, n]) -> T[n, n]", lambda a, b: a @ b, (48, 48), (48, 48))
    assert [source(cpu, *case).count("jo::fma") for cpu in ("avx512", "neon")] == [12, 8]


def test_a_shipped_source_has_a_plan_for_neon(tmp_path):
    (tmp_path / "model.py").write_text(RECURRENT)
    (text,) = shipping.kernels_of([tmp_path / "model.py"]).values()
    neon, baseline = text.partition("#elif defined(__aarch64__)")[2].split("\n#else\n")
    assert (lanes(baseline), lanes(neon)) == (4, 8)
