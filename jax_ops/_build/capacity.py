"""How much work the CPU holds at once: its cores, caches and registers."""

import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from jax_ops._build import cpu, sysctl

_LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
# Sandboxes and virtual machines may report no caches. Few CPUs in use have smaller ones.
_ASSUMED_L1, _ASSUMED_L2 = 32 << 10, 256 << 10


class Registers(NamedTuple):
    """The vector registers of an instruction set."""

    width: int  # In bytes: `jo::lanes<char>`.
    number: int


REGISTERS = {
    "baseline": Registers(16, 16),
    "avx2": Registers(32, 16),
    "avx512": Registers(64, 32),
    "neon": Registers(16, 32),
}


class CpuSizes(NamedTuple):
    """In bytes. A cache counts whole, even where several cores share it."""

    registers: Registers  # Of what `build` compiles.
    l1: int  # For data.
    l2: int
    l3: int  # The same as `l2` where there is no third level, as on Apple Silicon.


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_sizes() -> CpuSizes:
    """Those of this machine, with registers no wider than JAX_OPS_ISA allows."""
    caches = _macos_caches() if sys.platform == "darwin" else _linux_caches(_LINUX_CACHES)
    l1, l2 = caches.get(1) or _ASSUMED_L1, caches.get(2) or _ASSUMED_L2
    registers = REGISTERS["neon" if cpu.is_arm() else cpu.best_level()]
    return CpuSizes(registers, l1, l2, caches.get(3) or l2)


def _macos_caches() -> dict[int, int]:
    # Level 0 is the fastest kind of core. Plain hw.l1dcachesize tells of the slowest.
    names = {1: "l1dcachesize", 2: "l2cachesize", 3: "l3cachesize"}
    return {level: sysctl.number(f"hw.perflevel0.{name}") for level, name in names.items()}


@functools.cache
def _linux_caches(folder: Path) -> dict[int, int]:
    sizes = {}
    for size in folder.glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            level = int(size.with_name("level").read_text())
            sizes[level] = int(size.read_text().strip().removesuffix("K")) << 10
    return sizes
