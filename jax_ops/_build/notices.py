"""Shows on stderr what a long build is doing.

The process has one display, which lasts while any thread is inside `progress`. It has the name of
the oldest such block, and the stage of the newest.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TextIO

_QUIET_SECONDS = 3.0
_TICK_SECONDS = 0.5
_DEFAULT_COLUMNS = 120  # For a notebook, whose lines do not wrap, and a terminal of no known size.

Stage = Callable[[str], None]


@dataclass(eq=False)
class _Block:
    name: str
    stage: str = "starting"


class _Display(threading.Thread):
    def __init__(self, first: _Block, stream: TextIO) -> None:
        super().__init__(name="jax_ops progress", daemon=True)
        self.blocks = [first]  # The last one to end stays, so there is always one to show.
        self._stream = stream
        self._began = time.monotonic()
        self._ended = threading.Event()
        self._width = 0

    def end(self) -> None:
        self._ended.set()
        self.join()

    def run(self) -> None:
        if self._ended.wait(_QUIET_SECONDS):
            return
        with suppress(OSError, ValueError):  # A closed stream must not disturb the build.
            if self._stream.isatty() or type(self._stream).__module__.startswith("ipykernel"):
                self._keep_redrawing()
            else:
                name, stage = self.blocks[0].name, self.blocks[-1].stage
                line = f"jax_ops: building {name}: {stage}. Later runs will use the cache."
                print(line, file=self._stream, flush=True)

    def _keep_redrawing(self) -> None:
        while not self._ended.is_set():
            # The cursor waits at the start, so that other output replaces the line.
            self._draw(f", {self._seconds()} s: {self.blocks[-1].stage}", end="\r")
            self._ended.wait(_TICK_SECONDS)
        self._draw(f" took {self._seconds()} s", end="\n")

    def _seconds(self) -> int:
        return int(time.monotonic() - self._began)

    def _draw(self, state: str, end: str) -> None:
        line = f"jax_ops: building {self.blocks[0].name}{state}".ljust(self._width)
        self._width = len(line)
        columns = (
            os.get_terminal_size(self._stream.fileno()).columns if self._stream.isatty() else 0
        )
        # Once a line has wrapped, a carriage return no longer reaches its start.
        print(line[: (columns or _DEFAULT_COLUMNS) - 1], end=end, file=self._stream, flush=True)


_lock = threading.Lock()
_display: _Display | None = None


@contextmanager
def progress(name: str) -> Iterator[Stage]:
    """If the block takes more than a few seconds, shows that `name` is being built.

    with progress("loglik") as stage:
        stage("tracing")
    """
    block = _Block(name)

    def stage(text: str) -> None:
        block.stage = text

    if _is_silenced():
        yield stage
        return
    _enter(block)
    try:
        yield stage
    finally:
        _leave(block)


def _is_silenced() -> bool:
    text = os.environ.get("JAX_OPS_PROGRESS", "")
    if text not in ("", "0", "1"):
        raise ValueError(f"JAX_OPS_PROGRESS is {text!r}, but must be 0, 1 or unset")
    return text == "0" or sys.stderr is None


def _enter(block: _Block) -> None:
    global _display
    with _lock:
        if _display:
            _display.blocks.append(block)
        else:
            _display = _Display(block, sys.stderr)
            _display.start()


def _leave(block: _Block) -> None:
    global _display
    with _lock:
        assert _display
        if _display.blocks == [block]:
            display, _display = _display, None
            display.end()
        else:
            _display.blocks.remove(block)
