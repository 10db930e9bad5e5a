"""A jaxpr as a graph that passes can edit."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jax_ops._base import jaxprs
from jax_ops.graph import _schedule
from jax_ops.graph._entries import Miss, Replaced
from jax_ops.graph._nodes import UNPLACED, Derivative, Node, Program, Replacement, Value, source_of


class Kernel:
    """A hashable function that means the same at every call, so that equal ones are traced once."""


@dataclass
class Session:
    """What the graphs of one trace share."""

    # Copied and packed weights. It outlives the trace, so that all signatures share them.
    derived: MutableMapping[Any, jax.Array] = field(default_factory=dict)
    backend: str = ""
    step: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    misses: list[Miss] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)  # What one back end has found out.
    traced: dict[Any, Program] = field(default_factory=dict)
    copies: dict[int, tuple[Any, jax.Array]] = field(default_factory=dict)
    reads_tracers: bool = False

    def snapshot(self, array: Any, dtype: np.dtype) -> jax.Array:
        """A copy of a NumPy array, which could change later, and which device_put may alias."""
        if id(array) not in self.copies:
            now = np.ascontiguousarray(array, dtype)
            key = (now.shape, dtype, now.ravel()[:: 1 + now.size // 64].tobytes())
            held = self.derived.get(key)
            if held is None or not np.array_equal(np.asarray(held).view("u1"), now.view("u1")):
                held = self.derived[key] = jax.device_put(now.copy())
            self.copies[id(array)] = array, held
        return self.copies[id(array)][1]


class Graph:
    """The body of a function, a loop, a branch or a custom derivative, with `jit` calls inlined.

    A pass reads `nodes`, `inputs` and `outputs`, and edits through the methods alone. Nodes that
    an edit leaves unused disappear.
    """

    __module__ = "jax_ops.graph"

    def __init__(self, jaxpr: Any, session: Session, outer: Sequence[Value] = ()) -> None:
        self._session = session
        self._nodes: dict[Node, None] = {}
        self._held: dict[Any, Any] = {}  # Weights, literals and constant nodes, each made once.
        self._edits: list[Replaced] = []  # Those that leave no replacement's node behind.
        self._changed = self._unsorted = False
        avals = [var.aval for var in jaxprs.unpack(jaxpr)[0].invars]
        self.inputs = tuple(map(Value, avals))
        for value, source in zip(self.inputs, outer):
            if source.is_constant:
                value._outer, value.is_constant = source, True
        self._outputs = self._read(jaxpr, self.inputs)
        self._places: dict[Value, list[int]] = {}
        for k, value in enumerate(self._outputs):
            self._places.setdefault(value, []).append(k)
        self._prune(*self._nodes)
        for index, node in enumerate(self._nodes):
            node._index = index

    @property
    def nodes(self) -> list[Node]:
        """Each comes after those that it depends on."""
        if self._unsorted:
            self._sort()
        return list(self._nodes)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(self._outputs)

    @property
    def options(self) -> Mapping[str, Any]:
        """The options of the back end that is running."""
        return self._session.options

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def weight(self, array: Any) -> Value:
        """Adds a weight, which reaches the executable as an argument."""
        array = jax.device_put(array.copy() if isinstance(array, np.ndarray) else array)
        return self._hold(array, jax.typeof(array))

    def add(self, function: Callable[..., Any], *inputs: Value) -> Any:
        """Adds the nodes of a JAX function, which later steps see like any others.

        Returns its Value, or a tuple if there are several.
        """
        _check_values(inputs, "add")
        jaxpr = jax.make_jaxpr(lambda *arrays: function(*arrays))(*(v._aval for v in inputs))
        if jaxpr.effects:
            raise ValueError("add was given a function that has side effects")
        self._unsorted = True
        results = self._read(jaxpr, inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def call(
        self,
        function: Callable[..., Any],
        *inputs: Value,
        name: str | None = None,
        derivative: Derivative = "auto",
    ) -> Any:
        """As `add`, but the function becomes one node. `derivative` is as in `Strategy`.

        Once its Value replaces another, the nodes from `inputs` to that one are its original.
        """
        name = name or getattr(function, "__name__", "call")
        node = self._make_call(function, inputs, name, derivative)
        self._insert(node)
        self._unsorted = True
        return node.outputs[0] if len(node.outputs) == 1 else node.outputs

    def replace(self, old: Value, new: Value) -> None:
        """Makes all that read `old` read `new`, except the added nodes that make `new`."""
        _check_types(old, new, "replace")
        if old is new:
            return
        added = self._unplaced(new)
        if not added or not added[0]._replacement:
            self._record(old.node, f"{old} -> {new}")
        elif len(added[0].outputs) == 1 and old.node:
            self._remember_original(added[0], old)
        for node in added:
            node._index = old.node._index if old.node else 0
        self._reroute(old, new, set(added))
        self._prune(old.node)

    def set_input(self, node: Node, position: int, value: Value) -> None:
        """Changes one input of one node, and leaves the other users of the old value alone."""
        old = node.inputs[position]
        _check_types(old, value, "set_input")
        inputs = list(node.inputs)
        inputs[position] = value
        self._record(node, f"input {position}, {old}")
        for added in self._unplaced(value):
            added._index = node._index
        self._connect(node, inputs)
        self._prune(old.node)

    def note(self, node: Node, name: str, reason: str) -> None:
        """Records for `explain` why the pattern `name` was not replaced at a node."""
        self._session.misses.append(Miss(self._session.backend, name, reason, source_of([node])))

    def _record(self, node: Node | None, what: str) -> None:
        session, nodes = self._session, [node] if node else []
        ops = tuple(node.op for node in nodes)
        self._edits.append(Replaced(session.backend, session.step, ops, what, (), source_of(nodes)))

    def _program(self) -> Program:
        return Program(self.inputs, self.nodes, self.outputs)

    def _is_changed(self) -> bool:
        return self._changed or any(b._is_changed() for node in self._nodes for b in node._bodies)

    def _read(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
        jaxpr, consts = jaxprs.unpack(closed)
        known = dict(zip(jaxpr.invars, operands))
        known.update((v, self._hold(c, v.aval)) for v, c in zip(jaxpr.constvars, consts))

        def find(atom: Any) -> Value:
            return self._hold(atom.val, atom.aval) if jaxprs.is_literal(atom) else known[atom]

        for equation in jaxpr.eqns:
            inputs = [find(atom) for atom in equation.invars]
            body = jaxprs.inlined_body(equation.primitive.name, equation.params)
            results = self._add(equation, inputs) if body is None else self._read(body, inputs)
            known.update(zip(equation.outvars, results))
        return [find(atom) for atom in jaxpr.outvars]

    def _hold(self, array: Any, aval: Any) -> Value:
        traced = jaxprs.is_tracer(array)
        self._session.reads_tracers |= traced
        constant = not traced and jaxprs.is_plain_array(aval)
        literal = constant and aval.shape == ()
        if constant and not literal and not isinstance(array, jax.Array):
            array = self._session.snapshot(array, aval.dtype)
        key = (aval, np.asarray(array).tobytes()) if literal else id(array)
        if key not in self._held:
            self._held[key] = value = Value(aval, is_constant=constant)
            value._array = array
            # A body that is bound as it came would have this weight baked in.
            self._changed |= not literal
        return self._held[key]

    def _add(self, equation: Any, inputs: Sequence[Value]) -> Sequence[Value]:
        node = Node(inputs, equation)
        constant = not node.has_effects and all(value.is_constant for value in inputs)
        if constant:
            # Every layer builds the same mask. Merged, it is computed and examined once.
            key = (equation.primitive, node.inputs, *equation.params.items())
            try:
                twin = self._held.setdefault(key, node)
                if twin is not node and twin.inputs == node.inputs:
                    return twin.outputs
            except TypeError:
                pass
        node.outputs = tuple(Value(var.aval, node, constant) for var in equation.outvars)
        bodies = jaxprs.bodies(node.op, node.params)
        # The primitive that keeps a custom derivative for a new body cannot carry effects.
        if bodies and not (node.has_effects and node.op.startswith("custom_")):
            pairs = zip(bodies, _invariants(node))
            node._bodies = [Graph(body, self._session, outer) for body, outer in pairs]
        self._insert(node)
        return node.outputs

    def _make_call(
        self, function: Any, inputs: Sequence[Value], name: str, derivative: Derivative
    ) -> Node:
        if derivative not in ("auto", "own", "original"):
            raise ValueError(f"derivative is {derivative!r}, not 'auto', 'own' or 'original'")
        _check_values(inputs, "call")
        program = self._trace(function, tuple(value._aval for value in inputs), name)
        node = Node(inputs, Replacement(self._session.backend, name, program, derivative))
        node.outputs = tuple(Value(value._aval, node) for value in program.outputs)
        return node

    def _substitute(self, pairs: Sequence[tuple[Program, Node]]) -> None:
        """Puts each call in the place of a program, which is read only through its outputs."""
        # The programs' nodes leave first and so keep their inputs, which their derivatives need.
        for original, call in pairs:
            for node in original.nodes:
                self._remove(node)
            assert call._replacement
            call._replacement.original, call._index = original, original.nodes[-1]._index
            self._insert(call)
        for original, call in pairs:
            for old, new in zip(original.outputs, call.outputs):
                self._reroute(old, new, set())
            self._unsorted = True

    def _settle(self) -> None:
        """Ends a step: sorts, and drops the calls that it left unused."""
        if self._unsorted or any(node._index == UNPLACED for node in self._nodes):
            self._sort(final=True)
            self._prune(*self._nodes)

    def _trace(self, function: Any, avals: tuple[Any, ...], name: str) -> Program:
        shared = isinstance(function, Kernel)
        cache, key = (self._session.traced, (function, avals)) if shared else ({}, None)
        if key not in cache:
            jaxpr = jax.make_jaxpr(lambda *arrays: function(*arrays))(*avals)
            cache[key] = Graph(jaxpr, self._session)._program()
            if any(node.has_effects for node in cache[key].nodes):
                raise ValueError(f"{name} has side effects, which the nodes that it replaces lack")
        return cache[key]

    def _insert(self, node: Node) -> None:
        self._nodes[node] = None
        for value in node.inputs:
            value._users[node] = None

    def _connect(self, node: Node, inputs: Sequence[Value]) -> None:
        for value in node.inputs:
            value._users.pop(node, None)
        node.inputs = tuple(inputs)
        self._insert(node)
        self._changed = self._unsorted = True
        self._refresh(node)

    def _refresh(self, start: Node) -> None:
        """Keeps constants true after an edit: those downstream may be other, or none at all."""
        stack = [start]
        while stack:
            node = stack.pop()
            for body, outer in zip(node._bodies, _invariants(node)):
                for value, source in zip(body.inputs, outer):
                    if value._outer:
                        value._outer = source if source.is_constant else None
                        value.is_constant, value._cached = bool(value._outer), None
                        for user in value._users:
                            body._refresh(user)
            constant = all(value.is_constant for value in node.inputs)
            for value in node.outputs:
                if value.is_constant and (not constant or value._cached is not None):
                    value.is_constant, value._cached = constant, None
                    stack += value._users

    def _reroute(self, old: Value, new: Value, spared: set[Node]) -> None:
        for user in old.users:
            if user not in spared:
                self._connect(user, [new if value is old else value for value in user.inputs])
        for k in self._places.pop(old, ()):
            self._outputs[k] = new
            self._places.setdefault(new, []).append(k)
        self._changed = True

    def _unplaced(self, value: Value) -> list[Node]:
        """The added nodes that make `value` and that replace nothing yet, its own first."""
        found: dict[Node, None] = {}
        stack = [value]
        while stack:
            node = stack.pop().node
            if node and node._index == UNPLACED and node not in found:
                found[node] = None
                stack += node.inputs
        return list(found)

    def _remember_original(self, call: Node, old: Value) -> None:
        """Keeps the nodes between a call's inputs and `old`, if those inputs determine it."""
        given = set(call.inputs)
        if old in given or not call._replacement:
            return
        first = min(
            (v.node._index if v.node else -1 for v in given if not v.is_constant), default=0
        )
        between: dict[Node, None] = {}
        extra: dict[Value, None] = {}
        stack = [old]
        while stack:
            value = stack.pop()
            if value in given or value.node in between:
                continue
            if value.is_constant and value is not old:
                extra[value] = None
            elif not value.node or value.node.has_effects or value.node._index < first:
                return
            else:
                between[value.node] = None
                stack += value.node.inputs
        # Copies, since nodes that others still use may be edited later.
        nodes = [node._copy() for node in _ordered(list(between))]
        self._connect(call, [*call.inputs, *extra])
        call._replacement.original = Program(call.inputs, nodes, [old])

    def _prune(self, *starts: Node | None) -> None:
        stack = list(starts)
        while stack:
            node = stack.pop()
            if node is None or node not in self._nodes or node.has_effects:
                continue
            for value in node.outputs:
                if value._users or value in self._places:
                    break
            else:
                self._remove(node)
                stack += [value.node for value in node.inputs]

    def _remove(self, node: Node) -> None:
        del self._nodes[node]
        for value in node.inputs:
            value._users.pop(node, None)

    def _sort(self, final: bool = False) -> None:
        # A pass may keep a value whose last user it has replaced, and use it again.
        stack = [*self._outputs, *(value for node in self._nodes for value in node.inputs)]
        while stack:
            if (node := stack.pop().node) and node not in self._nodes:
                self._insert(node)
                stack += node.inputs
        self._nodes = dict.fromkeys(_ordered(list(self._nodes)))
        for index, node in enumerate(self._nodes):
            # Within a step an added node stays unplaced, so that `replace` knows it for a new one.
            if final or node._index != UNPLACED:
                node._index = index
        self._unsorted = False


