"""Draws docs/speed.svg from the tables of docs/performance.md that have a column "Times the peer".

python benchmarks/chart.py
"""

from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
COLUMN = "Times the peer"
COLOURS = ("#1f77b4", "#e8871e")
TEXT = "#768390"  # legible on light and on dark pages
PANEL, LABELS, UNIT, BAR, TOP = 440, 140, 62, 13, 58  # pixels; a UNIT is the peer's speed
LONGEST = 4.0  # a longer bar is cut off

Ratios = dict[str, dict[str, float]]  # by workload, then model


def read_tables(page: str) -> Iterator[tuple[str, Ratios]]:
    for section in page.split("\n## "):
        for block in section.split("\n\n"):
            if block.startswith("|") and COLUMN in block:
                head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in block.splitlines())
                ratios: Ratios = {}
                for row in rows:
                    ratios.setdefault(row[2], {})[row[1]] = float(row[head.index(COLUMN)])
                yield section.splitlines()[0], ratios


def draw_panel(title: str, ratios: Ratios) -> Iterator[str]:
    models = list(next(iter(ratios.values())))
    yield f'<text y="16" font-weight="bold">{title}</text>'
    for index, model in enumerate(models):
        yield f'<text x="{LABELS + 120 * index}" y="40" fill="{COLOURS[index]}">■ {model}</text>'
    y = TOP
    for workload, by_model in ratios.items():
        yield f'<text y="{y + BAR + 4}">{workload}</text>'
        for model, ratio in by_model.items():
            width = round(min(ratio, LONGEST) * UNIT)
            yield f'<rect x="{LABELS}" y="{y}" width="{width}" height="{BAR}" fill="{COLOURS[models.index(model)]}"/>'
            yield f'<text x="{LABELS + width + 4}" y="{y + BAR - 2}">{"» " * (ratio > LONGEST)}{ratio:#.3g}</text>'
            y += BAR + 1
        y += BAR
    yield f'<path d="M{LABELS + UNIT} {TOP - 6}V{y - 6}" stroke="{TEXT}" stroke-dasharray="3"/>'
    yield f'<text x="{LABELS + UNIT}" y="{y + 8}" text-anchor="middle">the peer\'s speed</text>'


def main() -> None:
    tables = list(read_tables((DOCS / "performance.md").read_text()))
    height = TOP + max(len(ratios) for _, ratios in tables) * (3 * BAR + 2) + 16
    style = f'font-family="sans-serif" font-size="12" fill="{TEXT}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {(PANEL + 20) * len(tables)} {height}" {style}>']
    for index, table in enumerate(tables):
        lines += (f'<g transform="translate({(PANEL + 20) * index})">', *draw_panel(*table), "</g>")
    (DOCS / "speed.svg").write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    main()
