"""jo.elementwise: a body becomes a functor, for the host compiler and for NVRTC."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops import _bridge, _build
from jax_ops._base import _dtypes
from jax_ops._base.errors import BuildError, SchemaError
from jax_ops._build import host
from jax_ops._core.op import Op
from jax_ops._core.pickling import picklable
from jax_ops._frontends.served import combinations
from jax_ops._frontends.strings import cxx, device
from jax_ops._native import binary, complex_results, declarations, registry
from jax_ops._native.abi import Purpose, Role
from jax_ops._native.signature import elementwise_dtypes
from jax_ops._schema import Attribute, Schema, parse

_ATTRIBUTE_TYPES = {
    "bool": "bool",
    "int": "int64_t",
    "float": "double",
    "dtype": "jo::DType",
    "str": "std::string_view",
}
# The words of C++ that a schema might use for a name, and the body's number type.
_RESERVED = re.compile(
    "X|auto|bool|case|catch|char|compl|const|default|delete|do|double|enum|explicit|export|extern|"
    "false|float|friend|goto|inline|int|long|mutable|namespace|new|operator|private|protected|"
    "public|register|short|signed|sizeof|static|struct|switch|template|this|throw|true|typedef|"
    "typename|union|unsigned|using|virtual|void|volatile|xor"
)


@picklable
def elementwise(schema: str, body: str, *, dtypes: Sequence[DTypeLike] | None = None) -> Op:
    """Compiles `body`, the C++ statements that compute one element, into an op with derivatives.

        swish = jo.elementwise("swish(x: T, *, beta: float) -> T", "return x * sigmoid(beta * x);")

    The schema's names and all of the namespace `jo` are in scope. `dtypes` lists what the body is
    compiled for, by default the four float dtypes.
    """
    parsed = parse(schema)
    body = cxx.checked_text(parsed, "the body", body)
    _check(parsed, body)
    computed = _computed(parsed, dtypes)
    listed = _listed(computed, dtypes)
    functor = _functor(parsed, body)

    digests, declared = [], list[_bridge.Declaration]()
    on_device = device.is_wanted() and all(attr.kind != "str" for attr in parsed.attrs)
    if reason := device.obstacle() if on_device else None:
        on_device = False
        if not _has_host_compiler():
            problem = f"its CUDA kernel cannot run here: {reason}. A C++ compiler would also do"
            raise BuildError(parsed.explain(problem))
    with cxx.pointing_into(parsed, "body", body):
        if not on_device or _has_host_compiler():
            source = _build.stage(_host_source(parsed, functor, listed), ".cc", parsed.name)
            digest, ops = binary.read_ops(_build.build(source, name=parsed.name), True)
            digests.append(digest)
            declared += ops
        if on_device:
            digest, kernels = _device_kernels(replace(computed, name=parsed.name), functor, listed)
            # Only the host's recording shows whether dual numbers may follow such a branch.
            if not declared and re.search(r"\b(any|all)\s*\(", cxx.without_comments(body)):
                kernels = [kernel for kernel in kernels if kernel.purpose == Purpose.VALUE]
            digests.append(digest)
            declared.append(_bridge.Declaration(str(parsed), kernels))
    origin = registry.Origin("elementwise", registry.digest(*digests), cxx.meaning(body))
    op = declarations.define(origin, declared)[parsed.name]
    if reason:
        op.obstacles["cuda"] = lambda: reason
    return Op(op)


def _check(schema: Schema, body: str) -> None:
    def fail(problem: str) -> None:
        raise SchemaError(schema.explain(problem))

    for spec in (*schema.args, *schema.results):
        if not spec.key and (spec.dims != () or spec.optional or spec.is_list):
            fail(f"an elementwise body has plain numbers, but {spec.name} is {spec.type}")
    if sum(arg.key for arg in schema.args) > 1:
        fail("an elementwise body takes one Key, and draws from it at will")
    for name in (*(arg.name for arg in schema.args), *(attr.name for attr in schema.attrs)):
        if _RESERVED.fullmatch(name):
            fail(f"{name} has a meaning of its own in the body's C++. Give it another name")
    if not re.search(r"\breturn\b", cxx.without_comments(body)):
        problem = 'the body returns nothing. Write statements, as in "return 2 * x;"'
        raise ValueError(schema.explain(problem))


def _computed(schema: Schema, dtypes: Sequence[DTypeLike] | None) -> Schema:
    """The schema as the body sees it: on real numbers, a complex result is two."""
    given = [dtype for row in combinations(schema, dtypes, _dtypes.FLOATS) for dtype in row]
    is_real = bool(given) and all(dtype.kind != "c" for dtype in given)
    return complex_results.split(schema) if is_real and complex_results.applies(schema) else schema


def _listed(schema: Schema, dtypes: Sequence[DTypeLike] | None) -> list[np.dtype]:
    """The dtypes that some call computes in. A schema of fixed dtypes needs just one."""
    rows = combinations(schema, dtypes, _dtypes.FLOATS)
    listed = list(dict.fromkeys(dtype for row in rows for dtype in row)) or list(_dtypes.CODES)
    try:
        used = elementwise_dtypes(schema, listed).values()
    except SchemaError:
        problem = f"its arrays compute in none of {', '.join(map(str, listed))}. Give it dtypes="
        raise SchemaError(schema.explain(problem)) from None
    return listed if schema.variables else list(used)


def _has_host_compiler() -> bool:
    try:
        return bool(host.find_compiler())
    except BuildError:
        return False


def _attribute_type(attr: Attribute) -> str:
    text = _ATTRIBUTE_TYPES[attr.kind]
    text = f"jo::List<{text}>" if attr.is_list else text
    return f"jo::Optional<{text}>" if attr.optional else text


def _functor(schema: Schema, body: str) -> str:
    """It lies inside `jo`, whose functions then hide those of C and CUDA that share their names."""
    params = [f"{'jo::Random<X>&' if arg.key else 'X'} {arg.name}" for arg in schema.args]
    params += [f"{_attribute_type(attr)} {attr.name}" for attr in schema.attrs]
    return (
        f"namespace jo {{\n{cxx.GENERATED}struct UserBody {{\n"
        f"template <class X> JO_FN auto operator()({', '.join(params)}) const {{\n"
        f"{cxx.line_marker(schema)}{body}\n}}\n{cxx.GENERATED}}};\n}}\n"
    )


def _host_source(schema: Schema, functor: str, listed: Sequence[np.dtype]) -> str:
    # A schema's text is printable ASCII, for which JSON's escapes are those of C++.
    op = f"m.op({json.dumps(str(schema))})"
    kernel = f"elementwise<{', '.join(map(cxx.type_of, listed))}>(jo::UserBody())"
    return f"#include <jax_ops/op.h>\n{functor}JO_LIBRARY(m) {{ {op}.{kernel}; }}\n"


def _device_kernels(
    schema: Schema, functor: str, listed: Sequence[np.dtype]
) -> tuple[str, list[_bridge.Kernel]]:
    source = f"#include <jax_ops/nvrtc/elementwise.h>\n{functor}"
    launches = []
    for dtype in listed:
        for step, launch in _launches(schema, dtype):
            arguments = f"jo::detail::{step}, jo::UserBody, {cxx.type_of(dtype)}"
            source += f"{launch.header('__launch_bounds__(256)')} {{\n"
            source += f"  jo::detail::run_elementwise<{arguments}>(jo_launch);\n}}\n"
            launches.append(launch)
    return device.build(schema.name, source, launches)


def _launches(schema: Schema, dtype: np.dtype) -> Iterator[tuple[str, device.Launch]]:
    """The steps of detail/body.h that a dtype has, as OpBuilder::add_body chooses them."""
    code, key = _dtypes.CODES[dtype], _dtypes.CODES[np.dtype(np.uint32)]
    params = [
        device.Param(Role.KEY, key, 1) if arg.key else device.Param(Role.IN, code)
        for arg in schema.args
    ]
    params += map(device.attribute_param, schema.attrs)
    params += [device.Param(Role.OUT, code)] * len(schema.outputs)
    value = device.Launch(
        f"jax_ops_{schema.name}_{dtype}",
        tuple(params),
        len(schema.args),
        len(schema.outputs),
        trailing=0,
        dtypes=(code,),
        width=min(16 // dtype.itemsize, 8),
    )
    yield "ValueStep", value
    numbers = sum(not arg.key for arg in schema.args)
    if numbers and jnp.issubdtype(dtype, jnp.floating):
        linear = max(numbers, len(schema.outputs))
        derivative = value._replace(
            symbol=f"{value.symbol}_derivative",
            purpose=Purpose.DERIVATIVE,
            args=value.args + linear,
            results=linear,
            trailing=1,
        )
        yield "DerivativeStep", derivative
