"""Plots a rate sweep: a row for each workload, a panel each for TTFT and TPOT, a colour for each target."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from headrace.bench.sweep import Curve
from headrace.bench.workloads import WORKLOADS, Workload

LATENCIES = {"first_token_ms": "Time to first token, ms", "per_output_token_ms": "Time per output token, ms"}


@rc_context({"svg.fonttype": "none"})  # so that text stays text
def save_plot(path: Path, title: str, curves: Sequence[Curve]) -> None:
    plot(title, curves).savefig(path)


def plot(title: str, curves: Sequence[Curve]) -> Figure:
    workloads = list(dict.fromkeys(curve.workload for curve in curves))
    colours = {target: f"C{index}" for index, target in enumerate(dict.fromkeys(curve.target for curve in curves))}
    figure = Figure(figsize=(11, 1 + 3.5 * len(workloads)), layout="constrained")
    figure.suptitle(title, fontweight="bold", parse_math=False)
    for name, row in zip(workloads, figure.subplots(len(workloads), len(LATENCIES), squeeze=False), strict=True):
        row[0].set_title(f"{name}: {_lengths(WORKLOADS[name])}", loc="left")
        for axes, latency in zip(row, LATENCIES, strict=True):
            _panel(axes, [curve for curve in curves if curve.workload == name], latency, colours)
    keys = [Line2D([], [], color=colour, label=target) for target, colour in colours.items()]
    keys.append(Line2D([], [], color="black", linestyle="-", label="median, with the requests a second"))
    keys.append(Line2D([], [], color="black", linestyle="--", label="99th percentile"))
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _panel(axes: Axes, curves: Sequence[Curve], latency: str, colours: dict[str, str]) -> None:
    for curve in curves:
        points = [point for point in curve.points if getattr(point, latency)]
        throughputs = [point.tokens_per_second for point in points]
        medians, tails = ([getattr(point, latency)[name] for point in points] for name in ("p50", "p99"))
        axes.plot(throughputs, medians, "o-", throughputs, tails, "o--", color=colours[curve.target])
        for point, x, y in zip(points, throughputs, medians, strict=True):
            axes.annotate(f"{point.offered_per_second:,.4g}", (x, y), (5, -10), textcoords="offset points", size=8)
    axes.set_visible(bool(axes.texts))  # a prefill has only a first token
    axes.set_yscale("log")  # past saturation, latency grows by orders of magnitude
    axes.margins(0.1)
    axes.set(xlabel=f"{curves[0].counts.capitalize()} tokens a second", ylabel=LATENCIES[latency], xlim=(0, None))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def _lengths(workload: Workload) -> str:
    """Not `about`, since a sweep takes only the lengths of the requests, and not their number."""
    spans = [sorted({min(column), max(column)}) for column in zip(*workload.lengths(), strict=True)]
    inputs, outputs = (" to ".join(f"{length:,}" for length in span) for span in spans)
    return f"{inputs} tokens in, {outputs} out" + (f", after {workload.shared:,} shared" if workload.shared else "")
