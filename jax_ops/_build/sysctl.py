"""Asks macOS about the machine. A name that it does not know gives an empty text, or 0."""

import ctypes
import sys


def text(name: str) -> str:
    return _read(name).rstrip(b"\0").decode()


def number(name: str) -> int:
    return int.from_bytes(_read(name), sys.byteorder)


def _read(name: str) -> bytes:
    value = ctypes.create_string_buffer(4096)
    size = ctypes.c_size_t(len(value))
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
