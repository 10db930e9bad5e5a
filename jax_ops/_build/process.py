"""Runs compilers side by side, and leaves none running."""

import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from jax_ops._base.errors import BuildError
from jax_ops._build import diagnostics, zig
from jax_ops._build.capacity import usable_cores


class NoCompilerError(BuildError):
    """The compiler is missing, too old or does not start, so nothing is known about the sources."""


class SourceError(BuildError):
    """The compiler ran to its end, and found an error at a line of the sources."""


class BuildTimeoutError(BuildError):
    """A build ran past its time limit, and was ended."""


@dataclass(frozen=True)
class Deadline:
    """A time limit in seconds, counted from when this is made."""

    limit: float
    start: float = field(default_factory=time.monotonic)

    def seconds_left(self) -> float:
        return max(self.start + self.limit - time.monotonic(), 0)

    def missed(self, purpose: str) -> BuildTimeoutError:
        return BuildTimeoutError(f"Could not {purpose} within the time limit of {self.limit:g} s.")


UNLIMITED = Deadline(math.inf)


@dataclass(frozen=True)
class Command:
    purpose: str  # Completes "Could not ...".
    words: Sequence[str]
    temporary_folder: Path


def run(
    commands: Sequence[Command], verbose: bool = False, deadline: Deadline = UNLIMITED
) -> list[str]:
    """Runs the commands, one a core, and returns what each printed. The first failure ends all."""
    outputs = [""] * len(commands)
    waiting = deque(enumerate(commands))
    running: dict[int, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
    with ExitStack() as cleanup, _process_group() as group:
        while waiting or running:
            while waiting and len(running) < usable_cores():
                index, command = waiting.popleft()
                if verbose:
                    print(shlex.join(command.words), file=sys.stderr, flush=True)
                log: IO[bytes] = cleanup.enter_context(
                    tempfile.TemporaryFile(dir=command.temporary_folder)
                )
                running[index] = cleanup.enter_context(_start(command, log, group)), log
            time.sleep(0.002)
            for index, (process, log) in list(running.items()):
                if process.poll() is None:
                    if not deadline.seconds_left():
                        raise deadline.missed(commands[index].purpose)
                    continue
                del running[index]
                log.seek(0)
                outputs[index] = log.read().decode(errors="replace")
                if process.returncode:
                    raise _failure(commands[index], process.returncode, outputs[index], verbose)
                if verbose:
                    print(outputs[index], end="", file=sys.stderr, flush=True)
    return outputs


@contextmanager
def _process_group() -> Iterator[int]:
    """A group whose members are killed at the end of the block, or of Python.

    Its leader is a shell that waits on a pipe from Python. However Python ends, even by SIGKILL,
    the pipe closes, and the shell kills the group. So no signal handler is needed.
    """
    words = ["/bin/sh", "-c", "read nothing; kill -s KILL 0"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            # macOS refuses to signal a group whose members have all ended.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(leader.pid, signal.SIGKILL)


def environment(temporary_folder: Path) -> dict[str, str]:
    """The variables that a compiler runs with."""
    # What a compiler says is parsed, so it must not be translated.
    own = {"TMPDIR": str(temporary_folder), "LANGUAGE": "C"}
    return {**os.environ, **own, **zig.environment(temporary_folder)}


def _start(command: Command, log: IO[bytes], group: int) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command.words,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment(command.temporary_folder),
            process_group=group,
        )
    except OSError as error:
        raise NoCompilerError(
            f"Could not start {command.words[0]}: {error.strerror}. "
            "Set CXX (or CUDACXX, for nvcc) to a working compiler."
        ) from None


def _failure(command: Command, status: int, output: str, verbose: bool) -> BuildError:
    ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    short = diagnostics.shorten(output)
    rejected = status > 0 and diagnostics.blames_source(output)
    machine_advice = "" if rejected else diagnostics.machine_advice(output, status)
    paragraphs = [
        f"Could not {command.purpose}: {Path(command.words[0]).name} {ending}.",
        (output if verbose else short).strip(),
        machine_advice or diagnostics.advice(short),
        f"Command: {shlex.join(command.words)}"
        if verbose or short == output
        else "verbose=True, or --verbose, shows the command and all that the compiler said.",
    ]
    return (SourceError if rejected else BuildError)("\n\n".join(filter(None, paragraphs)))
