"""A derivative as a primitive: a linear map that knows several ways to compute itself.

JAX builds reverse mode by transposing the JVP, so at the time of the JVP rule nobody knows which
mode is wanted, nor to what order. The rule therefore binds `derivative_p`, which only records the
*ways* that could compute the map, forward and backward. Transposing swaps the two lists.
Batching and differentiating map over them, so every order has the whole ladder to fall back on.
Lowering runs the first way that can be traced and that has kernels for the platform.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_ops._base import _jax
from jax_ops._core import primitive
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays, Gaps, Unavailable

Way = Callable[[Arrays, Gaps], Gaps]  # Takes the residuals and the linear inputs.


class Subject(Protocol):
    """What is differentiated, as errors name it. For an op, its schema."""

    @property
    def name(self) -> str: ...
    def explain(self, problem: str) -> str: ...


@dataclass(frozen=True, eq=False, repr=False)
class Linear:
    subject: Subject
    inputs: tuple[_jax.Aval, ...]
    outputs: tuple[_jax.Aval, ...]
    forward: tuple[Way, ...]
    backward: tuple[Way, ...]
    reverse: bool = False  # Whether `forward` computes cotangents.
    order: int = 1
    arguments: tuple[str, ...] = ()  # The names of those that are differentiated, for errors.
    _resolved: dict[str, _jax.Traced] = field(default_factory=dict, init=False)

    def __call__(self, residuals: Arrays, inputs: Gaps) -> Gaps:
        present = [x is not None for x in inputs]
        if not any(present) or not self.outputs:
            return [None] * len(self.outputs)
        linear = self if all(present) else self._restricted(present)
        return derivative_p.bind(*residuals, *select(present, inputs), linear=linear)

    def transposed(self) -> "Linear":
        return Linear(
            self.subject,
            self.outputs,
            self.inputs,
            self.backward,
            self.forward,
            not self.reverse,
            self.order,
            self.arguments,
        )

    def _restricted(self, present: Sequence[bool]) -> "Linear":
        def forward(way: Way) -> Way:
            return lambda residuals, xs: way(residuals, spread(present, xs))

        def backward(way: Way) -> Way:
            return lambda residuals, ys: select(present, way(residuals, ys))

        return replace(
            self,
            inputs=tuple(select(present, self.inputs)),
            forward=tuple(map(forward, self.forward)),
            backward=tuple(map(backward, self.backward)),
        )

    def split(
        self, operands: Sequence[_jax.MaybeLinear]
    ) -> tuple[list[_jax.MaybeLinear], list[_jax.MaybeLinear]]:
        """Parts the primitive's operands into residuals and linear inputs."""
        count = len(operands) - len(self.inputs)
        return list(operands[:count]), list(operands[count:])

    def run(self, way: Way, *operands: jax.Array) -> list[jax.Array]:
        return instantiate(way(*self.split(operands)), self.outputs)

    def resolve(self, avals: Sequence[_jax.Aval], platform: str) -> _jax.Traced:
        reasons = []
        for way in self.forward if platform not in self._resolved else ():
            try:
                traced = _jax.Traced(lambda *xs, way=way: self.run(way, *xs), avals)
                _require_platform(traced.jaxpr, platform)
            except Unavailable as reason:
                reasons.append(str(reason))
            else:
                self._resolved[platform] = traced
                break
        if platform not in self._resolved:
            raise Unavailable(self._missing(reasons))
        return self._resolved[platform]

    def _missing(self, reasons: Sequence[str]) -> str:
        if self.order > 1:
            what = f"derivative of order {self.order} (hessian, or nested grad and jvp)"
            fix = "Add a reference with def_reference, or make its rule differentiable"
        elif self.reverse:
            what = "reverse-mode derivative (grad, vjp, jacrev)"
            fix = "Add a rule with def_vjp or .vjp in C++, or a reference with def_reference"
        else:
            what = "forward-mode derivative (jvp, jacfwd, linearize)"
            fix = "Add a rule with def_jvp or .jvp in C++, or a reference with def_reference"
        if self.arguments:
            what += f" by {' and '.join(self.arguments)}"
            fix += f". If it is linear in {' and '.join(self.arguments)}, def_transpose serves too"
        lines = [self.subject.explain(f"it has no {what}. {fix}")]
        lines += [
            "  " + reason.replace("\n", "\n  ") for reason in dict.fromkeys(reasons) if reason
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"{self.subject.name}.{'vjp' if self.reverse else 'jvp'}{self.order}"


def select(mask: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [value for keep, value in zip(mask, values) if keep]


def spread(mask: Sequence[bool], values: Sequence[Any], others: Sequence[Any] = ()) -> list[Any]:
    """The inverse of `select`. Gaps are None, or taken from `others`."""
    given = iter(values)
    return [next(given) if keep else others[k] if others else None for k, keep in enumerate(mask)]


def instantiate(values: Gaps, avals: Sequence[_jax.Aval]) -> list[jax.Array]:
    return [
        _jax.zeros(aval) if value is None else _jax.vary(value, _jax.varying_axes(aval))
        for value, aval in zip(values, avals)
    ]


def without_zeros(tangents: Sequence[_jax.MaybeLinear]) -> list[jax.Array | None]:
    return [None if type(t) is ad.Zero or t.dtype == jax.dtypes.float0 else t for t in tangents]


def with_zeros(tangents: Gaps, primals: Arrays) -> list[_jax.MaybeLinear]:
    pairs = zip(tangents, primals)
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) if t is None else t for t, x in pairs]


