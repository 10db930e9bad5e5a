"""NUTS by CmdStan, on the posteriors that have a .stan file here."""

import hashlib
import json
import os
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import machine

# STAN_FLAGS names the object of CmdStan's main function. That is built again for this processor,
# since it must align Eigen's arrays as the model does.
_OPTIONS = [
    "STANCFLAGS=--O1",
    "STAN_NO_RANGE_CHECKS=true",
    "CXXFLAGS=-march=native -fno-math-errno -DNDEBUG",
    "STAN_FLAGS=_native",
]


def is_usable() -> bool:
    return bool(os.environ.get("CMDSTAN"))


def _built(name: str) -> Path:
    """The model's program. It is kept in CmdStan's folder, under a digest of what made it."""
    cmdstan = Path(os.environ["CMDSTAN"]).resolve()
    text = Path(__file__).with_name(f"{name}.stan").read_text()
    digest = hashlib.sha256(repr((text, _OPTIONS)).encode()).hexdigest()[:12]
    program = cmdstan / "jax-ops-models" / f"{name}_{digest}"
    if not program.exists():
        program.parent.mkdir(exist_ok=True)
        program.with_suffix(".stan").write_text(text)
        # The libraries of conda-forge's package want the compiler that came with them.
        own = [f"CXX={path}" for path in cmdstan.parent.glob("*-conda-*-c++")]
        subprocess.run(["make", "--silent", *_OPTIONS, *own, program], cwd=cmdstan, check=True)
    return program


class Chains:
    """A call runs the chains, each as a process, and as many at once as there are cores."""

    def __init__(
        self,
        name: str,
        data: Mapping[str, np.ndarray],
        folder: Path,
        chains: int,
        warmup: int,
        samples: int,
    ) -> None:
        lists = {key: x.tolist() for key, x in data.items()} | {"n": len(data["y"])}
        (folder / "data.json").write_text(json.dumps(lists))
        self.files = [folder / f"{chain}.csv" for chain in range(chains)]
        sample = f"sample num_warmup={warmup} num_samples={samples} save_warmup=true".split()
        common = [_built(name), *sample, "data", f"file={folder}/data.json", "random", "seed=1"]
        self.commands = [
            [*common, f"id={chain + 1}", "output", f"file={file}", "refresh=0"]
            for chain, file in enumerate(self.files)
        ]

    def __call__(self) -> None:
        with ThreadPoolExecutor(machine.cores()) as pool:
            for done in pool.map(lambda c: subprocess.run(c, capture_output=True), self.commands):
                if done.returncode:
                    raise RuntimeError(f"CmdStan failed: {done.stderr.decode()}")

    def columns(self) -> dict[str, np.ndarray]:
        """What the last call wrote, each as [chain, iteration, element]."""
        tables = []
        for file in self.files:
            heading, *rows = (line for line in file.read_text().splitlines() if line[0] != "#")
            tables.append(np.loadtxt(rows, delimiter=","))
        names = np.array([name.partition(".")[0] for name in heading.split(",")])
        return {str(name): np.stack(tables)[..., names == name] for name in set(names)}
