"""Lets Python that starts in an unbuilt clone use the installed package.

The current folder comes first on `sys.path`, so the clone's sources hide what `pip install .` made.
They lack the compiled bridge. Importing this, before any other part, turns the package there.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path


def _turn_to_installed() -> None:
    here = Path(__file__).parent
    for folder in (Path(entry, "jax_ops") for entry in sys.path):
        if not PathFinder.find_spec("_bridge", [str(folder)]):
            continue
        if (folder / "__init__.py").read_bytes() != (here / "__init__.py").read_bytes():
            raise ImportError(
                f"Python found the unbuilt source of jax_ops in {here}, which hides another "
                f"version in {folder}. Install it again, or start Python in another folder"
            )
        package = sys.modules["jax_ops"]
        package.__path__[:], package.__file__ = [str(folder)], str(folder / "__init__.py")
        return
    raise ImportError(
        f"jax_ops in {here} is not built for this Python, and no installed copy was found. "
        f"Run `pip install {here.parent}`"
    )


if not find_spec("jax_ops._bridge"):
    _turn_to_installed()