@contextmanager
def attempt(what: str) -> Iterator[None]:
    """Marks code in which JAX's refusal to differentiate only rules one way out."""
    try:
        yield
    except Unavailable:
        raise
    except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
        raise Unavailable(f"{what} failed: {error}") from error


def differentiate(
    function: Callable[..., Arrays], mask: Sequence[bool], what: str
) -> tuple[Way, Way]:
    """The forward and backward ways for `function(*residuals)`, in the masked residuals."""

    def partial(residuals: Arrays) -> Callable[..., Arrays]:
        traced = _jax.Traced(function, [jax.typeof(x) for x in residuals])
        return lambda *chosen: traced(*spread(mask, chosen, residuals))

    def forward(residuals: Arrays, tangents: Gaps) -> Gaps:
        chosen, body = select(mask, residuals), partial(residuals)
        dots = instantiate(tangents, [jax.typeof(x) for x in chosen])
        with attempt(f"forward mode through {what}"):
            return jax.jvp(body, chosen, dots)[1]

    def backward(residuals: Arrays, cotangents: Gaps) -> Gaps:
        body = partial(residuals)
        present = [cotangent is not None for cotangent in cotangents]
        with attempt(f"reverse mode through {what}"):
            ys, pullback = jax.vjp(lambda *xs: select(present, body(*xs)), *select(mask, residuals))
            return pullback(instantiate(select(present, cotangents), [jax.typeof(y) for y in ys]))

    return forward, backward


def _jvp(operands: Arrays, tangents: Arrays, *, linear: Linear) -> tuple[Arrays, Arrays]:
    # d(L(r) x) = L(r) dx + (dL(r)/dr x) dr, and the second term is again a Linear.
    outputs = derivative_p.bind(*operands, linear=linear)
    residuals, _ = linear.split(operands)
    residual_dots, input_dots = linear.split(without_zeros(tangents))
    total = linear(residuals, input_dots)
    mask = [dot is not None for dot in residual_dots] + [False] * len(input_dots)
    if any(mask):
        what = f"the derivative of {linear.subject.name}"
        pairs = [
            differentiate(lambda *xs, way=way: linear.run(way, *xs), mask, what)
            for way in linear.forward
        ]
        dots = select(mask, residual_dots)
        second = Linear(
            linear.subject,
            tuple(map(jax.typeof, dots)),
            linear.outputs,
            tuple(forward for forward, _ in pairs),
            tuple(backward for _, backward in pairs),
            order=linear.order + 1,
        )
        terms: Any = zip(total, second(operands, dots))
        total = [b if a is None else ad.add_jaxvals(a, b) for a, b in terms]
    return outputs, with_zeros(total, outputs)


