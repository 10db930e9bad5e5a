import os
import platform
import sys

import pytest

from jax_ops._build import capacity, cpu_sizes, sysctl, usable_cores


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinity masks")
def test_cores_follow_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    assert usable_cores() == len(allowed)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("cap", ["", "baseline", "avx2"])
def test_registers_are_as_wide_as_in_a_build(project, monkeypatch, cap):
    monkeypatch.setenv("JAX_OPS_ISA", cap)
    project.source("jo::lanes<char>", "#include <jax_ops/simd/target.h>")
    assert cpu_sizes().registers.width == project.result()


def test_caches_of_linux(project, monkeypatch):
    caches = [(1, "Data", 48), (1, "Instruction", 32), (2, "Unified", 2048), (3, "Unified", 30720)]
    for index, (level, kind, size) in enumerate(caches):
        for name, value in {"level": level, "type": kind, "size": f"{size}K"}.items():
            project.write(f"sys/index{index}/{name}", f"{value}\n")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(capacity, "_LINUX_CACHES", project.folder / "sys")
    assert cpu_sizes()[1:] == (48 << 10, 2 << 20, 30 << 20)
    monkeypatch.setattr(capacity, "_LINUX_CACHES", project.folder / "absent")
    assert cpu_sizes()[1:] == (32 << 10, 256 << 10, 256 << 10)


def test_sizes_of_apple_silicon(monkeypatch):
    known = {"hw.perflevel0.l1dcachesize": 128 << 10, "hw.perflevel0.l2cachesize": 12 << 20}
    answers = {name: size.to_bytes(4, sys.byteorder) for name, size in known.items()}
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(sysctl, "_read", lambda name: answers.get(name, b""))
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert cpu_sizes() == ((16, 32), 128 << 10, 12 << 20, 12 << 20)
