"""An op holds compiled code, so it pickles as the call that made it."""

import functools
from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar


class Remake:
    """A call that is put off. Its pickle loads as the call's result."""

    def __init__(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        self.call = functools.partial(function, **kwargs) if kwargs else function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.call


class Remakeable(Protocol):
    def _pickle_as(self, remake: Remake) -> None: ...


Arguments = ParamSpec("Arguments")
Made = TypeVar("Made", bound=Remakeable)


def picklable(factory: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Marks a module-level function that makes the same ops from the same arguments."""

    @functools.wraps(factory)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        made = factory(*args, **kwargs)
        made._pickle_as(Remake(make, *args, **kwargs))
        return made

    return make
