"""`import jax_ops` in odd surroundings, and what JAX's own tools say of an op."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from support import EXAMPLES, run_python

import jax_ops as jo
from jax_ops import _bridge
from jax_ops._base import _jax

PACKAGE = Path(jo.__file__).parent


def test_a_private_name_that_has_moved_breaks_only_its_feature():
    code = """
        import pkgutil, jax, jax.numpy as jnp
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda name: resolve(name.replace("jax._src.", "jax._moved."))
        import jax_ops as jo
        twice = jo.op("twice(x: T) -> T")(lambda x: 2 * x)
        twice.def_jvp(lambda inputs, y, dots: 2 * dots[0])
        print(jax.jit(jax.vmap(twice))(jnp.ones(1)))
        try:
            jax.grad(twice)(1.0)
        except ImportError as error:
            print(error)
    """
    assert run_python(code).startswith("[2.]\nDifferentiating an op needs jax._src.")


def test_no_module_imports_a_private_part_of_jax_itself():
    marks = "\nfrom jax._src", "\nimport jax._src"
    assert [p for p in PACKAGE.rglob("*.py") if any(m in p.read_text() for m in marks)] == []


@pytest.mark.parametrize("use", [lambda x: x(), lambda x: x.name, lambda x: isinstance(1, x)])
def test_every_use_of_a_moved_name_says_what_is_missing(use):
    assert _jax.private(["jax.gone", "jax.jit"], "Flying") is jax.jit
    with pytest.raises(ImportError, match=r"Flying needs jax.gone, which JAX \S+ does not have"):
        use(_jax.private("jax.gone", "Flying"))


def test_an_unbuilt_clone_turns_to_the_installed_package_or_says_what_to_do(tmp_path):
    for name in ("clone", "site"):
        folder = tmp_path / name / "jax_ops"
        folder.mkdir(parents=True)
        shutil.copy(PACKAGE / "_installed.py", folder)
        (folder / "__init__.py").write_text("from jax_ops import _installed, part")
        (folder / "part.py").write_text(f"print({name!r})")

    def output():
        code = "import sys; sys.path.append('../site'); import jax_ops"
        done = subprocess.run(
            [sys.executable, "-SE", "-c", code], cwd=tmp_path / "clone", capture_output=True
        )
        return (done.stdout + done.stderr).decode()

    assert "is not built for this Python, and no installed copy was found" in output()
    (folder / Path(_bridge.__file__).name).touch()
    assert output() == "site\n"
    (folder / "__init__.py").write_text("")
    assert "hides another version" in output()


def test_paths_may_start_at_home(monkeypatch):
    monkeypatch.setenv("JAX_OPS_CACHE_DIR", str(jo._build.cache_dir()))
    monkeypatch.setenv("HOME", str(EXAMPLES))
    assert jo.load("~/swish.cc").swish(0.0) == 0
    with pytest.raises(FileNotFoundError, match=f"{EXAMPLES}/libnone.SO"):
        jo.load("~/libnone.SO")


def test_debug_nans_names_the_op_and_its_derivative():
    spoil = jo.op("spoil(x: T) -> T")(lambda x: x * float("nan"))
    fine = jo.op("fine(x: T) -> T")(lambda x: x)
    fine.def_vjp(lambda inputs, y, dy: (dy * jnp.nan,))
    for function, name in (
        (jax.jit(lambda x: spoil(x) + 1), "spoil"),
        (jax.grad(fine), "fine.vjp"),
    ):
        with (
            jax.debug_nans(True),
            pytest.raises(FloatingPointError, match=f"encountered in {name}"),
        ):
            function(1.0)
