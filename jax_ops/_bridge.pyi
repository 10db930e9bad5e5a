from collections.abc import Callable, Mapping, Sequence
from typing import Any

ABI_VERSION: int

class Param:
    role: int
    dtype: int
    rank: int
    is_optional: int
    is_list: int
    handling: int

class Kernel:
    platform: int
    form: int
    purpose: int
    traits: int
    dtypes: list[int]
    params: list[Param]

class Declaration:
    schema: str
    kernels: list[Kernel]
    properties: list[tuple[str, str]]
    def __init__(self, schema: str, kernels: Sequence[Kernel], /) -> None: ...

def __getattr__(name: str) -> Any: ...  # What extension.h lets other files add.
def open_library(path: bytes, /) -> list[Declaration]: ...
def trace(kernel: Kernel, attrs: str, named: Mapping[str, str], /) -> list[tuple[str, Any]]: ...
def handlers(platform: int, for_graphs: bool = False) -> dict[str, Any]: ...
def set_resolver(resolve: Callable[[str, str, str, str, int], tuple[str, str]], /) -> None: ...
def register_kernel(
    library: str, schema: str, variant: str, hash: str, kernel: Kernel, dtypes: Sequence[int], /
) -> None: ...
