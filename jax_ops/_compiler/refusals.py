"""How the compiler says that it cannot compile something, and where that is."""

from typing import NamedTuple


class Line(NamedTuple):
    """A place in the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Unsupported(Exception):
    """The function cannot be compiled. The text says why, and where."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        super().__init__(f"{reason}, at {line}" if line else reason)


class TooLarge(Unsupported):
    """Its code would take too long to build."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}. Raise that limit by setting JAX_OPS_KERNEL_SIZE, or write Python loops "
            "with lax.scan or lax.fori_loop"
        )
