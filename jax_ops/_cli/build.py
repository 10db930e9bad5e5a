"""Compile sources, or the kernels of a Python script, into the cache or one file, and list them."""

import argparse
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from jax_ops import _build
from jax_ops._base.source_digest import marker_source
from jax_ops._build.cuda import cuda_setting
from jax_ops._core.op import Op
from jax_ops._frontends.files import Flags, load, meaning_of
from jax_ops._frontends.kernel import shipping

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
    flags = Flags(
        cflags=options.cflags,
        cuda_cflags=options.cuda_cflags,
        ldflags=options.ldflags,
        include_dirs=[os.path.expanduser(folder) for folder in options.include_dirs],
    )
    given = [path.expanduser() for path in options.sources]
    output: Path | None = options.output and options.output.expanduser()
    scripts = [path for path in given if path.suffix.lower() == ".py"]
    sources = [path for path in given if path not in scripts]
    is_source = output is not None and output.suffix == ".cc" and not sources
    if output is not None and output.suffix not in (".so", ".dylib") and not is_source:
        raise ValueError(f"{output} must end in .so, by which jo.load knows a built library")

    kernels = shipping.kernels_of(scripts) if scripts else {}
    if kernels:
        sources.append(_build.stage("\n".join(kernels.values()), ".cc", scripts[0].stem))
    ops: Iterable[Op] = ()
    if output is None:
        ops = load(sources, verbose=options.verbose, **flags)
    elif is_source:
        _place(sources[0], output)
    else:
        # By the marker, a stored program knows the file for a build of these sources.
        meaning = meaning_of(sources, flags)
        marker = [_build.stage(marker_source(meaning), ".cc", "source")] if meaning else []
        cuda = bool(cuda_setting()) and not kernels
        built = _build.build(
            [*sources, *marker], name=given[0].stem, cuda=cuda, verbose=options.verbose, **flags
        )
        ops = load(built)
        _place(built, output)
    for op in ops:
        print(f"{op.schema}  [{', '.join(op.platforms)}]")
    for name in kernels:
        print(f"{name}  [cpu]")
    return 0


def _place(file: Path, output: Path) -> None:
    """By rename, since writing over a library crashes a process that has it mapped."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        Path(shutil.copy(file, folder)).replace(output)