def _transpose(cotangents: Arrays, *operands: _jax.MaybeLinear, linear: Linear) -> Gaps:
    residuals, inputs = linear.split(operands)
    if any(map(ad.is_undefined_primal, residuals)):
        problem = "its derivative is not linear in the point where it is taken, so has no transpose"
        raise NotImplementedError(linear.subject.explain(problem))
    pulled = linear.transposed()(residuals, without_zeros(cotangents))
    wanted = [y if ad.is_undefined_primal(x) else None for x, y in zip(inputs, pulled)]
    return [None] * len(residuals) + wanted


def _batch(
    axis: _jax.Axis, operands: Arrays, dims: Sequence[int | None], *, linear: Linear
) -> tuple[Arrays, list[int]]:
    residual_dims, input_dims = linear.split(dims)
    output_dims = [0] * len(linear.outputs)

    def mapped(way: Way, in_dims: Sequence[int | None], residuals: Arrays, xs: Gaps) -> Gaps:
        in_axes = residual_dims, [None if x is None else dim for x, dim in zip(xs, in_dims)]
        run = jax.vmap(lambda *args: list(way(*args)), in_axes, axis_size=axis.size)
        return run(list(residuals), list(xs))

    def forward(way: Way) -> Way:
        return lambda residuals, xs: mapped(way, input_dims, residuals, xs)

    def backward(way: Way) -> Way:
        def run(residuals: Arrays, ys: Gaps) -> Gaps:
            pairs = zip(mapped(way, output_dims, residuals, ys), input_dims)
            return [
                x if x is None else x.sum(0) if d is None else jnp.moveaxis(x, 0, d)
                for x, d in pairs
            ]

        return run

    batched = replace(
        linear,
        inputs=tuple(map(jax.typeof, linear.split(operands)[1])),
        outputs=tuple(_jax.with_mapped_axis(aval, axis) for aval in linear.outputs),
        forward=tuple(map(forward, linear.forward)),
        backward=tuple(map(backward, linear.backward)),
    )
    return derivative_p.bind(*operands, linear=batched), output_dims


def _expand(platform: str, _: int, *operands: jax.Array, linear: Linear) -> Arrays:
    try:
        return linear.resolve([jax.typeof(x) for x in operands], platform)(*operands)
    except Unavailable as error:
        raise NotImplementedError(str(error)) from None


def _require_platform(jaxpr: _jax.Jaxpr, platform: str) -> None:
    for equation in _jax.equations(jaxpr):
        if equation.primitive is derivative_p:
            equation.params["linear"].resolve([var.aval for var in equation.invars], platform)
        elif equation.primitive is primitive.call_p:
            primitive.require_platform(equation.params["call"], platform)
        elif equation.primitive.name == "custom_lin":
            raise Unavailable("a jax.custom_vjp function has no forward mode")
        elif equation.primitive is saved_p:
            call = equation.params["call"]
            if not primitive.has_kernel(call, platform):
                raise Unavailable(f"its rule reads a saved result, and {platform} has no kernel")


derivative_p = _jax.new_primitive("jax_ops_derivative", lambda *_, linear: linear.outputs, "linear")
_jax.lower_as(derivative_p, _expand)
_jax.def_batching(derivative_p, _batch)
ad.primitive_jvps[derivative_p] = _jvp
ad.primitive_transposes[derivative_p] = _transpose


# A saved result's tangent is a placeholder, and a reference leaves the result itself unset. So a
# rule reads it through this identity, which rules that way out wherever either would matter.
def _saved_jvp(*_: object, call: Call, name: str) -> NoReturn:
    raise Unavailable(f"its rule reads the saved result {name}, whose derivative is unknown")


saved_p = _jax.new_primitive("jax_ops_saved", lambda aval, **_: [aval])
_jax.lower_as(saved_p, lambda _platform, _devices, array, **_: [array])
_jax.def_batching(
    saved_p, lambda _, arrays, dims, **params: (saved_p.bind(*arrays, **params), dims)
)
ad.primitive_jvps[saved_p] = _saved_jvp
