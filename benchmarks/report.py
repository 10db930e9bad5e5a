"""Writes a suite's page of the docs."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import Row

PAGES = Path(__file__).parents[1] / "docs" / "benchmarks"


def line(row: Row) -> str:
    figures = ", ".join(f"{name} {value:.4g} {row.unit}" for name, value in row.figures.items())
    return f"{row.work}: {figures}; ratio {row.ratio:.2f}, target {row.target}"


def write(name: str, heading: str, rows: Sequence[Row]) -> None:
    PAGES.mkdir(exist_ok=True)
    (PAGES / f"{name}.md").write_text(
        "\n".join([f"# {heading}", *(f"- {line(r)}" for r in rows), ""])
    )
