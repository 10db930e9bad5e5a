"""Serves a stored program whose kernel is not loaded, from the description that it holds."""

from jax_ops import _compiler
from jax_ops._compiler import Malformed, Unsupported
from jax_ops._frontends.kernel import format2
from jax_ops._frontends.kernel.native import Native
from jax_ops._native import registry


def _find(wanted: registry.Wanted) -> None:
    if wanted.meaning == registry.IN_NAME:
        return format2.find(wanted)
    if wanted.meaning[:1] != registry.IN_NAME:
        return None
    try:
        _, text, items = (*wanted.meaning, "")[:3]
        if not (items.isdecimal() and len(items) < 20 and int(items)):
            raise Malformed("its number of items is missing")
        native = Native(_compiler.read(text, wanted.op), wanted.platform)
        if str(native.schema) != wanted.schema:
            raise Malformed("it does not match the types of the call")
        native.kernel(int(items))
    except Malformed as error:
        raise LookupError(
            f"the description of the kernel {wanted.op[:80]!r} in this program is damaged, or is "
            f"from a later jax_ops: {error}. Export the program again"
        ) from None
    except Unsupported as error:
        raise LookupError(
            f"the kernel {wanted.op} of this program cannot be built here: {error}. Or open the "
            "library that `jax-ops build` made of it with jo.load"
        ) from None
    return None


registry.FINDERS.append(_find)
