"""Gathers the instructions that work along one axis into maps, and gives each map its lanes.

A sum over observations and its gradient then run as one loop, whose item is an observation. What an
item computes stays in registers or in the cache, and the lanes run along the observations, wherever
that axis stands.

A *spread* is a set of instructions, each with a dimension, that have been reached from one another
along their dimensions. A path that leaves it, or that needs a fold over all items, comes back one
*stage* later. The instructions of one stage make one map.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from graphlib import TopologicalSorter
from heapq import heappop, heappush

from jax_ops._compiler import thresholds
from jax_ops._compiler.rewrite import costs
from jax_ops._compiler.rewrite.axes import Axis, Dimension, Dimensions, item_of, without
from jax_ops._compiler.rewrite.recurrences import split_scan
from jax_ops._compiler.rewrite.share import zeros_of
from jax_ops._compiler.rewrite.updates import as_sums, grazed_by
from jax_ops._compiler.target import Target
from jax_ops._compiler.tensor import dependence, work
from jax_ops._compiler.tensor.flow import INDEXING, Flow, Instruction, Reading, Tensor
from jax_ops._compiler.tensor.prune import prune

Spread = dict[Instruction, Dimension]

# With none of these a stage is elementwise, and lowering fuses that into its readers anyway.
_ANCHORS = ("cond", "dot", "map", "reduce", "scan", "scatter", "while")
# These cost nothing, so each stage has its own copy, and none is ever stored.
_FREE = ("empty", "iota", "view")


def form_maps(flow: Flow, target: Target, outer_zeros: Set[Tensor] = frozenset()) -> Flow:
    zeros = outer_zeros | zeros_of(flow)
    if not target.is_gpu and any(each.kind == "scatter" for each in flow.instructions):
        flow = as_sums(flow, zeros)
        zeros |= zeros_of(flow)
    parts = (part for each in _mapped(flow, zeros, target) for part in split_scan(each, target))
    return flow.with_instructions([_with_lanes(each, target, zeros) for each in parts])


def roll_up(flow: Flow, outer_zeros: Set[Tensor] = frozenset()) -> Flow:
    """Maps with no lanes, for code that would else be written out for each link of a robot."""
    zeros = outer_zeros | zeros_of(flow)
    return flow.with_instructions(
        [each.with_bodies(lambda body: roll_up(body, zeros)) for each in _mapped(flow, zeros, None)]
    )


def _mapped(flow: Flow, zeros: Set[Tensor], target: Target | None) -> list[Instruction]:
    """With a target, the maps are to get its lanes."""
    dimensions, grazed = Dimensions(zeros), grazed_by(flow, zeros)
    instructions, tried = flow.instructions, set[Instruction]()
    anchors = {each: work.work(each) for each in instructions if each.kind in _ANCHORS}
    seeds = sorted(anchors, key=lambda each: -anchors[each])[: thresholds.MOST_SEEDS]
    for seed in seeds:
        if seed in tried or anchors[seed] < thresholds.LEAST_MAPPED_WORK:
            continue
        level = _Level(flow.with_instructions(instructions), dimensions, tried, grazed)
        if spreads := [level.spread(seed, each) for each in level.usable(seed)]:
            best = max(spreads, key=lambda spread: (level.merit(spread), spread[seed].size))
            before = set(instructions)
            if not (target and _is_squat(best, target)):
                instructions = level.mapped(best)
            tried.update(
                each for each in (*best, *instructions) if each not in before or each in best
            )
    return instructions


def _with_lanes(instruction: Instruction, target: Target, zeros: Set[Tensor]) -> Instruction:
    if instruction.kind != "map":
        return instruction.with_bodies(lambda body: form_maps(body, target, zeros))
    across, inside = costs.ways_to_map(instruction, target)
    if across < inside * thresholds.SHORT_LOOPS:
        (body,) = instruction.bodies
        lane = costs.Across(body, body.inputs, target).lane
        return replace(instruction, params=instruction.params | {"lanes": lane})
    mapped = instruction.with_bodies(lambda body: form_maps(body, target, zeros))
    return replace(mapped, params=mapped.params | {"lanes": None})


def _cuts_rows(loop: Dimension) -> bool:
    """Whether it runs along the rows that a loop looks up in a long table, or updates there.

    Each vector of items would copy its columns of the whole table.
    """

    def is_cut(table: Tensor, own: Dimension) -> bool:
        is_long = table.size > thresholds.LONGEST_COLUMN * own.size
        return is_long and own.reads.get(0) == len(table.shape) - 1

    return any(
        _cuts_rows(own) or (each.kind in INDEXING and is_cut(each.inputs[0], own))
        for each, own in loop.chosen.items()
    )


def _is_squat(spread: Spread, target: Target) -> bool:
    """Whether its arrays stay in the cache anyway, and fill the lanes as well along other axes.

    A map would then only add transpositions. On a GPU it also saves barriers.
    """
    if target.is_gpu or any(dimension.is_length for dimension in spread.values()):
        return False
    length = next(iter(spread.values())).size
    arrays = [x for each, dimension in spread.items() for x, _ in _axes(each, dimension)]
    x = max(arrays, key=lambda x: x.size)
    rows = sorted(size for size in x.shape if size >= thresholds.SHORTEST_ROW)
    needed, (first, second, _) = x.size * x.dtype.itemsize, target.caches
    # Products of matrices do so much for each element that it does not matter where that lies.
    has_products = any(e.kind == "dot" and len(e.outputs[0].shape) > 1 for e in spread)
    if len(rows) < 2 or (thresholds.SQUAT * needed > second and not has_products):
        return False
    is_small = needed <= first and length < thresholds.FEW_ITEMS
    return is_small or rows[-1] <= thresholds.SQUAT * rows[-2]


class _Level:
    """The instructions of one body. Those that are `taken` join no further map."""

    def __init__(
        self,
        flow: Flow,
        dimensions: Dimensions,
        taken: set[Instruction],
        grazed: Mapping[Instruction, Set[Tensor]],
    ) -> None:
        self._flow, self._dimensions, self._taken, self._grazed = flow, dimensions, taken, grazed
        self._makers = {
            y: (each, k) for each in flow.instructions for k, y in enumerate(each.outputs)
        }
        self._readers: defaultdict[Tensor, list[tuple[Instruction, int]]] = defaultdict(list)
        for each in flow.instructions:
            for k, x in enumerate(each.reads):
                self._readers[x].append((each, k))

    def usable(self, each: Instruction) -> list[Dimension]:
        if each in self._taken and each.kind not in _FREE:
            return []
        long = (
            d for d in self._dimensions[each] if d.size >= thresholds.SHORTEST_ROW or d.is_length
        )
        return [dimension for dimension in long if self._is_worthwhile(each, dimension)]

    def _is_worthwhile(self, each: Instruction, dimension: Dimension) -> bool:
        grazed = () if dimension.is_length else self._grazed.get(each, ())
        if grazed and any(each.reads[k] in grazed for k in dimension.reads):
            return False
        if dependence.is_control(each) and not dimension.is_length:
            # What a loop does beside the items, each vector of items would do again.
            inside = (inner for body in each.bodies for inner in body.instructions)
            others = work.work(*(inner for inner in inside if inner not in dimension.chosen))
            own = work.work(*dimension.chosen) / dimension.size
            return others <= own * thresholds.REPEATED_SHARE and not _cuts_rows(dimension)
        if (
            each.kind == "dot"
            and len(dimension.reads) == 1
            and dimension.size < max(work.space(each))
        ):
            return False  # It would lose its tile, for items that are each a long product still.
        if dimension.is_length or not (fold := dimension.folds[0]):
            return True
        (total,) = each.outputs
        if fold != "add" or not total.is_float:
            return total.size <= thresholds.SUMMED_IN_REGISTERS
        # A product that sums over the items into a large matrix is faster in a tile of registers.
        sides = (x.size // dimension.size for x in each.inputs)
        return each.kind != "dot" or total.size < thresholds.TILED_REUSE * max(sides)

    def spread(self, seed: Instruction, dimension: Dimension) -> Spread:
        found, pending, seen = {seed: dimension}, [seed], set[Axis]()
        while pending:
            each = pending.pop()
            for x, axis in _axes(each, found[each]):
                if (x, axis) in seen:
                    continue
                seen.add((x, axis))
                for other, chosen in self._along(x, axis):
                    if other not in found:
                        found[other] = chosen
                        pending.append(other)
        return found

    def _along(self, x: Tensor, axis: int) -> Iterator[tuple[Instruction, Dimension]]:
        if x in self._makers:
            maker, k = self._makers[x]
            yield from ((maker, d) for d in self.usable(maker) if d.outputs[k] == axis)
        for reader, k in self._readers[x]:
            yield from ((reader, d) for d in self.usable(reader) if d.reads.get(k) == axis)

    def _is_fused(self, spread: Spread, reader: Instruction, k: int) -> bool:
        """Whether one item of an operand is made by the same item of a member."""
        maker, j = self._makers.get(reader.reads[k], (None, 0))
        if maker not in spread or reader not in spread or k not in spread[reader].reads:
            return False
        return spread[maker].outputs[j] == spread[reader].reads[k]

    def _stages(self, spread: Spread) -> dict[int, list[Instruction]]:
        depths: dict[Instruction, int] = {}
        # The first stage that can read an instruction's results whole.
        ready: dict[Instruction, int] = {}
        stages: defaultdict[int, list[Instruction]] = defaultdict(list)
        for each in self._flow.instructions:
            makers = [
                (k, self._makers[x][0]) for k, x in enumerate(each.reads) if x in self._makers
            ]
            steps = (depths[m] if self._is_fused(spread, each, k) else ready[m] for k, m in makers)
            depths[each] = ready[each] = max(steps, default=0)
            if each.kind in _FREE:
                ready[each] = max((ready[maker] for _, maker in makers), default=0)
            elif each in spread:
                ready[each] += 1
                stages[depths[each]].append(each)
        return {
            k: members for k, members in stages.items() if any(m.kind in _ANCHORS for m in members)
        }

    def _stored(self, members: Sequence[Instruction], spread: Spread) -> set[Tensor]:
        """The results of a stage that anything else needs."""
        inside = set(members)

        def escapes(y: Tensor) -> bool:
            return y in self._flow.outputs or any(
                not self._is_fused(spread, reader, k)
                or (reader not in inside and (reader.kind != "view" or escapes(reader.outputs[0])))
                for reader, k in self._readers[y]
            )

        return {y for each in members for y in each.outputs if escapes(y)}

    def merit(self, spread: Spread) -> float:
        stages = self._stages(spread).values()
        stored = sum(y.size for members in stages for y in self._stored(members, spread))
        # Each item adds all of a large total in memory, unless it scatters.
        stored += sum(
            spread[each].size * y.size
            for members in stages
            for each in members
            for y, fold in zip(each.outputs, spread[each].folds)
            if fold and each.kind == "reduce" and y.size > thresholds.SUMMED_IN_REGISTERS
        )
        return sum(work.work(*members) for members in stages) - thresholds.STORED_PENALTY * stored

    def mapped(self, spread: Spread) -> list[Instruction]:
        """The instructions, with each stage replaced by a map."""
        replacements: dict[Instruction, list[Instruction]] = {}
        for members in self._stages(spread).values():
            replacements |= {each: [] for each in members}
            replacements[members[0]] = self._as_map(members, spread)
        made = [new for old in self._flow.instructions for new in replacements.get(old, [old])]
        return _in_order(made, self._flow)

    def _as_map(self, members: Sequence[Instruction], spread: Spread) -> list[Instruction]:
        length, line, stored = (
            spread[members[0]].size,
            members[0].line,
            self._stored(members, spread),
        )
        items: dict[Axis, Tensor] = {}
        rows: dict[Tensor, Tensor] = {}  # Each input of the body, and the map's for it.
        before, body, after = list[Instruction](), list[Instruction](), list[Instruction]()

        def add(each: Instruction) -> list[Tensor]:
            dimension = spread[each]
            reads = [item(each, k) if k in dimension.reads else x for k, x in enumerate(each.reads)]
            instructions, results = item_of(each, dimension, reads)
            body.extend(instructions)
            pairs = zip(each.outputs, dimension.outputs, results)
            items.update(((y, axis), own) for y, axis, own in pairs if axis is not None)
            return results

        def item(reader: Instruction, k: int) -> Tensor:
            x, axis = reader.reads[k], spread[reader].reads[k]
            if (x, axis) in items:
                return items[x, axis]
            if self._is_fused(spread, reader, k) and self._makers[x][0].kind in _FREE:
                return add(self._makers[x][0])[0]
            own = items[x, axis] = Tensor(without(x.shape, axis), x.dtype)
            rows[own] = x if axis == 0 else Tensor((length, *own.shape), x.dtype)
            if axis:
                order = [k + (k < axis) if k != axis else 0 for k in range(len(x.shape))]
                before.append(_transposition(x, rows[own], order))
            return own

        results, outputs, folds = [], [], []
        for each in members:
            dimension, beside = spread[each], []
            for k, (y, own) in enumerate(zip(each.outputs, add(each))):
                axis, fold = (
                    dimension.outputs[k],
                    dimension.folds[k] if k < len(dimension.folds) else None,
                )
                if axis is None and not fold:
                    beside.append(y)
                elif y in stored:
                    results.append(own)
                    folds.append(fold)
                    outputs.append(Tensor((length, *own.shape), y.dtype) if axis else y)
                    if axis:
                        order = [axis, *(j for j in range(len(y.shape)) if j != axis)]
                        after.append(_transposition(outputs[-1], y, order))
            if beside:  # A loop's results that no item has a part in come from a loop of their own.
                others = [y if y in beside else Tensor(y.shape, y.dtype) for y in each.outputs]
                after.append(_for_only(replace(each, outputs=others), beside))
        last = (own for (x, axis), own in items.items() if 0 < axis == len(x.shape) - 1)
        aligned = sum(own.size for own in last if own.size > 1 and (own in rows or own in results))
        params = {"length": length, "folds": tuple(folds), "aligned": aligned}
        whole = Instruction(
            "map", list(rows.values()), outputs, params, (Flow(list(rows), body, results),), line
        )
        return [*before, whole, *after]


def _for_only(instruction: Instruction, results: list[Tensor]) -> Instruction:
    return prune(Flow([], [instruction], results)).instructions[0]


def _axes(each: Instruction, dimension: Dimension) -> Iterator[Axis]:
    yield from ((each.reads[k], axis) for k, axis in dimension.reads.items())
    yield from ((y, axis) for y, axis in zip(each.outputs, dimension.outputs) if axis is not None)


def _transposition(x: Tensor, y: Tensor, order: Sequence[int]) -> Instruction:
    """`order` has the axis of y for each of x."""
    return Instruction("view", [x], [y], {"axes": tuple(map(Reading, order))})


def _in_order(instructions: list[Instruction], flow: Flow) -> list[Instruction]:
    """Those that the results need, each as early as its place in the list allows."""
    makers: Mapping[Tensor, int] = {
        y: k for k, each in enumerate(instructions) for y in each.outputs
    }
    needs = {
        k: [makers[x] for x in each.reads if x in makers] for k, each in enumerate(instructions)
    }
    live = dependence.reach(needs, (makers[y] for y in flow.outputs if y in makers))
    sorter, ready, ordered = TopologicalSorter({k: needs[k] for k in live}), list[int](), []
    sorter.prepare()
    while sorter.is_active():
        for k in sorter.get_ready():
            heappush(ready, k)
        ordered.append(heappop(ready))
        sorter.done(ordered[-1])
    return [instructions[k] for k in ordered]
