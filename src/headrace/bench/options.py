"""The command-line options of `headrace bench`."""

import argparse
import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headrace.bench.workloads import MAX_ARRIVALS, WORKLOADS
from headrace.errors import StartupError

DEFAULT_RUNS = 3
DEFAULT_SECONDS = 30.0


class BenchOptions(NamedTuple):
    workloads: list[str] | None
    urls: list[str] | None
    with_schema: bool
    adapters: int | None
    runs: int | None
    rates: list[float] | None  # of a sweep; empty if they are to be chosen
    seconds: float | None
    plot_path: Path | None
    json_path: Path | None

    def check(self) -> None:
        if self.rates is None and (self.seconds or self.plot_path):
            raise StartupError(f"{'--seconds' if self.seconds else '--plot'} has no effect without --sweep.")
        if self.rates is not None and self.runs:
            raise StartupError("--runs has no effect with --sweep. For more requests at each rate, raise --seconds.")
        seconds = self.seconds or DEFAULT_SECONDS
        for rate in self.rates or ():
            if not 1 <= rate * seconds <= MAX_ARRIVALS:
                raise StartupError(
                    f"--sweep {rate:g} for --seconds {seconds:g} makes {rate * seconds:,g} requests. "
                    f"Change one of them, so that there are 1 to {MAX_ARRIVALS:,}."
                )


def _at_least_one(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError("it must be a whole number, at least 1")
    return int(text)


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0")


def _output_file(text: str) -> Path:
    """A mistake shows now, and not after minutes of measuring."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return path


def _svg_file(text: str) -> Path:
    if not text.lower().endswith(".svg"):
        raise argparse.ArgumentTypeError(f"the plot is SVG, so {text} must end in .svg")
    return _output_file(text)


def add_bench_options(parser: argparse.ArgumentParser) -> None:
    listed = "; ".join(f"{name}: {workload.about}" for name, workload in WORKLOADS.items())
    parser.add_argument(
        "--workload", dest="workloads", nargs="+", choices=WORKLOADS, type=str.upper, metavar="NAME",
        help=f"by default G1 to G4 on a GPU, and otherwise C1 to C4. {listed}",
    )  # fmt: skip
    parser.add_argument(
        "--url", dest="urls", nargs="+", metavar="URL",
        help="OpenAI-compatible servers to measure, interleaved. MODEL then only gives the shapes for the roofline",
    )  # fmt: skip
    parser.add_argument("--with-schema", action="store_true", help="also measure with a JSON schema on every request")
    parser.add_argument(
        "--adapters", type=_at_least_one, metavar="N",
        help="spread the requests round-robin over N random LoRA adapters of --max-lora-rank, by default 16",
    )  # fmt: skip
    parser.add_argument(
        "--runs", type=_at_least_one, help=f"timed runs, after one to warm up (default: {DEFAULT_RUNS})"
    )
    parser.add_argument(
        "--sweep", dest="rates", nargs="*", type=_positive, metavar="RATE",
        help="measure latency against throughput, at these requests a second, or else at six rates up to saturation "
        "and past it. The workload gives the requests' lengths: by default G1 on a GPU, and otherwise C3",
    )  # fmt: skip
    parser.add_argument(
        "--seconds", type=_positive, help=f"how long requests arrive at each rate (default: {DEFAULT_SECONDS:g})"
    )
    parser.add_argument("--plot", dest="plot_path", type=_svg_file, metavar="FILE.svg", help="plot the sweep there")
    parser.add_argument(
        "--json", dest="json_path", type=_output_file, metavar="FILE", help="write the results there too"
    )
