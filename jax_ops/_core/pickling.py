"""An op holds compiled code, so it pickles as the call that made it."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jax_ops._core.op import Op

Arguments = ParamSpec("Arguments")
Made = TypeVar("Made", bound=Op)


def picklable(factory: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Marks a module-level function that makes the same op from the same arguments."""

    @functools.wraps(factory)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        op = factory(*args, **kwargs)
        op._remake = functools.partial(make, *args, **kwargs)
        return op

    return make
