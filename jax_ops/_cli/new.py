"""Write a small project that builds a wheel of ops."""

import argparse
import keyword
import re
import sys
from pathlib import Path

_TEMPLATE = Path(__file__).with_name("template")
# A package of one of these names would hide what it needs.
_TAKEN = {"jax", "jaxlib", "jax_ops", "numpy", "scipy", "tests", *sys.stdlib_module_names}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "the folder to make. Its last part names the package"
    parser.add_argument("folder", type=Path, metavar="NAME", help=text)


def run(options: argparse.Namespace) -> int:
    folder: Path = options.folder
    name = folder.absolute().name.replace("-", "_")
    if not re.fullmatch(r"[A-Za-z](\w*[A-Za-z0-9])?", name, re.ASCII) or keyword.iskeyword(name):
        raise ValueError(f"{name!r} cannot name a package. Use letters, digits and _, as in my_ops")
    if name in _TAKEN:
        raise ValueError(f"{name} is the name of another package. Choose one such as {name}_ext")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists already. Choose another name, or an empty folder")
    for source in sorted(_TEMPLATE.rglob("*.in")):
        target = folder / str(source.relative_to(_TEMPLATE).with_suffix("")).replace("NAME", name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(source.read_text().replace("@NAME@", name))
    print(f"Wrote {folder}. Its README.md says how to build and test it.")
    return 0
