"""Benchmark reports: a table in the terminal, JSON and the plot."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from headrace.bench.measure import PERCENTILES, Result
from headrace.bench.sweep import Curve
from headrace.errors import StartupError

MIN_WIDTH = 170  # so that a pipe's default of 80 columns does not cut the figures short
IN_SWEEP = ("p50", "p99")  # the percentiles that its table shows


def report(setting: dict[str, Any], results: list[Result], json_path: Path | None) -> None:
    table = _table(setting)
    percentiles = " / ".join(PERCENTILES)
    for heading in ("Tokens/s", "Of limit", f"First token, ms\n{percentiles}", f"Between, ms\n{percentiles}"):
        table.add_column(heading, justify="right")
    table.add_column("Peak MiB\nhost / device", justify="right")
    for result in results:
        table.add_row(
            result.workload,
            result.target,
            f"{result.tokens_per_second:,.1f}",
            "-" if result.share_of_limit is None else f"{result.share_of_limit:.0%}",
            " / ".join(f"{value:.1f}" for value in result.first_token_ms.values()),
            " / ".join(f"{value:.2f}" for value in result.inter_token_ms.values()) or "-",
            " / ".join(
                f"{peak >> 20:,}" if peak else "-" for peak in (result.peak_host_bytes, result.peak_device_bytes)
            ),
        )
    _publish(table, setting, results, json_path)


def report_sweep(setting: dict[str, Any], curves: list[Curve], json_path: Path | None, plot_path: Path | None) -> None:
    table = _table(setting)
    percentiles = " / ".join(IN_SWEEP)
    latencies = (f"First token, ms\n{percentiles}", f"Per output token, ms\n{percentiles}")
    for heading in ("Requests", "Refused", "Offered/s", "Served/s", "Tokens/s", *latencies):
        table.add_column(heading, justify="right")
    for curve in curves:
        for point in curve.points:
            table.add_row(
                curve.workload,
                curve.target,
                f"{point.requests:,}",
                f"{point.refused:,}",
                f"{point.offered_per_second:,.2f}",
                f"{point.served_per_second:,.2f}",
                f"{point.tokens_per_second:,.1f}",
                " / ".join(f"{ms:,.1f}" for name, ms in point.first_token_ms.items() if name in IN_SWEEP) or "-",
                " / ".join(f"{ms:,.2f}" for name, ms in point.per_output_token_ms.items() if name in IN_SWEEP) or "-",
            )
        table.add_section()
    _publish(table, setting, curves, json_path)
    if plot_path:
        from headrace.bench.plot import save_plot  # which needs the bench extra

        with _writing("--plot", plot_path):
            save_plot(plot_path, setting["model"] or "Latency against throughput", curves)


def _table(setting: dict[str, Any]) -> Table:
    caption = ", ".join(f"{name} {value}" for name, value in setting.items() if value is not None)
    return Table("", "Target", box=box.SIMPLE, caption=caption, caption_justify="left")


def _publish(table: Table, setting: dict[str, Any], results: Sequence[Result | Curve], json_path: Path | None) -> None:
    Console(width=max(MIN_WIDTH, Console().width), markup=False).print(table)
    if json_path:
        content = {**setting, "results": [dataclasses.asdict(result) for result in results]}
        with _writing("--json", json_path):
            json_path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


@contextmanager
def _writing(option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"{option} {path} cannot be written: {error.strerror}.") from None