def _ordered(nodes: list[Node]) -> list[Node]:
    nodes.sort(key=lambda node: node._index)
    places = {node: k for k, node in enumerate(nodes)}
    # Most edits put a node where the one that it replaces was, and so keep the order.
    if all(v.node not in places or places[v.node] < places[n] for n in nodes for v in n.inputs):
        return nodes
    before = _schedule.predecessors(nodes)
    edges = [[places[other] for other in before[node] if other in places] for node in nodes]
    order = []
    for first, *others in _schedule.components(edges):
        if others or first in edges[first]:
            raise ValueError(f"its edits make {nodes[first]} depend on its own result")
        order.append(nodes[first])
    return order


def _invariants(node: Node) -> list[Sequence[Value]]:
    """For each body, the operands that its first inputs equal whenever it runs."""
    if node.op == "scan":
        return [node.inputs[: jaxprs.scan_counts(node.params)[0]]]
    if node.op == "while":
        test, body = node.params["cond_nconsts"], node.params["body_nconsts"]
        return [node.inputs[:test], node.inputs[test : test + body]]
    if node.op == "cond":
        return [node.inputs[1:]] * len(node.params["branches"])
    return [node.inputs]


def _check_values(values: Sequence[Any], method: str) -> None:
    if strangers := [value for value in values if not isinstance(value, Value)]:
        kind = type(strangers[0]).__name__
        raise TypeError(f"{method} takes Values, not {kind}. Add an array with graph.weight")


def _check_types(old: Value, new: Value, method: str) -> None:
    _check_values((old, new), method)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise ValueError(f"{method} was given {new} in the place of {old}")
