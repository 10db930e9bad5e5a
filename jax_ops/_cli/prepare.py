"""Compile now whichever built-in ops would otherwise compile on their first use."""

import argparse
from concurrent.futures import ThreadPoolExecutor

from jax_ops._native import builtin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = f"a library of: {', '.join(builtin.NAMES)}. By default, all of them"
    parser.add_argument("names", nargs="*", metavar="NAME", help=text)


def run(options: argparse.Namespace) -> int:
    names = options.names or builtin.NAMES
    with ThreadPoolExecutor() as pool:
        for name, path in zip(names, pool.map(builtin.locate, names)):
            print(f"{name:10}{path}")
    return 0
