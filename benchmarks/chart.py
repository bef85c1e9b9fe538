"""Draws docs/images/speed.svg from docs/performance.md's multiples of a peer's speed, written as (**1.23**).

python benchmarks/chart.py
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
RATIO = re.compile(r"\(\*\*([\d.]+)\*\*\)")
AHEAD, BEHIND = "#1f77b4", "#e8871e"
TEXT = "#768390"  # legible on light and on dark pages
LABELS, COLUMN, ROW = 200, 110, 24  # pixels
BAR = 66  # the longest, for four times the peer's speed or more

Table = list[list[str]]


def read_tables(page: str) -> Iterator[tuple[str, Table]]:
    for section in page.split("\n## "):
        for block in section.split("\n\n"):
            if block.startswith("|") and RATIO.search(block):
                head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
                yield section.splitlines()[0], [head, *rows]


def draw_table(title: str, table: Table, top: int) -> Iterator[str]:
    """A bar's length is the logarithm of its ratio."""
    head, *rows = table
    yield f'<text y="{top + ROW}" font-weight="bold">{title}</text>'
    for column, workload in enumerate(head[1:]):
        yield f'<text x="{LABELS + COLUMN * column}" y="{top + ROW}">{workload}</text>'
    for index, (model, *cells) in enumerate(rows):
        y = top + ROW * (index + 2)
        yield f'<text y="{y}">{model}</text>'
        for column, cell in enumerate(cells):
            if found := RATIO.search(cell):
                ratio, x = float(found[1]), LABELS + COLUMN * column
                width, colour = max(1, round(BAR * min(abs(math.log(ratio, 4)), 1))), AHEAD if ratio >= 1 else BEHIND
                yield f'<text x="{x}" y="{y}" fill="{colour}" font-weight="bold">{found[1]}</text>'
                yield f'<rect x="{x + 34}" y="{y - 11}" width="{width}" height="13" fill="{colour}"/>'


def main() -> None:
    lines: list[str] = []
    top = 0
    for title, table in read_tables((DOCS / "performance.md").read_text("utf-8")):
        lines += draw_table(title, table, top)
        top += ROW * (len(table) + 1)
    style = f'font-family="sans-serif" font-size="12" fill="{TEXT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LABELS + 6 * COLUMN} {top}" {style}>'
    (DOCS / "images/speed.svg").write_text("\n".join([opening, *lines, "</svg>\n"]), "utf-8")


if __name__ == "__main__":
    main()
