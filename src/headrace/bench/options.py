import argparse
from pathlib import Path
from typing import NamedTuple

from headrace.bench.workloads import WORKLOADS


class BenchOptions(NamedTuple):
    workloads: list[str] | None
    urls: list[str] | None
    with_schema: bool
    adapters: int | None
    runs: int
    json_path: Path | None


def _at_least_one(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError("it must be a whole number, at least 1")
    return int(text)


def add_bench_options(parser: argparse.ArgumentParser) -> None:
    listed = "; ".join(f"{name}: {workload.about}" for name, workload in WORKLOADS.items())
    parser.add_argument(
        "--workload", dest="workloads", nargs="+", choices=WORKLOADS, type=str.upper, metavar="NAME",
        help=f"by default G1 to G4 on a GPU, and otherwise C1 to C4. {listed}",
    )  # fmt: skip
    parser.add_argument(
        "--url", dest="urls", nargs="+", metavar="URL",
        help="OpenAI-compatible servers to measure, in turns. MODEL then only gives the shape for the limit",
    )  # fmt: skip
    parser.add_argument("--with-schema", action="store_true", help="also measure with a JSON schema on every request")
    parser.add_argument(
        "--adapters", type=_at_least_one, metavar="N",
        help="give the requests, in turns, N made-up adapters of --max-lora-rank, by default 16",
    )  # fmt: skip
    parser.add_argument("--runs", type=_at_least_one, default=3, help="timed runs, after one to warm up (default: 3)")
    parser.add_argument("--json", dest="json_path", type=Path, metavar="FILE", help="write the results there too")
