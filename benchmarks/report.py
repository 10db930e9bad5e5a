"""Writes a suite's page of the docs: its method, a table, a plot and the machine."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import machine
from benchmarks.harness import OURS, Row

PAGES = Path(__file__).parents[1] / "docs" / "benchmarks"

_SCALES = {
    "s": [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "bytes": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1.0, "B")],
}
_COLOURS = {True: "#2a7f62", False: "#c8452f", None: "#8a8f98"}


@dataclass
class ShareRow(Row):
    """A row whose target is a share of the machine's peak, and not a ratio to a peer."""

    least_share: float = 0.85


@dataclass
class CountRow(Row):
    """A row of counts, each in a column of its own. It has no `figures`."""

    cells: Mapping[str, str] = field(default_factory=dict)


def line(row: Row) -> str:
    if isinstance(row, CountRow):
        return f"{row.work}: " + "; ".join(f"{name} {text}" for name, text in row.cells.items())
    figures = ", ".join(f"{name} {_amount(x, row.unit)}" for name, x in row.figures.items())
    notes = [_ratio(row), _target(row) and f"target {_target(row)} {_verdict(row)}", _share(row)]
    return "; ".join([f"{row.work}: {figures}", *filter(None, notes)])


def write(name: str, heading: str, rows: Sequence[Row]) -> None:
    """A GPU's figures go to a folder of their own, and leave the CPU's pages as they are."""
    if not rows:
        return
    folder = PAGES / "cuda" if machine.on_gpu() else PAGES
    folder.mkdir(parents=True, exist_ok=True)
    title, _, method = inspect.cleandoc(heading).partition("\n")
    parts = [f"# {title.rstrip('.')}", method.strip(), _table(rows), _legend(rows)]
    if compared := [row for row in rows if _has_ratio(row)]:
        _plot(compared, folder / f"{name}.svg")
        parts.append(f"![The ratios of the table, with their targets]({name}.svg)")
    parts += [
        f"Measured on {machine.hardware()}, with {machine.versions()}. To measure again:",
        f"```sh\npython -m benchmarks {name} --write\n```",
    ]
    (folder / f"{name}.md").write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")


def _amount(value: float, unit: str) -> str:
    scales = _SCALES.get(unit, [(1.0, unit)])
    scale, name = next((pair for pair in scales if value >= 0.9995 * pair[0]), scales[-1])
    return f"{float(f'{value / scale:.3g}'):g} {name}"


def _is_negligible(row: Row) -> bool:
    """Our memory does not grow as the peers' does, so a ratio would show only the size chosen."""
    peers = [figure for name, figure in row.figures.items() if name != OURS]
    return row.unit == "bytes" and 100 * row.figures[OURS] < min(peers, default=0)


def _has_ratio(row: Row) -> bool:
    return len(row.figures) > 1 and row.figures[OURS] > 0 and not _is_negligible(row)


def _ratio(row: Row) -> str:
    return f"{row.ratio:.2f}x" if _has_ratio(row) else ""


def _shares(row: Row) -> dict[str, float]:
    shares = {}
    if row.unit == "s" and row.bytes_moved:
        shares["bandwidth"] = row.bytes_moved / row.figures[OURS] / machine.bandwidth()
    if row.unit == "s" and row.flops:
        shares["FMA peak"] = row.flops / row.figures[OURS] / machine.peak_flops()
    return shares


def _share(row: Row) -> str:
    return ", ".join(f"{share:.0%} of {name}" for name, share in _shares(row).items())


def _target(row: Row) -> str:
    if isinstance(row, ShareRow):
        return f"{row.least_share:.0%}"
    return "" if row.target is None else f"{row.target:g}x"


def _is_met(row: Row) -> bool | None:
    if isinstance(row, ShareRow):
        return max(_shares(row).values()) >= row.least_share
    if row.target is None or len(row.figures) == 1:
        return None
    return row.figures[OURS] == 0 or row.ratio >= row.target


def _verdict(row: Row) -> str:
    return {True: "met", False: "MISSED", None: ""}[_is_met(row)]


def _table(rows: Sequence[Row]) -> str:
    names = dict.fromkeys([OURS, *(name for row in rows for name in row.figures)])
    columns = {"work": [row.work.replace("|", "\\|") for row in rows]}
    for name in names:
        columns[name] = [
            _amount(r.figures[name], r.unit) if name in r.figures else "" for r in rows
        ]
    counts = [row.cells if isinstance(row, CountRow) else {} for row in rows]
    for name in (name for cells in counts for name in cells):
        columns[name] = [cells.get(name, "") for cells in counts]
    columns["ratio"] = [_ratio(row) for row in rows]
    columns["target"] = [_target(row) for row in rows]
    columns["result"] = [_verdict(row).replace("MISSED", "**MISSED**") for row in rows]
    columns["share of the machine"] = [_share(row) for row in rows]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    lines = [list(columns), ["---", *["---:"] * (len(columns) - 1)], *zip(*columns.values())]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _legend(rows: Sequence[Row]) -> str:
    sentences = []
    if any(map(_has_ratio, rows)):
        sentences.append(
            f"The ratio is the best peer's figure over that of {OURS}: below 1 is a loss."
        )
    if any(map(_is_negligible, rows)):
        sentences.append("Memory under 1% of the peer's has no ratio: compare the amounts.")
    shown = {name for row in rows for name in _shares(row)}
    if "bandwidth" in shown:
        sentences.append(
            f"Bandwidth is the measured {machine.bandwidth() / 1e9:.0f} GB/s of main memory, so "
            "work that stays in a cache can pass 100%."
        )
    if "FMA peak" in shown:
        sentences.append(
            f"The FMA peak is the measured {machine.peak_flops() / 1e9:.0f} GFLOP/s in float32."
        )
    return "\n".join(sentences)


def _plot(rows: Sequence[Row], path: Path) -> None:
    """Bars start at 1 on a logarithmic axis, so a loss is as long as the same win."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    places = range(len(rows))
    figure = Figure(figsize=(8, 0.9 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [max(row.ratio, 1 / 1024) for row in rows]
    colours = [_COLOURS[_is_met(row)] for row in rows]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, height=0.6, color=colours)
    targets = [(row.target, k) for k, row in enumerate(rows) if row.target]
    if targets:
        axes.plot(*zip(*targets), "|", color="black", markersize=12, markeredgewidth=2)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xscale("log", base=2)
    extent = [1, *ratios, *(target for target, _ in targets)]
    axes.set_xlim(min(extent) / 1.5, max(extent) * 1.5)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(places, [row.work for row in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(f"best peer / {OURS}; a tick marks the target", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": path.stem}):
        figure.savefig(path, metadata={"Date": None})
