"""The command-line options of `headrace bench`."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from msgspec import Struct

from headrace.bench.workloads import MAX_ARRIVALS, WORKLOADS
from headrace.config.options import About, Parse, Positive
from headrace.errors import StartupError

DEFAULT_RUNS = 3
DEFAULT_SECONDS = 30.0


def _workload_name(text: str) -> str:
    if text.upper() not in WORKLOADS:
        raise ValueError(f"it is one of {', '.join(WORKLOADS)}")
    return text.upper()


def _above_zero(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"{text} is not a number above 0")


def _output_file(text: str) -> Path:
    """A mistake shows now, and not after minutes of measuring."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError("it must be a file in a folder that exists")
    return path


def _plot_file(text: str) -> Path:
    if not text.lower().endswith((".svg", ".png", ".pdf")):
        raise ValueError("it must end in .svg, .png or .pdf")
    return _output_file(text)


WorkloadName = Annotated[str, Parse(_workload_name)]
AboveZero = Annotated[float, Parse(_above_zero)]

WORKLOAD_HELP = "by default G1 to G4 on a GPU, and otherwise C1 to C4. " + "; ".join(
    f"{name}: {workload.about}" for name, workload in WORKLOADS.items()
)
URL_HELP = "OpenAI-compatible servers to measure, interleaved. MODEL then only gives the shapes for the roofline"
ADAPTERS_HELP = "spread the requests round-robin over N random LoRA adapters of --max-lora-rank, by default 16"
SWEEP_HELP = (
    "measure latency against throughput, at these requests a second, or else at six rates up to saturation and past "
    "it. The workload gives the requests' lengths: by default G1 on a GPU, and otherwise C3"
)


class BenchOptions(Struct, frozen=True, kw_only=True):
    workload: Annotated[list[WorkloadName], About(WORKLOAD_HELP, metavar="NAME")] = []
    url: Annotated[list[str], About(URL_HELP, metavar="URL")] = []
    with_schema: Annotated[bool, About("also measure with a JSON schema on every request")] = False
    adapters: Annotated[Positive | None, About(ADAPTERS_HELP, metavar="N")] = None
    runs: Annotated[Positive | None, About(f"timed runs, after one to warm up (default: {DEFAULT_RUNS})")] = None
    sweep: Annotated[list[AboveZero] | None, About(SWEEP_HELP, nargs="*", metavar="RATE")] = None
    seconds: Annotated[
        AboveZero | None, About(f"how long requests arrive at each rate (default: {DEFAULT_SECONDS:g})")
    ] = None
    plot: Annotated[Path | None, Parse(_plot_file), About("an SVG, PNG or PDF of the sweep", metavar="FILE")] = None
    json: Annotated[Path | None, Parse(_output_file), About("write the results there too", metavar="FILE")] = None

    def __post_init__(self) -> None:
        if self.sweep is None and (self.seconds or self.plot):
            raise StartupError(f"{'--seconds' if self.seconds else '--plot'} has no effect without --sweep.")
        if self.sweep is not None and self.runs:
            raise StartupError("--runs has no effect with --sweep. For more requests at each rate, raise --seconds.")
        seconds = self.seconds or DEFAULT_SECONDS
        for rate in self.sweep or ():
            if not 1 <= rate * seconds <= MAX_ARRIVALS:
                raise StartupError(
                    f"--sweep {rate:g} for --seconds {seconds:g} makes {rate * seconds:,g} requests. "
                    f"Change one of them, so that there are 1 to {MAX_ARRIVALS:,}."
                )
