"""A call's flat arrays as a rule sees them: one value for each array of the schema."""

from collections.abc import Iterable, Sequence

import jax

from jax_ops._core import storage
from jax_ops._core.call import Call
from jax_ops._core.definition import Arrays
from jax_ops._core.storage import Value
from jax_ops._schema import Array

Flat = list[jax.Array | None]


class View:
    """A (co)tangent of a sparse matrix is a matrix with the same structure.

    With `on_parts`, as for a rule that is itself an op, matrices stay in their parts, and results
    come as a plain tuple.
    """

    def __init__(
        self, call: Call, operands: Arrays, results: Arrays = (), on_parts: bool = False
    ) -> None:
        self._call, self._on_parts = call, on_parts
        self._schema = schema = call.schema if on_parts else call.schema.declared
        self.inputs = storage.join(schema.args, call.inputs(operands))
        self.named = dict(zip((arg.name for arg in schema.args), self.inputs))
        self._outputs = storage.join(schema.outputs, call.grouped(results), self.named)

    @property
    def outputs(self) -> Value:
        """The results, with the saved ones."""
        return self._outputs if self._on_parts else self._call.op.as_outputs(*self._outputs)

    def flags(self, flat: Iterable[bool]) -> tuple[Value, ...]:
        """From a flag for each operand."""
        return tuple(own[0] for own in storage.groups(self._schema.args, self._call.inputs(flat)))

    def like_inputs(self, flat: Iterable[Value]) -> tuple[Value, ...]:
        return _like(self._schema.args, self.inputs, self._call.inputs(flat))

    def like_result(self, flat: Iterable[Value]) -> Value:
        specs = self._schema.outputs
        values = _like(specs, self._outputs, self._call.grouped(flat))
        public = tuple(value for spec, value in zip(specs, values) if not spec.saved)
        return public if self._on_parts else self._call.op.as_result(*public)

    def flat_inputs(self, returned: Value, source: str) -> Flat:
        """The inverse of `like_inputs`, for what the user's function `source` returned."""
        specs, call = self._schema.args, self._call
        values = (returned,) if len(specs) == 1 and not isinstance(returned, tuple) else returned
        self._require_count(specs, values, source, "argument")
        parts = [x for each in zip(specs, values, self.inputs) for x in self._parts(*each, source)]
        return self._flat(call.schema.args, call.arg_counts, parts, source)

    def flat_result(self, returned: Value, source: str) -> Flat:
        """The inverse of `like_result`, with None for what is saved. It also takes `outputs`."""
        specs, call = self._schema.outputs, self._call
        public = sum(not spec.saved for spec in specs)
        values = (returned,) if public == 1 and not isinstance(returned, tuple) else returned
        if isinstance(values, tuple | list) and len(values) == public:
            given = iter(values)
            values = [None if spec.saved else next(given) for spec in specs]
        self._require_count(specs, values, source, "result")
        parts = []
        for spec, value, primal in zip(specs, values, self._outputs):
            primal = self.named[spec.like] if spec.like else primal
            parts += self._parts(spec, None if spec.saved else value, primal, source)
        return self._flat(call.schema.outputs, call.output_counts, parts, source)

    def _parts(self, spec: Array, value: Value, primal: Value, source: str) -> list[Value]:
        if spec.storage and primal is None:  # It is a result, and brings its own structure.
            return storage.split(self._schema, spec, value)
        data = storage.values_of(self._schema, spec, value, primal, source)
        return [data, *[None] * (storage.width(spec) - 1)]

    def _require_count(self, specs: Sequence[Array], values: Value, source: str, what: str) -> None:
        if not isinstance(values, tuple | list) or len(values) != len(specs):
            names = ", ".join(spec.name for spec in specs if not spec.saved)
            got = f"{len(values)} values" if isinstance(values, tuple | list) else "no tuple"
            problem = f"{source} returned {got}, but must return one value for each {what}: {names}"
            raise TypeError(self._schema.explain(problem))

    def _flat(
        self, specs: Sequence[Array], counts: Sequence[int], values: Sequence[Value], source: str
    ) -> Flat:
        flat: Flat = []
        for spec, count, value in zip(specs, counts, values):
            if not spec.is_list or value is None:
                flat += [value] * count
            elif isinstance(value, tuple | list) and len(value) == count:
                flat += value
            else:
                problem = f"{source} must return a list of {count} arrays for {spec.name}"
                raise TypeError(self._schema.explain(problem))
        return flat


def _like(
    specs: Sequence[Array], primals: Sequence[Value], parts: Sequence[Value]
) -> tuple[Value, ...]:
    return tuple(
        primal._with(data) if spec.storage and data is not None else data
        for spec, primal, (data, *_) in zip(specs, primals, storage.groups(specs, parts))
    )
