"""Run jo.testing.opcheck on every op of a source file, a built library or a Python file."""

import argparse
from pathlib import Path

from jax_ops.testing._command import check_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")


def run(options: argparse.Namespace) -> int:
    return check_file(options.file)
