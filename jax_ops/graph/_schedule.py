"""Orders nodes so that groups of them can each run as one op, in linear time.

Contracting the groups may close cycles. Tarjan's algorithm finds those, as the strongly connected
components of the contracted graph, and yields all components in an order that can run. A group on
no cycle stays whole. Within a cycle, a node's depth is the most times that a path to it leaves a
group. A path that leaves a group and returns arrives at a greater depth, so the nodes of one group
and one depth make a piece that no path leaves and enters again.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jax_ops.graph._nodes import Node


def predecessors(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """What must run before each node: its inputs' producers, and the effect before its own."""
    before, last_effect = {}, None
    for node in nodes:
        before[node] = [value.node for value in node.inputs if value.node]
        if node.has_effects:
            before[node] += [last_effect] if last_effect else []
            last_effect = node
    return before


def components(edges: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """The strongly connected components, each after all that it has edges to."""
    done = len(edges)
    low: dict[int, int] = {}
    open_units: list[int] = []
    for root in range(len(edges)):
        path = [] if root in low else [(root, 0, iter(edges[root]))]
        while path:
            unit, place, rest = path[-1]
            if unit not in low:
                low[unit] = place
                open_units.append(unit)
            for other in rest:
                if other not in low:
                    path.append((other, len(open_units), iter(edges[other])))
                    break
                low[unit] = min(low[unit], low[other])
            else:
                path.pop()
                if low[unit] == place:
                    component = open_units[place:]
                    del open_units[place:]
                    low.update(dict.fromkeys(component, done))
                    yield component
                else:
                    low[path[-1][0]] = min(low[path[-1][0]], low[unit])


def schedule(nodes: Sequence[Node], group_of: Mapping[Node, int]) -> Iterator[list[Node]]:
    """Takes nodes that are in order. Yields pieces of groups, and each other node by itself."""
    before = predecessors(nodes)
    members: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        members[group_of.get(node, node)].append(node)
    units = list(members.values())
    unit_of = {node: k for k, unit in enumerate(units) for node in unit}
    edges = [[unit_of[other] for node in unit for other in before[node]] for unit in units]
    for component in components(edges):
        if len(component) == 1:
            yield units[component[0]]
            continue
        depth: dict[Node, int] = {}
        pieces: dict[tuple[int, bool, int], list[Node]] = defaultdict(list)
        for node in sorted((n for k in component for n in units[k]), key=lambda n: n.index):
            steps = (
                depth[other] + (other in group_of and unit_of[other] != unit_of[node])
                for other in before[node]
                if other in depth
            )
            depth[node] = max(steps, default=0)
            pieces[depth[node], node in group_of, unit_of[node]].append(node)
        yield from (pieces[key] for key in sorted(pieces))
