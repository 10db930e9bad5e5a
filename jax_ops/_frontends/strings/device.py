"""Turns generated CUDA source into kernels that the bridge launches."""

import functools
import hashlib
from typing import Any, NamedTuple

from jax_ops import _bridge
from jax_ops._base import _dtypes, _jax
from jax_ops._build import nvrtc
from jax_ops._build.cuda import cuda_setting
from jax_ops._native.abi import Purpose, Role
from jax_ops._schema import Attribute

# The bridge reads JO_CHECK's verdict, at the cost of a wait, only from a program that has this.
_ERROR_RECORD = """
extern "C" { __device__ void* jax_ops_error_record = &jo::detail::device_error; }
"""

_NUMBERS = {"bool": "bool", "int": "int64", "float": "float64"}


class Param(NamedTuple):
    """JoParam of abi.h."""

    role: int
    dtype: int = 0
    rank: int = 0
    is_optional: bool = False
    is_list: bool = False


class Launch(NamedTuple):
    """How to launch one kernel. The fields are those of Launcher in cuda_launcher.cc."""

    symbol: str
    params: tuple[Param, ...]
    args: int
    results: int
    trailing: int
    purpose: int = Purpose.VALUE
    dtypes: tuple[int, ...] = ()
    width: int = 0
    stacks_items: bool = False
    unfilled: tuple[int, ...] = ()
    item_bytes: int | None = None
    threads: int = 0
    block_items: int = 1
    phases: tuple[int, ...] = ()

    def header(self, qualifiers: str = "") -> str:
        """The kernel's declaration, whose parameter is `jo_launch`."""
        values = sum(param.role >= Role.NUMBER for param in self.params) + self.trailing
        launch = f"jo::detail::Launch<{self.args}, {self.results}, {values}>"
        parameter = f"const {launch} __grid_constant__ jo_launch"
        return f'extern "C" __global__ void {qualifiers} {self.symbol}({parameter})'


def attribute_param(attr: Attribute) -> Param:
    if attr.kind == "dtype":
        return Param(Role.DTYPE, 0, 0, attr.optional, attr.is_list)
    code = _dtypes.CODES[_dtypes.BY_NAME[_NUMBERS[attr.kind]]]
    return Param(Role.NUMBER, code, 0, attr.optional, attr.is_list)


def is_wanted() -> bool:
    forced = cuda_setting()
    return _jax.has_cuda_device() if forced is None else forced


def obstacle() -> str | None:
    """Why not to compile a user's string. JAX_OPS_CUDA=1 insists, and gets the build's error."""
    return None if cuda_setting() else nvrtc.obstacle()


def build(
    name: str, source: str, launches: list[Launch], *, may_fuse: bool = True
) -> tuple[str, list[_bridge.Kernel]]:
    """Returns a hash of the code, and a kernel for each launch. `may_fuse` is NVRTC's --fmad."""
    has_checks = "JO_CHECK" in source
    text = source + _ERROR_RECORD if has_checks else source
    images = nvrtc.compile_cuda(text, name, may_fuse=may_fuse)
    digest = hashlib.sha256(b"".join(images)).hexdigest()[:32]
    return digest, [_kernel(_module(images), launch, has_checks) for launch in launches]


# The bridge keeps both of these for good, so an op that is defined again reuses them.
@functools.cache
def _module(images: tuple[bytes, ...]) -> Any:
    return _bridge.CudaModule(images)


@functools.cache
def _kernel(module: Any, launch: Launch, has_checks: bool) -> _bridge.Kernel:
    return _bridge.cuda_kernel(module, **launch._asdict(), has_checks=has_checks)
