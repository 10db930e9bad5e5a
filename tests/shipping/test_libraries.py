import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import jax
import pytest
from support import run_python

import jax_ops as jo
from jax_ops._cli import main

# Strings reach a kernel, and leave one in an exception, under the same names in both libraries.
STRINGS = """
#include <jax_ops/op.h>
void count(jo::In<float> x, jo::Out<float> y, std::string word, std::vector<std::string> more) {
  JO_CHECK(!more.empty(), "nothing follows ", word);
  *y = *x + (word + more.back()).size();
}
void abi(jo::In<float>, jo::Out<float> y) { *y = _GLIBCXX_USE_CXX11_ABI; }
JO_LIBRARY(m) {
  m.op("count(x: float32, *, word: str, more: list[str]) -> float32").each(count);
  m.op("abi(x: float32) -> float32").each(abi);
}
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs libstdc++")
def test_a_plain_compiler_command_with_either_string_abi(tmp_path):
    (tmp_path / "ops.cc").write_text(STRINGS)
    libraries = []
    for abi in (0, 1):
        words = ["g++", "-shared", "-fPIC", f"-I{jo.include_dir()}", "ops.cc", "-o", f"{abi}.so"]
        subprocess.run([*words, f"-D_GLIBCXX_USE_CXX11_ABI={abi}"], cwd=tmp_path, check=True)
        libraries.append(jo.load(tmp_path / f"{abi}.so"))
    for abi, ops in enumerate(libraries):
        with jax.default_device(jax.devices("cpu")[0]):
            assert ops.abi(0.0) == abi
            assert ops.count(0.5, word="é" * 20, more=["a", "bcd"]) == 43.5
            with pytest.raises(jax.errors.JaxRuntimeError, match="count: nothing follows this"):
                ops.count(0.5, word="this", more=[]).block_until_ready()


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
@pytest.mark.slow
def test_a_new_project_builds_a_wheel_that_runs_with_no_compiler(tmp_path):
    pytest.importorskip("scikit_build_core")
    project = tmp_path / "my dir/my-ops"
    assert main(["new", str(project)]) == 0
    settings = tomllib.loads((project / "pyproject.toml").read_text())
    fetched = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    assert not any("jax" in name for name in fetched)

    code = "from scikit_build_core.build import build_wheel; build_wheel('dist')"
    environment = {**os.environ, "jax_ops_DIR": jo.cmake_dir(), "CMAKE_ARGS": "-DJAX_OPS_CUDA=OFF"}
    subprocess.run([sys.executable, "-c", code], cwd=project, env=environment, check=True)
    (wheel,) = project.glob("dist/my_ops-0.1.0-py3-none-*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    code = """
        import runpy, sys
        sys.path.insert(0, sys.argv[1])
        runpy.run_path(sys.argv[2])["test_swish_and_its_gradient"]()
    """
    bare = dict(PATH="", CXX="absent", JAX_OPS_CACHE_DIR=str(tmp_path / "cache"))
    run_python(code, tmp_path / "site", project / "tests/test_ops.py", **bare)
    assert not (tmp_path / "cache").exists()
