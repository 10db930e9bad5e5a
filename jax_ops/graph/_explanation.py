"""Tells what the back ends did to a graph."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from jax_ops._base import jaxprs
from jax_ops._frontends.kernel.explanation import of_equation
from jax_ops.graph._entries import Miss, Replaced
from jax_ops.graph._nodes import Body, Node, Value, is_weight, source_of

_HEAVY = {*jaxprs.PRODUCTS, "fft", "sort"}
_MOST_LISTED = 4  # Arrays of a signature.


Edits = Mapping[object, Sequence[Replaced]]  # By graph.


class Explanation:
    """What was `replaced`, what was `missed` and why, and the `seconds` that it took after tracing.

    An entry of either list has `backend`, `name` and `source`. A replacement also has `ops` and
    `inside`, and a miss has `reason`. The last misses are the heavy operations left to XLA.

    Example:
        for miss in jo.optimize_for(model).explain(x).missed:
            print(miss.source, miss.reason)
    """

    __module__ = "jax_ops.graph"

    def __init__(self, graph: Body, edits: Edits, misses: Sequence[Miss], seconds: float) -> None:
        self.replaced = list(_replaced(graph, edits, ()))
        self.missed = [*misses, *_heavy(graph)]
        self.seconds = seconds
        self._graph = graph

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("replaced", self.replaced), ("left alone", self.missed)):
            lines.append(f"{len(entries)} {title}")
            lines += [f"  {n} x {text}" for text, n in Counter(map(str, entries)).items()]
        return "\n".join(lines)

    def to_dot(self) -> str:
        """The partitioned graph in Graphviz's language, with a box around each replacement."""
        drawing = _Drawing()
        program = self._graph
        inputs = [drawing.vertex(f"input {k}", "oval") for k in range(len(program.inputs))]
        for k, end in enumerate(drawing.program(program, inputs)):
            drawing.edge(end, drawing.vertex(f"output {k}", "oval"), program.outputs[k])
        return "\n".join(["digraph {", *drawing.lines, *drawing.edges, "}", ""])


def _replaced(graph: Body, edits: Edits, inside: tuple[str, ...]) -> Iterator[Replaced]:
    yield from (replace(edit, inside=inside) for edit in edits.get(graph, ()))
    for node in graph.nodes:
        if made := node.replacement:
            old = made.original.nodes if made.original else []
            signature = _signature(node.inputs[: len(made.program.inputs)], node.outputs)
            lanes = _lanes(made.program.nodes)
            ops = tuple(n.params["name"] if n.replacement else n.op for n in old)
            yield Replaced(made.backend, made.name, ops, signature, inside, source_of(old), lanes)
        elif lanes := _lanes([node]):
            signature = _signature(node.inputs, node.outputs)
            yield Replaced(
                "default", "loops", ("vmap",), signature, inside, source_of([node]), lanes
            )
        for body in node.bodies:
            yield from _replaced(body, edits, (*inside, node.op))


def _lanes(nodes: Sequence[Node]) -> str:
    kernels = (each for node in nodes if node.equation for each in of_equation(node.equation))
    return "; ".join(kernel.summary for kernel in kernels)


def _signature(inputs: Sequence[Value], outputs: Sequence[Value]) -> str:
    def listed(values: Sequence[Value]) -> str:
        more = [f"and {len(values) - _MOST_LISTED} more"] * (len(values) > _MOST_LISTED)
        return ", ".join([*map(repr, values[:_MOST_LISTED]), *more])

    return f"({listed(inputs)}) -> {listed(outputs)}"


def _heavy(graph: Body) -> Iterator[Miss]:
    for node in graph.nodes:
        for body in node.bodies:
            yield from _heavy(body)
        for equation in jaxprs.nested(node.equation) if node.equation and not node.bodies else ():
            if equation.primitive.name in _HEAVY:
                types = " and ".join(repr(Value(atom.aval)) for atom in equation.invars)
                reason = f"no back end took it, on {types}"
                yield Miss("XLA", equation.primitive.name, reason, jaxprs.source(equation))


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


class _Drawing:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.edges: list[str] = []  # Apart, since an edge within a box would pull its ends in.

    def vertex(self, label: str, shape: str = "box") -> str:
        name = f"n{len(self.lines)}"
        self.lines.append(f"{name} [label={_quoted(label)}, shape={shape}];")
        return name

    def edge(self, start: str | None, end: str, value: Value) -> None:
        if start:
            self.edges.append(f"{start} -> {end} [label={_quoted(repr(value))}];")

    def program(self, program: Body, inputs: Sequence[str | None]) -> list[str | None]:
        drawn = dict(zip(program.inputs, inputs))

        def find(value: Value) -> str | None:
            if value not in drawn and is_weight(value):
                drawn[value] = self.vertex("weight", "cylinder")
            return drawn.get(value)

        for node in program.nodes:
            drawn.update(zip(node.outputs, self._node(node, [find(v) for v in node.inputs])))
        return [find(value) for value in program.outputs]

    def _node(self, node: Node, inputs: Sequence[str | None]) -> Sequence[str | None]:
        if made := node.replacement:
            label = f"{made.backend}: {made.name}"
            return self._box(label, "filled", made.original or made.program, inputs)
        name = self.vertex(node.op)
        for start, value in zip(inputs, node.inputs):
            self.edge(start, name, value)
        for body in node.bodies:
            self._box(f"body of {node.op}", "dashed", body, [name] * len(body.inputs))
        return [name] * len(node.outputs)

    def _box(
        self, label: str, style: str, program: Body, inputs: Sequence[str | None]
    ) -> list[str | None]:
        self.lines.append(f"subgraph cluster_{len(self.lines)} {{")
        self.lines.append(f"label={_quoted(label)}; style={style}; fillcolor=lightblue;")
        outputs = self.program(program, inputs)
        self.lines.append("}")
        return outputs
