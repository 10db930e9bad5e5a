import os
import subprocess
import sys
import zipfile
from ctypes.util import find_library
from pathlib import Path

import pytest
from support import run_python

import jax_ops as jo
from jax_ops._cli import main

SOURCE = """
#include <jax_ops/op.h>
#include <suitesparse/klu.h>
JO_LIBRARY(m) {
  m.op("swish(x: float32) -> float32").each([](jo::In<float> x, jo::Out<float> y) {
    klu_common common;
    *y = *x + klu_defaults(&common);
  });
}
"""


@pytest.mark.skipif(not find_library("klu"), reason="the library klu is not installed")
@pytest.mark.slow
def test_a_repaired_wheel_runs_on_its_own_copy_of_a_library(tmp_path):
    pytest.importorskip("auditwheel")
    project = tmp_path / "my_ops"
    assert main(["new", str(project)]) == 0
    (project / "ops.cc").write_text(SOURCE)
    lists = project / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace(" DESTINATION", " LINK klu DESTINATION"))

    environment = {
        **os.environ,
        "jax_ops_DIR": jo.cmake_dir(),
        "CMAKE_ARGS": "-DJAX_OPS_CUDA=OFF -DJAX_OPS_VARIANTS=native",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",  # For patchelf.
    }

    def python(*args):
        subprocess.run([sys.executable, *args], cwd=project, env=environment, check=True)

    python("-c", "from scikit_build_core.build import build_wheel; build_wheel('dist')")
    python("-m", "auditwheel", "repair", *project.glob("dist/*.whl"))
    (wheel,) = project.glob("wheelhouse/*manylinux*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import my_ops
        opened = {line.split()[-1] for line in open("/proc/self/maps") if "libklu" in line}
        print(my_ops.swish(1.0), *opened)
    """
    value, library = run_python(code, tmp_path / "site").split()
    assert float(value) == 2
    assert Path(library).parent == tmp_path / "site/my_ops.libs"
