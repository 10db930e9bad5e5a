import ctypes
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jax_ops import _build
from jax_ops._build import host

EXPORT = 'extern "C" __attribute__((visibility("default")))'

# Stands in for the package's __init__, to spare each child process the import of JAX.
CHILD = """
import signal, sys, types
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.modules["jax_ops"] = types.ModuleType("jax_ops")
sys.modules["jax_ops"].__path__ = [sys.argv[1]]
from jax_ops._build import build
print(build([sys.argv[2]], name="f"), flush=True)
sys.stdin.read()
"""


class Project:
    """A folder of tiny sources, with its own cache and a compiler that logs its builds."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.cache = folder / "cache"
        self.real_compiler = shlex.join(host.find_compiler())
        self._log = self.write("runs.log", "")
        self.wrap_compiler()
        monkeypatch.setenv("CXX", str(folder / "wrapper"))
        monkeypatch.setenv("JAX_OPS_CACHE_DIR", str(self.cache))
        monkeypatch.setenv("JAX_OPS_CUDA_ARCHS", "80")
        monkeypatch.chdir(folder)

    def wrap_compiler(self, before="", after=""):
        log = f'echo "$*" >> {shlex.quote(str(self._log))}'
        real = f'{self.real_compiler} "$@"'
        only_preprocesses = f'case " $* " in *" -E "*) exec {real};; esac'
        script = f"#!/bin/sh\n{only_preprocesses}\n{log}\n{before}\n{real} || exit\n{after}\n"
        self.write("wrapper", script).chmod(0o755)

    @property
    def runs(self):
        return os.fsdecode(self._log.read_bytes()).splitlines()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    def source(self, value, prelude="", name="f.cc"):
        """Writes a source whose function `f` returns `value`."""
        return self.write(name, f"{prelude}\n{EXPORT} int f() {{ return {value}; }}\n")

    def build(self, sources=("f.cc",), **options):
        return _build.build(sources, name="f", **options)

    def result(self, sources=("f.cc",), **options):
        return self.call(self.build(sources, **options))

    @staticmethod
    def call(library):
        return ctypes.CDLL(str(library)).f()

    def build_in_child(self, source="f.cc"):
        """The child prints the library's path, and lives until its input is closed."""
        words = [sys.executable, "-c", CHILD, Path(_build.__file__).parents[1], source]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(words, text=True, **pipes)


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch)


@pytest.fixture
def awkward():
    """A folder name that a shell, Make or a comma-separated option would misread."""
    return 'my dir/it\'s $x "é" #1,`b`'


@pytest.fixture
def nvcc():
    return _build.find_nvcc() or pytest.skip("nvcc is not installed")
