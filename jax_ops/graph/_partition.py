"""Runs a back end's steps over a graph and the bodies within it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jax_ops.graph._backend import Backend, BackendError, Step, Strategy, Subgraph
from jax_ops.graph._graph import Graph, Options, Session, bodies
from jax_ops.graph._nodes import Node, Program, source_of
from jax_ops.graph._schedule import schedule


def apply(backend: Backend, options: Options, graph: Graph, session: Session) -> None:
    session.backend, session.options = backend.name, options
    with _blame(backend.name, "steps"):
        steps = list(backend.steps(options))
        for step in steps:
            if isinstance(step, type) or not (isinstance(step, Strategy) or callable(step)):
                raise TypeError(f"a step is a pass or an instance of Strategy, not {step!r:.80}")
    _walk(session, steps, graph)


def _walk(session: Session, steps: Sequence[Step], graph: Graph) -> None:
    for step in steps:
        if isinstance(step, Strategy):
            _partition(session.backend, step, graph)
            continue
        session.step = getattr(step, "__name__", type(step).__name__)
        with _blame(session.backend, f"the pass {session.step}"):
            if step(graph) is not None:
                raise TypeError("a pass edits the graph in place, and returns None")
            graph._settle()
    # Bodies come last, so that a step may first take a loop or a custom derivative whole.
    for node in graph.nodes:
        for body in bodies(node):
            _walk(session, steps, body)


def _partition(backend: str, strategy: Strategy, graph: Graph) -> None:
    with _blame(backend, f"the selection of {strategy.name}"):
        group_of = {
            node: k for k, group in enumerate(strategy.select_groups(graph)) for node in group
        }
    if not group_of:
        return
    # All reviews come before any edit, after which a constant input would no longer be one.
    pieces = [piece for piece in schedule(graph.nodes, group_of) if piece[0] in group_of]
    accepted = []
    for piece in pieces:
        subgraph = Subgraph(graph, piece)
        with _blame(backend, f"{strategy.name}.review", piece):
            verdict = strategy.review(subgraph)
            if verdict not in (True, False):
                raise TypeError(f"it returned {verdict!r:.60}, not True or False")
        if not verdict:
            if subgraph.reason:
                graph.note(piece[-1], strategy.name, subgraph.reason)
            continue
        with _blame(backend, f"{strategy.name}.build", piece):
            original = Program(subgraph.inputs, subgraph.nodes, subgraph.outputs)
            accepted.append((original, _build(strategy, subgraph, graph)))
    graph._substitute(accepted)
    graph._settle()


def _build(strategy: Strategy, subgraph: Subgraph, graph: Graph) -> Node:
    function = strategy.build(subgraph)
    if not callable(function):
        raise TypeError(f"it returned {function!r:.60}, not a function")
    call = graph._make_call(function, subgraph.inputs, strategy.name, strategy.derivative)
    if [(v.shape, v.dtype) for v in call.outputs] != [(v.shape, v.dtype) for v in subgraph.outputs]:
        raise ValueError(
            f"its function returns {list(call.outputs)}, where {list(subgraph.outputs)} is due"
        )
    return call


@contextmanager
def _blame(backend: str, what: str, nodes: Sequence[Node] = ()) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        place = f" for {nodes[-1]} at {source_of(nodes) or 'an unknown line'}" if nodes else ""
        raise BackendError(
            f"the back end '{backend}' failed in {what}{place}: {type(error).__name__}: {error}"
        ) from error
