"""The machine that a kernel is planned for. Nothing else in the compiler asks about the machine."""

from dataclasses import dataclass, replace

import numpy as np

from jax_ops._compiler import thresholds


@dataclass(frozen=True)
class Target:
    platform: str  # "cpu" or "cuda".
    vector_bytes: int  # Of one SIMD register.
    registers: int  # How many of those a thread has.
    threads: int  # That can run at once.
    caches: tuple[int, int, int]  # Bytes of data at each level.
    workspace: int  # The most bytes that a kernel may ask for: on a CPU, for each thread.
    dispatch: int  # The cost of starting one of XLA's operations.
    largest_kernel: int = 150_000  # Statements.
    # Of a GPU.
    processors: int = 0
    resident_blocks: int = 0  # That each of them can hold.
    resident_threads: int = 0
    shared_memory: int = 0  # Bytes that a block may declare.
    most_arrays: int = 0  # That fit among a kernel's parameters.

    @property
    def is_gpu(self) -> bool:
        return self.platform != "cpu"

    @property
    def is_neon(self) -> bool:
        return (self.vector_bytes, self.registers) == (16, 32)

    @property
    def for_maps(self) -> "Target":
        """To a map, a GPU's warp is a vector."""
        return replace(self, vector_bytes=WARP * self.vector_bytes) if self.is_gpu else self

    def resident(self, threads: int, shared_bytes: int = 0) -> int:
        """How many blocks of so many threads a GPU can hold."""
        by_memory = self.caches[0] // max(shared_bytes, 1)
        by_threads = self.resident_threads // threads
        return self.processors * min(self.resident_blocks, by_threads, by_memory)

    def lanes(self, dtype: np.dtype) -> int:
        """How many values of a type fill a register."""
        return max(self.vector_bytes // dtype.itemsize, 1)


def cpu(vector_bytes: int, registers: int, threads: int, caches: tuple[int, int, int]) -> Target:
    return Target("cpu", vector_bytes, registers, threads, caches, 2 << 30, thresholds.XLA_DISPATCH)


WARP = 32
# An H100. A kernel planned for it runs on any GPU that has 48 kB of shared memory for a block.
GPU = Target(
    "cuda",
    vector_bytes=4,
    registers=255,
    threads=132 * 512,  # Each processor has 128 lanes, and a result takes four cycles.
    caches=(256 << 10, 50 << 20, 50 << 20),
    workspace=1 << 30,  # kMostWorkspace of cuda_launcher.cc, for all threads together.
    dispatch=thresholds.XLA_LAUNCH,
    processors=132,
    resident_blocks=32,
    resident_threads=2048,
    shared_memory=47 << 10,  # The rest is for the folds of gen::Team.
    most_arrays=128,
)
