"""An exported program holds a description of each kernel, from which the code is written again."""

import base64
import hashlib
import json
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import strict
from jax import lax
from support import lowered, normal, run_python

import jax_ops as jo
from jax_ops import _compiler
from jax_ops._native import registry


def decay(rate, ys):
    return lax.scan(lambda x, y: (jnp.tanh(rate * x + y), None), 0.0, ys)[0]


def job(wrap):
    return jax.value_and_grad(lambda rate, ys: jax.vmap(wrap(decay), (None, 0))(rate, ys).sum())


@pytest.mark.slow
def test_a_program_runs_with_an_empty_cache_and_no_function(tmp_path):
    args = np.float32(0.5), normal(3000, 40)
    both = jax.jit(lambda *xs: (job(strict)(*xs), jo.optimize_for(jax.vmap(decay, (None, 0)))(*xs)))
    assert lowered(both, *args).count("custom_call @jax_ops") == 3
    (tmp_path / "program").write_bytes(jo.export(both)(*args).serialize())
    np.savez(tmp_path / "data", *args, *job(lambda f: f)(*args), jax.vmap(decay, (None, 0))(*args))
    code = """
    import sys, jax, numpy as np, jax_ops
    rate, ys, *due = np.load(sys.argv[2]).values()
    stored = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
    for got, want in zip(jax.tree.leaves(stored.call(rate, ys)), due, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    """
    run_python(
        code, tmp_path / "program", tmp_path / "data.npz", JAX_OPS_CACHE_DIR=str(tmp_path / "cache")
    )


@pytest.fixture(scope="module")
def stored():
    """The name, the schema and the description of a kernel in a program."""
    text = lowered(jax.vmap(strict(decay), (None, 0)), 0.5, normal(300, 40))
    schema = re.search(r'schema = "(.*?)"', text)[1]
    return schema.partition("(")[0], schema, re.search(r"generated,(3 [^,]*),", text)[1]


def find(schema, text, items="300"):
    wanted = registry.Wanted("library", schema, "", "cpu", ("generated", text, items))
    for finder in registry.FINDERS:
        finder(wanted)


def test_damage_is_named(stored):
    _, schema, text = stored
    for damaged, cause in [
        (text[:-20], "cannot be decoded|digest"),
        (text[:40] + text[44:], "cannot be decoded|digest"),
        ("4" + text[1:], "its format is '4'"),
        ("", "its format is ''"),
    ]:
        with pytest.raises(LookupError, match=f"is damaged.*({cause}).*Export the program again"):
            find(schema, damaged)
    with pytest.raises(LookupError, match="number of items"):
        find(schema, text, "many")
    with pytest.raises(LookupError, match="does not match the types"):
        find(schema.replace("[40]", "[4]"), text)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"tanh"', '"tanh(x); int y"'),
        ('"decay"', '"decay {} int y; namespace z"'),
        ('"length":40', '"length":41'),
        ('"length":40', '"length":"40; int y"'),
        ('"tanh",[', '"tanh",[1,'),
    ],
)
def test_a_description_with_a_true_digest_is_still_checked(stored, old, new):
    name, _, text = stored
    written = zlib.decompress(base64.b64decode(text[2:])).decode()
    assert _compiler.read(text, name).text == text and old in written
    data = written.replace(old, new, 1).encode()
    forged = f"{json.loads(data)[0]}_{hashlib.sha256(data).hexdigest()[:24]}"
    with pytest.raises(_compiler.Malformed):
        _compiler.read("3 " + base64.b64encode(zlib.compress(data)).decode(), forged)
