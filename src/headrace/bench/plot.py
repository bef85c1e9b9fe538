"""Plots a rate sweep as SVG: a row for each workload, a panel each for TTFT and TPOT, a colour for each target."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import count, cycle
from typing import NamedTuple

from headrace.bench.sweep import Curve, Point
from headrace.bench.workloads import WORKLOADS, Workload

LATENCIES = {"first_token_ms": "Time to first token, ms", "per_output_token_ms": "Time per output token, ms"}
LINE_STYLES = {"p50": ("median", "none"), "p99": ("99th percentile", "5 4")}  # with the name and the dashes of its line
COLOURS = ("#1f77b4", "#e8871e", "#2a9d62", "#c23b5a", "#7d5bbe", "#6b6b6b")
INK, GRID = "#333", "#e3e3e3"
WIDTH, HEIGHT = 380, 240  # pixels, of a panel inside its axes
LEFT, RIGHT, ABOVE, BELOW = 64, 26, 56, 56  # around a panel
LINE = 20  # of the legend
MAX_TICKS = 8


class Axis(NamedTuple):
    ticks: list[float]
    is_logarithmic: bool

    def share(self, value: float) -> float:
        """How far along the axis the value lies, from 0 to 1."""
        first, last = self.ticks[0], self.ticks[-1]
        return math.log(value / first, last / first) if self.is_logarithmic else (value - first) / (last - first)


def plot(title: str, curves: Sequence[Curve]) -> str:
    colours = dict(zip(dict.fromkeys(curve.target for curve in curves), cycle(COLOURS)))
    keys = [(target, colour, "none") for target, colour in colours.items()]
    keys += [(name, INK, dashes) for name, dashes in LINE_STYLES.values()]
    parts = [f'<text x="{LEFT}" y="28" font-size="16" font-weight="bold">{escape(title)}</text>']
    y = 32
    for name, colour, dashes in keys:
        y += LINE
        parts.append(f'<path d="M{LEFT} {y - 4}h28" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>')
        parts.append(f'<text x="{LEFT + 36}" y="{y}">{escape(name)}</text>')
    y += LINE // 2
    for name in dict.fromkeys(curve.workload for curve in curves):
        own = [curve for curve in curves if curve.workload == name]
        parts.append(f'<text x="{LEFT}" y="{y + LINE}" font-weight="bold">{name}: {_lengths(WORKLOADS[name])}</text>')
        for column, latency in enumerate(LATENCIES):
            corner = f"{LEFT + column * (LEFT + WIDTH + RIGHT)} {y + ABOVE}"
            parts += (f'<g transform="translate({corner})">', *_panel(own, latency, colours), "</g>")
        y += ABOVE + HEIGHT + BELOW
    size = f'viewBox="0 0 {len(LATENCIES) * (LEFT + WIDTH + RIGHT)} {y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="{INK}">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _lengths(workload: Workload) -> str:
    """Not `about`, since a sweep takes only the lengths of the requests, and not their number."""
    spans = [sorted({min(column), max(column)}) for column in zip(*workload.lengths(), strict=True)]
    inputs, outputs = (" to ".join(f"{length:,}" for length in span) for span in spans)
    return f"{inputs} tokens in, {outputs} out" + (f", after {workload.shared:,} shared" if workload.shared else "")


def _panel(curves: Sequence[Curve], latency: str, colours: dict[str, str]) -> Iterator[str]:
    """Nothing, if there is no such latency: a prefill has only a first token."""

    def values(curve: Curve, percentile: str) -> list[tuple[Point, float]]:
        return [
            (point, by_percentile[percentile]) for point in curve.points if (by_percentile := getattr(point, latency))
        ]

    everything = [pair for curve in curves for percentile in LINE_STYLES for pair in values(curve, percentile)]
    if not everything:
        return
    x_axis = _linear_axis(max(point.tokens_per_second for point, _ in everything))
    y_axis = _logarithmic_axis(min(value for _, value in everything), max(value for _, value in everything))
    yield f'<text y="-12">{LATENCIES[latency]}, on a logarithmic scale</text>'
    yield from _grid(x_axis, y_axis, f"{curves[0].counts.capitalize()} tokens a second")
    for curve in curves:
        colour = colours[curve.target]
        for percentile, (name, dashes) in LINE_STYLES.items():
            vertices = []
            for point, value in values(curve, percentile):
                x, y = WIDTH * x_axis.share(point.tokens_per_second), HEIGHT * (1 - y_axis.share(value))
                vertices.append(f"{x:.1f},{y:.1f}")
                hint = f"<title>{point.offered_per_second:,.2f} requests a second: {name} {value:,.2f} ms</title>"
                yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}">{hint}</circle>'
            stroke = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
            yield f'<polyline points="{" ".join(vertices)}" fill="none" pointer-events="none" {stroke}/>'


def _grid(x_axis: Axis, y_axis: Axis, label: str) -> Iterator[str]:
    for tick in x_axis.ticks:
        x = round(WIDTH * x_axis.share(tick), 1)
        yield f'<path d="M{x} 0V{HEIGHT}" stroke="{GRID}"/>'
        yield f'<text x="{x}" y="{HEIGHT + 18}" text-anchor="middle">{tick:,.10g}</text>'
    for tick in y_axis.ticks:
        y = round(HEIGHT * (1 - y_axis.share(tick)), 1)
        yield f'<path d="M0 {y}H{WIDTH}" stroke="{GRID}"/>'
        yield f'<text x="-8" y="{y}" dy="4" text-anchor="end">{tick:,.10g}</text>'
    yield f'<text x="{WIDTH // 2}" y="{HEIGHT + 38}" text-anchor="middle">{label}</text>'


def _round_numbers(near: float) -> Iterator[float]:
    """1, 2, 5, 10 and so on, from the power of ten that is at or below `near`."""
    return (digit * 10.0**power for power in count(math.floor(math.log10(near))) for digit in (1, 2, 5))


def _linear_axis(most: float) -> Axis:
    step = next(step for step in _round_numbers(most / MAX_TICKS) if most / step <= MAX_TICKS - 2)
    return Axis([index * step for index in range(math.ceil(most / step) + 1)], is_logarithmic=False)


def _logarithmic_axis(least: float, most: float) -> Axis:
    """Past saturation, latency grows by orders of magnitude."""
    ticks: list[float] = []
    for tick in _round_numbers(least):
        ticks = [*ticks, tick] if tick > least else [tick]
        if tick > most:
            break
    return Axis(ticks, is_logarithmic=True)
