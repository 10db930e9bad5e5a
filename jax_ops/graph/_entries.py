"""The entries of an explanation."""

from collections import Counter
from dataclasses import dataclass

_MOST_LISTED = 8  # Kinds of operation.


@dataclass(frozen=True)
class Replaced:
    backend: str
    name: str
    ops: tuple[str, ...]  # Of the nodes that it replaced.
    signature: str
    inside: tuple[str, ...]  # The loops, branches and calls around it, outermost first.
    source: str
    kernel: str = ""  # If it is generated, its items and what feeds its lanes.

    def __str__(self) -> str:
        counts = Counter(self.ops)
        listed = dict(counts.most_common(_MOST_LISTED)) if len(counts) > _MOST_LISTED else counts
        ops = ", ".join(op + f" x{n}" * (n > 1) for op, n in listed.items()) + ", ..." * (
            len(listed) < len(counts)
        )
        parts = [f"{self.backend}: {self.name} {self.signature}"]
        parts += [f"in {'/'.join(self.inside)}"] if self.inside else []
        source = [f"at {self.source}"] if self.source else []
        if self.kernel:
            return "\n      ".join([" ".join(parts), *source, f"for {ops}", self.kernel])
        return " ".join([*parts, *source]) + (f", for {ops}" if ops else "")


@dataclass(frozen=True)
class Miss:
    """Nodes that a back end looked at and left as they were."""

    backend: str
    name: str
    reason: str
    source: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.name} at {self.source}: {self.reason}"
