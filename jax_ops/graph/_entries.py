"""The entries of an explanation."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Replaced:
    backend: str
    name: str
    ops: tuple[str, ...]  # Of the nodes that it replaced.
    signature: str
    inside: tuple[str, ...]  # The loops, branches and calls around it, outermost first.
    source: str

    def __str__(self) -> str:
        ops = ", ".join(op + f" x{n}" * (n > 1) for op, n in Counter(self.ops).items())
        parts = [f"{self.backend}: {self.name} {self.signature}"]
        parts += [f"in {'/'.join(self.inside)}"] if self.inside else []
        parts += [f"at {self.source}"] if self.source else []
        return " ".join(parts) + (f", for {ops}" if ops else "")


@dataclass(frozen=True)
class Miss:
    """Nodes that a back end looked at and left as they were."""

    backend: str
    name: str
    reason: str
    source: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.name} at {self.source}: {self.reason}"
