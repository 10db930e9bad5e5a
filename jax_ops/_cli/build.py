"""Compile sources into the cache, or into one library file, and list their ops."""

import argparse
import shlex
import shutil
import tempfile
from pathlib import Path

from jax_ops import _build
from jax_ops._build.cuda import cuda_setting
from jax_ops._native.library import load

_FLAGS = {"cflags": "the host compiler", "cuda_cflags": "nvcc", "ldflags": "the linker"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", type=Path, metavar="SOURCE")
    parser.add_argument("-o", "--output", type=Path, metavar="libNAME.so")
    parser.add_argument("-I", dest="include_dirs", action="append", default=[], metavar="FOLDER")
    for name, program in _FLAGS.items():
        option = f"--{name.replace('_', '-')}"
        text = f"flags for {program}, written as {option}='-a -b'"
        parser.add_argument(option, type=shlex.split, action="extend", default=[], help=text)
    parser.add_argument("-v", "--verbose", action="store_true", help="print commands and warnings")


def run(options: argparse.Namespace) -> int:
    settings = {name: getattr(options, name) for name in (*_FLAGS, "include_dirs", "verbose")}
    output: Path | None = options.output
    if output is None:
        ops = load(options.sources, **settings)
    else:
        if output.suffix not in (".so", ".dylib"):
            raise ValueError(f"{output} must end in .so, by which jo.load knows a built library")
        cuda = bool(cuda_setting())
        built = _build.build(options.sources, name=options.sources[0].stem, cuda=cuda, **settings)
        ops = load(built)
        output.parent.mkdir(parents=True, exist_ok=True)
        # By rename, since writing over a library crashes a process that has it mapped.
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            Path(shutil.copy(built, folder)).replace(output)
    for op in ops:
        print(f"{op.schema}  [{', '.join(op.platforms)}]")
    return 0
