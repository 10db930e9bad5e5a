"""Runs compilers side by side, and leaves none running."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from jax_ops._base.errors import BuildError
from jax_ops._build import diagnostics


@dataclass(frozen=True)
class Command:
    purpose: str  # Completes "Could not ...".
    words: Sequence[str]
    temporary_folder: Path


def run(commands: Sequence[Command], verbose: bool = False) -> list[str]:
    """Runs the commands, one a core, and returns what each printed. The first failure ends all."""
    outputs = [""] * len(commands)
    waiting = deque(enumerate(commands))
    running: dict[int, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
    with ExitStack() as cleanup:
        while waiting or running:
            while waiting and len(running) < _cores():
                index, command = waiting.popleft()
                if verbose:
                    print(shlex.join(command.words), file=sys.stderr, flush=True)
                log: IO[bytes] = cleanup.enter_context(
                    tempfile.TemporaryFile(dir=command.temporary_folder)
                )
                process = _start(command, log)
                cleanup.callback(_end, process)
                running[index] = process, log
            time.sleep(0.002)
            for index, (process, log) in list(running.items()):
                if process.poll() is None:
                    continue
                del running[index]
                log.seek(0)
                outputs[index] = log.read().decode(errors="replace")
                if process.returncode:
                    raise _failure(commands[index], process.returncode, outputs[index], verbose)
                if verbose:
                    print(outputs[index], end="", file=sys.stderr, flush=True)
    return outputs


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _start(command: Command, log: IO[bytes]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command.words,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, "TMPDIR": str(command.temporary_folder)},
            start_new_session=True,  # So that one signal reaches the driver and its children.
        )
    except OSError as error:
        raise BuildError(
            f"Could not start {command.words[0]}: {error.strerror}. "
            "Set CXX (or CUDACXX, for nvcc) to a working compiler."
        ) from None


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _failure(command: Command, status: int, output: str, verbose: bool) -> BuildError:
    ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    short = diagnostics.shorten(output)
    paragraphs = [
        f"Could not {command.purpose}: {Path(command.words[0]).name} {ending}.",
        (output if verbose else short).strip(),
        diagnostics.advice(short),
        f"Command: {shlex.join(command.words)}"
        if verbose or short == output
        else "verbose=True, or --verbose, shows the command and all that the compiler said.",
    ]
    return BuildError("\n\n".join(filter(None, paragraphs)))
