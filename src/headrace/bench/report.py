import dataclasses
import json
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from headrace.bench.measure import PERCENTILES, Result
from headrace.contract.errors import StartupError

LEAST_WIDTH = 170  # so that a pipe's default of 80 columns does not cut the figures short


def report(setting: dict[str, Any], results: list[Result], json_path: Path | None) -> None:
    caption = ", ".join(f"{name} {value}" for name, value in setting.items() if value is not None)
    table = Table("", "Target", box=box.SIMPLE, caption=caption, caption_justify="left")
    ranks = " / ".join(PERCENTILES)
    for heading in ("Tokens/s", "Of limit", f"First token, ms\n{ranks}", f"Between, ms\n{ranks}"):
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
    Console(width=max(LEAST_WIDTH, Console().width)).print(table)
    if json_path:
        content = {**setting, "results": [dataclasses.asdict(result) for result in results]}
        try:
            json_path.write_text(json.dumps(content, indent=2) + "\n")
        except OSError as error:
            raise StartupError(f"--json {json_path} cannot be written: {error.strerror}.") from None
