"""The `jax-ops` command."""

import argparse
import sys
from collections.abc import Sequence

from jax_ops._base.errors import BuildError, LoadError
from jax_ops._cli import build, check, info, new, prepare


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jax-ops", description="Build, check and ship ops.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (info, new, build, check, prepare):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (BuildError, LoadError, OSError, ValueError) as error:
        print(f"jax-ops: {error}", file=sys.stderr)
        return 1
