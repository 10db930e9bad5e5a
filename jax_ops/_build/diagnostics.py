"""Shortens what a compiler says about a kernel, and adds what to do about it.

A kernel is a template that the headers instantiate for each dtype and vector width, so one slip
comes back several times, each under a dozen frames of the headers' own. This keeps each error once,
with the user's lines that led to it. It reads the formats of GCC, Clang and nvcc.
"""

import re
import signal
from dataclasses import dataclass, field

_MOST_ERRORS = 8
_MOST_NOTES = 3

_LOCATED = re.compile(r"(?P<place>\S.*?(?::\d+(?::\d+)?|\(\d+\))): +(?P<text>.*)")
_ERROR = re.compile(r"(fatal |catastrophic )?error\b")
_OUR_HEADER = re.compile(r"include/jax_ops/\S+\.(h|cuh)\b")
_NVCC_FRAME = re.compile(r" +(?:detected during )?instantiation of .* at line (\d+)(?: of (.*))?")

# What a compiler or linker says, and what to do about it.
_ADVICE = {
    ("undefined reference", "undefined symbol", "Undefined symbols"): (
        "Add the source that defines the symbol, or name its library in ldflags."
    ),
    ("cannot find -l", "unable to find library", "library not found"): (
        "Add the library's folder to ldflags as -L<folder>."
    ),
    ("No such file or directory", "file not found"): (
        "If a header is missing, add its folder to include_dirs."
    ),
    ("unsupported GNU version", "unsupported clang version"): (
        "Set CXX to a compiler that this nvcc supports."
    ),
    ("Unsupported gpu architecture",): (
        "Set JAX_OPS_CUDA_ARCHS to architectures that `nvcc --list-gpu-arch` shows."
    ),
    ("__host__ function", "in device code"): (
        "Mark functions that run on the GPU with JO_FN, or set JAX_OPS_CUDA=0 to build C++ "
        "sources for the CPU alone."
    ),
    ("jo::Sym",): (
        "An .elementwise body runs on vectors and symbols: call jo::exp, not std::exp, and choose "
        "with jo::select, not with `if` or `?:`. An .each kernel may do either."
    ),
    ("jo::Lanes<",): (
        "In jo::for_lanes and jo::sum, the index stands for several positions. It indexes views, "
        "which then give a jo::Vec, and is no number."
    ),
}

_OUT_OF_MEMORY = "The compiler was killed, or ran out of memory. Free some, and try again."
# The same for faults of the machine, in the words of C libraries, compilers and zig.
_MACHINE_ADVICE = {
    ("No space left", "quota exceeded", "File too large", "NoSpaceLeft", "DiskQuota"): (
        "The build ran out of disk space. Free some, or set JAX_OPS_CACHE_DIR to another folder."
    ),
    ("out of memory", "memory exhausted", "Cannot allocate memory", "Killed", "OutOfMemory"): (
        _OUT_OF_MEMORY
    ),
    ("Permission denied", "Read-only file system", "Input/output error", "AccessDenied"): (
        "The compiler could not use a file. If that is in the build cache, set JAX_OPS_CACHE_DIR "
        "to a writable folder."
    ),
    ("Too many open files",): "Raise the limit on open files, with `ulimit -n`.",
}


def advice(output: str) -> str:
    return _first_fix(_ADVICE, output)


def machine_advice(output: str, status: int) -> str:
    return _OUT_OF_MEMORY if status == -signal.SIGKILL else _first_fix(_MACHINE_ADVICE, output)


def blames_source(output: str) -> bool:
    """Whether there is an error at a source line, and of the source's own making."""
    # GCC reports a failed write at whichever line it had reached, and zig at the first.
    messages = (error.lines[0].removeprefix(error.place) for error in _errors(output))
    return any(not _first_fix(_MACHINE_ADVICE, message) for message in messages)


def _first_fix(table: dict[tuple[str, ...], str], output: str) -> str:
    return next((fix for signs, fix in table.items() if any(s in output for s in signs)), "")


@dataclass
class _Error:
    place: str
    lines: list[str]
    callers: list[str]
    notes: list[list[str]] = field(default_factory=list)

    @property
    def is_ours(self) -> bool:
        return bool(_OUR_HEADER.search(self.place))

    @property
    def is_assertion(self) -> bool:
        return bool(re.search("static.assert", self.lines[0]))

    def render(self) -> list[str]:
        said = [*self.lines, *(line for note in self.notes[:_MOST_NOTES] for line in note)]
        if self.is_ours and self.is_assertion:
            said = said[:1]  # Its text was written for users, and its condition was not.
        users = [place for place in dict.fromkeys(self.callers) if not _OUR_HEADER.search(place)]
        return [*said, *(f"  used at {place}" for place in users)]


def shorten(output: str) -> str:
    """The first distinct errors. Output that has no error at a source line comes back whole."""
    kept: dict[str, _Error] = {}
    for error in _errors(output):
        # After one error, those in the headers follow from it.
        if not kept or not error.is_ours or error.is_assertion:
            kept.setdefault(error.place, error)
    shown = list(kept.values())[:_MOST_ERRORS]
    return "\n".join(line for error in shown for line in error.render()) or output


def _errors(output: str) -> list[_Error]:
    errors: list[_Error] = []
    current: _Error | None = None
    callers: list[str] = []  # GCC names them before the error, the others after it.
    quote: list[str] = []  # Where the source lines under a message go.
    for line in output.splitlines():
        located = _LOCATED.fullmatch(line)
        if frame := _NVCC_FRAME.fullmatch(line):
            if current and frame[2]:
                current.callers.append(f"{frame[2].strip()}({frame[1]})")
        elif re.match(r"In file included from |\S+: (In|At) |\d+ (error|warning)", line):
            quote = []
        elif not located or re.match(r" *\d* \|", line):
            quote += [line] if line.strip() not in ("", "detected during:") else []
        else:
            place, text, quote = located["place"], located["text"], []
            if _ERROR.match(text):
                quote = [line]
                current, callers = _Error(place, quote, callers), []
                errors.append(current)
            elif text.startswith("warning"):
                current, callers = None, []
            elif text.startswith(("required ", "recursively required ")):
                callers.append(place)
            elif current and text.startswith("note: in instantiation"):
                current.callers.append(place)
            elif current and text.startswith("note") and "(skipping" not in text:
                quote = [line]
                current.notes.append(quote)
    return errors
