"""Libraries that zig has built for other platforms, as the loader reads them here and there."""

import os
import platform
import struct
import subprocess
import sys

import pytest

import jax_ops as jo
from jax_ops._build import cpu, host, zig
from jax_ops._native import binary, images

pytestmark = pytest.mark.skipif(not zig.find(), reason="ziglang is not installed")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The bytes of an empty library for each CPU of macOS, linked as a build there would be."""
    folder = tmp_path_factory.mktemp("macos")
    (folder / "f.cc").write_text("#include <jax_ops/detail/manifest.h>")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        flags = [*zig.FLAGS, *zig.WITHOUT_RUNTIMES, *host.link_flags(zig.find(), [])]

    def build(*target):
        words = [*zig.find(), *target, *flags, f"-I{jo.include_dir()}", "f.cc", "-o", "libf.so"]
        subprocess.run(words, cwd=folder, env=os.environ | zig.environment(folder), check=True)
        return (folder / "libf.so").read_bytes()

    return {
        "x86-64": build("-target", "x86_64-macos", "-march=x86_64_v3"),
        "arm64": build("-target", "aarch64-macos"),
    }


@pytest.fixture
def apple_silicon(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(jo._build, "cpu_features", cpu.cpu_features.__wrapped__)


def universal(parts):
    """As lipo joins them."""
    header, body, page = struct.pack(">II", 0xCAFEBABE, len(parts)), b"", 1 << 14
    for part in parts:
        body += bytes(-len(body) % page)
        kinds = struct.unpack_from("<II", part, 4)
        header += struct.pack(">5I", *kinds, page + len(body), len(part), 14)
        body += part
    return header.ljust(page, b"\0") + body


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_library_for_macos_is_named_as_such(built, tmp_path):
    (tmp_path / "libf.dylib").write_bytes(universal(built.values()))
    with pytest.raises(jo.LoadError, match=r"for x86-64 macOS and arm64 macOS, but .* Linux"):
        jo.load(tmp_path / "libf.dylib")


def test_apple_silicon_reads_its_own_part_of_a_universal_library(built, apple_silicon):
    binary._handshake("libf.so", built["arm64"])
    binary._handshake("libf.so", universal(built.values()))  # The first part needs AVX2.
    with pytest.raises(jo.LoadError, match="for x86-64 macOS, but this Python is for arm64 macOS"):
        binary._handshake("libf.so", built["x86-64"])


@pytest.mark.parametrize("kept", [20, 1000, -1])
def test_a_mach_o_file_that_is_cut_short_is_refused(built, apple_silicon, kept):
    for whole in (built["arm64"], universal(built.values())):
        with pytest.raises(jo.LoadError, match="is cut short"):
            binary._handshake("libf.so", whole[:kept])


@pytest.mark.skipif(sys.platform != "linux", reason="needs an ELF file")
def test_an_elf_file_tells_its_cpu():
    with open(jo._bridge.__file__, "rb") as file:
        contents = file.read()
    assert images.images_in(contents)[0].platform == images.this_platform()
    assert images.images_in(contents[:18] + b"\xb7\0" + contents[20:])[0].platform == "arm64 Linux"


def test_a_symbol_that_dyld_misses_is_named_readably():
    assert binary._demangle("symbol not found '__Z6helperi'") == "symbol not found 'helper(int)'"
