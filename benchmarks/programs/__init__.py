"""Whole programs, as their libraries' users write them. `suites/programs.py` races them.

A program returns (f, args, in_axes). Its job is `jax.vmap(f, in_axes)`, or `f` itself where in_axes
is None.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

MODULES = ("simulation", "posteriors", "arrays")


class Program(NamedTuple):
    make: Callable[[], tuple[Callable[..., Any], tuple[Any, ...], Any]]
    x64: bool
    module: str


PROGRAMS: dict[str, Program] = {}


def program(make: Any = None, *, x64: bool = False, name: str | None = None) -> Any:
    def register(make: Any) -> Any:
        module = getattr(make, "func", make).__module__.rpartition(".")[2]
        PROGRAMS[name or make.__name__] = Program(make, x64, module)
        return make

    return register(make) if make else register


def load(*modules: str) -> dict[str, Program]:
    for module in modules:
        importlib.import_module(f"{__name__}.{module}")
    return {name: each for name, each in PROGRAMS.items() if each.module in modules}


def normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), float)


def keys(count: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), count)
