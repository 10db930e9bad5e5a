"""A jaxpr as a graph that passes can edit."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jax_ops._base import jaxprs
from jax_ops._base._jax import Aval, Jaxpr
from jax_ops._frontends.kernel.settings import Settings
from jax_ops.graph import _schedule
from jax_ops.graph._entries import Miss, Replaced
from jax_ops.graph._nodes import (
    UNPLACED,
    Derivative,
    Function,
    Node,
    Program,
    Replacement,
    Value,
    source_of,
)
from jax_ops.graph._weights import Weights

Options = Mapping[str, Any]  # A back end's own, of any type.


@dataclass
class Session:
    """What the graphs of one trace share."""

    weights: Weights
    settings: Settings  # For the kernels that are generated.
    items: int | None = None  # Of the vmaps around the call, if that is known.
    backend: str = ""
    step: str = ""
    options: Options = field(default_factory=dict)
    misses: list[Miss] = field(default_factory=list)
    # The edits of each graph that leave no replacement's node behind.
    edits: dict[object, list[Replaced]] = field(default_factory=dict)
    traced: dict[Hashable, Program] = field(default_factory=dict)
    reads_tracers: bool = False


class Graph:
    """The body of a function, a loop, a branch or a custom derivative, with `jit` calls inlined.

    A pass reads `nodes`, `inputs` and `outputs`, and edits through the methods alone. Nodes that
    an edit leaves unused disappear.

        def halve_sines(graph):
            for node in graph.nodes:
                if node.op == "sin":
                    graph.replace(node.outputs[0], graph.add(lambda y: y / 2, node.outputs[0]))
    """

    __module__ = "jax_ops.graph"

    def __init__(self, jaxpr: Jaxpr, session: Session, outer: Sequence[Value] = ()) -> None:
        self._session = session
        self._nodes: dict[Node, None] = {}
        self._held: dict[Hashable, Value] = {}  # Weights and literals, each made once.
        self._constant_nodes: dict[Hashable, Node] = {}
        self._changed = self._unsorted = False
        avals = [var.aval for var in jaxprs.unpack(jaxpr)[0].invars]
        self.inputs = tuple(map(Value, avals))
        for value, source in zip(self.inputs, outer):
            if source.is_constant:
                value.outer, value.is_constant = source, True
        self._outputs = self._read(jaxpr, self.inputs)
        self._places: dict[Value, list[int]] = {}
        for k, value in enumerate(self._outputs):
            self._places.setdefault(value, []).append(k)
        self._prune(*self._nodes)
        for index, node in enumerate(self._nodes):
            node.index = index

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
    def options(self) -> Options:
        """The options of the back end that is running."""
        return self._session.options

    @property
    def is_changed(self) -> bool:
        """Whether it, or a body within it, differs from the jaxpr that it was read from."""
        return self._changed or any(b.is_changed for node in self._nodes for b in bodies(node))

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def weight(self, array: jax.typing.ArrayLike) -> Value:
        """Adds a weight, which reaches the executable as an argument."""
        held = jax.device_put(array.copy() if isinstance(array, np.ndarray) else array)
        return self._hold(held, jax.typeof(held))

    def precompute(
        self, function: Callable[..., jax.Array], value: Value | list[Value], *options: Hashable
    ) -> Value:
        """Adds the weight `function(array, *options)`, for the array of a constant value.

        Signatures that compute that value alike share one result. For a list of values,
        the function gets a list of arrays.
        """
        values = value if isinstance(value, list) else [value]
        _check_values(values, "precompute")
        if varying := [each for each in values if not each.is_constant]:
            raise ValueError(f"precompute was given {varying[0]}, which is not constant")
        array = self._session.weights.derive(function, value, options)
        return self._hold(array, jax.typeof(array))

    def add(self, function: Function, *inputs: Value) -> Any:
        """Adds the nodes of a JAX function, which later steps see like any others.

        Returns its Value, or a tuple if there are several.
        """
        _check_values(inputs, "add")
        jaxpr = jax.make_jaxpr(lambda *arrays: function(*arrays))(*(v.type for v in inputs))
        if jaxpr.effects:
            raise ValueError("add was given a function that has side effects")
        self._unsorted = True
        results = self._read(jaxpr, inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def call(
        self,
        function: Function,
        *inputs: Value,
        name: str | None = None,
        derivative: Derivative = "auto",
        reuse: bool = False,
    ) -> Any:
        """As `add`, but the function becomes one node. `derivative` is as in `Strategy`.

        Once its Value replaces another, the nodes from `inputs` to that one are its original.
        With `reuse`, equal functions are traced once for inputs of equal types.
        """
        name = name or str(getattr(function, "__name__", "call"))
        node = self._make_call(function, inputs, name, derivative, reuse)
        self._insert(node)
        self._unsorted = True
        return node.outputs[0] if len(node.outputs) == 1 else node.outputs

    def replace(self, old: Value, new: Value) -> None:
        """Makes all that read `old` read `new`, except the added nodes that make `new`."""
        _check_types(old, new, "replace")
        if old is new:
            return
        added = self._unplaced(new)
        call = new.node if new.node and new.node.replacement else None
        if not call or (not added and len(call.outputs) == 1):
            self._record(old.node, f"{old} -> {new}")
        elif len(call.outputs) == 1 and old.node:
            self._remember_original(added[0], old)
        for node in added:
            node.index = old.node.index if old.node else 0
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
            added.index = node.index
        self._connect(node, inputs)
        self._prune(old.node)

    def note(self, node: Node, name: str, reason: str) -> None:
        """Records for `explain` why the pattern `name` was not replaced at a node."""
        self._session.misses.append(Miss(self._session.backend, name, reason, source_of([node])))

    def _record(self, node: Node | None, what: str) -> None:
        session, nodes = self._session, [node] if node else []
        ops = tuple(node.op for node in nodes)
        edit = Replaced(session.backend, session.step, ops, what, (), source_of(nodes))
        session.edits.setdefault(self, []).append(edit)

    def _read(self, closed: Jaxpr, operands: Sequence[Value]) -> list[Value]:
        jaxpr, consts = jaxprs.unpack(closed)
        known = dict(zip(jaxpr.invars, operands))
        known.update((v, self._hold(c, v.aval)) for v, c in zip(jaxpr.constvars, consts))

        def find(atom: Literal | Var) -> Value:
            return self._hold(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            inputs = [find(atom) for atom in equation.invars]
            body = jaxprs.inlined_body(equation.primitive.name, equation.params)
            results = self._add(equation, inputs) if body is None else self._read(body, inputs)
            known.update(zip(equation.outvars, results))
        return [find(atom) for atom in jaxpr.outvars]

    def _hold(self, array: jax.Array, aval: Aval) -> Value:
        traced = jaxprs.is_tracer(array)
        self._session.reads_tracers |= traced
        constant = not traced and jaxprs.is_plain_array(aval)
        literal = constant and aval.shape == ()
        if constant and not literal and not isinstance(array, jax.Array):
            array = self._session.weights.copy(array, aval.dtype)
        if not literal or isinstance(array, jax.Array):
            self._session.weights.read.append(array)
        key = (aval, np.asarray(array).tobytes()) if literal else id(array)
        if key not in self._held:
            self._held[key] = value = Value(aval, is_constant=constant)
            value.array = array
            # A body that is bound as it came would have this weight baked in.
            self._changed |= not literal
        return self._held[key]

    def _add(self, equation: jaxprs.Equation, inputs: Sequence[Value]) -> Sequence[Value]:
        node = Node(inputs, equation)
        constant = not node.has_effects and all(value.is_constant for value in inputs)
        if constant:
            # Every layer builds the same mask. Merged, it is computed and examined once.
            key = (equation.primitive, node.inputs, *equation.params.items())
            try:
                twin = self._constant_nodes.setdefault(key, node)
                if twin is not node and twin.inputs == node.inputs:
                    return twin.outputs
            except TypeError:
                pass
        node.outputs = tuple(Value(var.aval, node, constant) for var in equation.outvars)
        if inner := jaxprs.bodies(node.op, node.params):
            pairs = zip(inner, _invariants(node))
            node.bodies = [Graph(body, self._session, outer) for body, outer in pairs]
        self._insert(node)
        return node.outputs

    def _make_call(
        self,
        function: Function,
        inputs: Sequence[Value],
        name: str,
        derivative: Derivative,
        reuse: bool = False,
    ) -> Node:
        if derivative not in ("auto", "own", "original"):
            raise ValueError(f"derivative is {derivative!r}, not 'auto', 'own' or 'original'")
        _check_values(inputs, "call")
        program = self._trace(function, tuple(value.type for value in inputs), name, reuse)
        node = Node(inputs, Replacement(self._session.backend, name, program, derivative))
        node.outputs = tuple(Value(value.type, node) for value in program.outputs)
        return node

    def _substitute(self, pairs: Sequence[tuple[Program, Node]]) -> None:
        """Puts each call in the place of a program, which is read only through its outputs."""
        # The programs' nodes leave first and so keep their inputs, which their derivatives need.
        for original, call in pairs:
            for node in original.nodes:
                self._remove(node)
            assert call.replacement
            call.replacement.original, call.index = original, original.nodes[-1].index
            self._insert(call)
        for original, call in pairs:
            for old, new in zip(original.outputs, call.outputs):
                self._reroute(old, new, set())
            self._unsorted = True

    def _settle(self) -> None:
        """Ends a step: sorts, and drops the calls that it left unused."""
        if self._unsorted or any(node.index == UNPLACED for node in self._nodes):
            self._sort(final=True)
            self._prune(*self._nodes)

    def _drop_unread(self) -> None:
        """Gives zeros to a loop or a branch in the place of a constant that it no longer reads."""
        for node in self.nodes:
            inner = bodies(node)
            for body in inner:
                body._drop_unread()
            # A custom derivative's rule may read what its body does not.
            if node.op.startswith("custom_") or not any(body.is_changed for body in inner):
                continue
            given = [(body, value) for body in inner for value in body.inputs if value.outer]
            read = {value.outer for body, value in given if value.users or value in body._places}
            unread = {value.outer for _, value in given} - read
            # A loop's other operands are its first carry and its slices, whatever they equal.
            is_loop = node.op in ("scan", "while")
            shared = sum(map(len, _invariants(node))) if is_loop else len(node.inputs)
            for k, old in enumerate(node.inputs[:shared]):
                if old in unread and old.shape and old.type.sharding.mesh.empty:
                    zeros = self.add(functools.partial(jax.numpy.zeros, old.shape, old.dtype))
                    self._connect(node, [*node.inputs[:k], zeros, *node.inputs[k + 1 :]])
                    self._prune(old.node)
        self._settle()

    def _trace(
        self, function: Function, avals: tuple[Aval, ...], name: str, reuse: bool
    ) -> Program:
        cache, key = (self._session.traced, (function, avals)) if reuse else ({}, None)
        if key not in cache:
            jaxpr = jax.make_jaxpr(lambda *arrays: function(*arrays))(*avals)
            graph = Graph(jaxpr, self._session)
            cache[key] = Program(graph.inputs, graph.nodes, graph.outputs)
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
            for body, outer in zip(bodies(node), _invariants(node)):
                for value, source in zip(body.inputs, outer):
                    if value.outer:
                        value.outer = source if source.is_constant else None
                        value.is_constant, value._cached = bool(value.outer), None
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
            if node and node.index == UNPLACED and node not in found:
                found[node] = None
                stack += node.inputs
        return list(found)

    def _remember_original(self, call: Node, old: Value) -> None:
        """Keeps the nodes between a call's inputs and `old`, if those inputs determine it."""
        given = set(call.inputs)
        assert call.replacement
        first = min((v.node.index if v.node else -1 for v in given if not v.is_constant), default=0)
        between: dict[Node, None] = {}
        extra: dict[Value, None] = {}
        stack = [old]
        while stack:
            value = stack.pop()
            if value in given or value.node in between:
                continue
            if value.is_constant and value is not old:
                extra[value] = None
            elif not value.node or value.node.has_effects or value.node.index < first:
                return
            else:
                between[value.node] = None
                stack += value.node.inputs
        # Copies, since nodes that others still use may be edited later.
        nodes = [copy.copy(node) for node in _ordered(list(between))]
        # Nodes that will never run should not keep their weights in the program.
        if call.replacement.derivative != "own":
            self._connect(call, [*call.inputs, *extra])
        call.replacement.original = Program(call.inputs, nodes, [old])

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
            if final or node.index != UNPLACED:
                node.index = index
        self._unsorted = False


def bodies(node: Node) -> list[Graph]:
    return [body for body in node.bodies if isinstance(body, Graph)]


def _ordered(nodes: list[Node]) -> list[Node]:
    nodes.sort(key=lambda node: node.index)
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


def _check_values(values: Sequence[object], method: str) -> None:
    if strangers := [value for value in values if not isinstance(value, Value)]:
        kind = type(strangers[0]).__name__
        raise TypeError(f"{method} takes Values, not {kind}. Add an array with graph.weight")


def _check_types(old: Value, new: Value, method: str) -> None:
    _check_values((old, new), method)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise ValueError(f"{method} was given {new} in the place of {old}")
