"""Reads the headers of a shared library: ELF on Linux, and Mach-O on macOS.

An image is the code for one platform. A file is one image, or on macOS it may hold several.
"""

import platform
import struct
import sys
from typing import NamedTuple

_ELF = b"\x7fELF\x02\x01"
_MACH_O = b"\xcf\xfa\xed\xfe"
_UNIVERSAL = b"\xca\xfe\xba\xbe"
_LC_SEGMENT_64 = 0x19
_ELF_CPUS = {62: "x86-64", 183: "arm64"}
_MACH_O_CPUS = {0x1000007: "x86-64", 0x100000C: "arm64"}
_PYTHON_CPUS = {"x86_64": "x86-64", "aarch64": "arm64", "arm64": "arm64"}
_OTHER_CPU = "another CPU's"


class Image(NamedTuple):
    platform: str  # Such as "arm64 macOS".
    contents: bytes


class CutShortError(Exception):
    """The headers tell of more bytes than the file has."""


def this_platform() -> str:
    cpu = _PYTHON_CPUS.get(platform.machine(), _OTHER_CPU)
    return f"{cpu} {'macOS' if sys.platform == 'darwin' else 'Linux'}"


def images_in(contents: bytes) -> list[Image]:
    """A format that is not known here is left for the system's loader to judge."""
    try:
        if contents.startswith(_ELF):
            return [_elf(contents)]
        if contents.startswith(_MACH_O):
            return [_mach_o(contents)]
        if contents.startswith(_UNIVERSAL):
            (count,) = struct.unpack_from(">I", contents, 4)
            spans = (struct.unpack_from(">II", contents, 16 + 20 * k) for k in range(count))
            return [_mach_o(contents[start : start + size]) for start, size in spans]
    except struct.error:
        raise CutShortError from None
    return [Image(this_platform(), contents)]


def _elf(contents: bytes) -> Image:
    cpu, sections, size, count = struct.unpack_from("<18xH20xQ10xHH", contents)
    if sections + size * count > len(contents):  # The table of sections comes last.
        raise CutShortError
    return Image(f"{_ELF_CPUS.get(cpu, _OTHER_CPU)} Linux", contents)


def _mach_o(contents: bytes) -> Image:
    cpu, commands = struct.unpack_from("<4xI8xI", contents)
    at = 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", contents, at)
        if kind == _LC_SEGMENT_64:
            start, length = struct.unpack_from("<QQ", contents, at + 40)
            if start + length > len(contents):
                raise CutShortError
        at += size
    return Image(f"{_MACH_O_CPUS.get(cpu, _OTHER_CPU)} macOS", contents)
