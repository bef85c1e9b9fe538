"""`headrace batch`: checks the files, resumes from the existing rows, sends the rest and shows progress."""

import asyncio
import sqlite3
import sys
import time
from contextlib import closing
from typing import Any

from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from headrace.cli.terminal.batch.format import BatchResult
from headrace.cli.terminal.batch.pending import PendingLines
from headrace.cli.terminal.batch.results import Results, open_results
from headrace.cli.terminal.batch.sender import Sender
from headrace.cli.terminal.batch.settings import Settings, local_settings, served_settings
from headrace.cli.terminal.options import BatchOptions
from headrace.cli.terminal.target import check_target, open_endpoint
from headrace.client.endpoint import Endpoint
from headrace.config.text_file import open_user_text
from headrace.errors import RequestError, StartupError
from headrace.launch.args.resolve import resolve_flags

SOME_FAILED = 3  # the exit status if every line has its row, but some rows are errors
BAR_SECONDS = 0.25
LOG_SECONDS = 10.0  # between lines of progress, where there is no terminal


def batch(options: BatchOptions, values: dict[str, Any]) -> int:
    """Returns the exit status. The files are checked before any model is loaded."""
    check_target(options.url, values)
    with (
        open_user_text(options.input) as source,
        open_results(options.output, options.input) as results,
        closing(PendingLines()) as pending,
    ):
        try:
            pending.fill(source)
        except sqlite3.OperationalError as error:
            raise StartupError(
                f"Cannot copy {options.input}: {error}. Set TMPDIR to a folder with free space."
            ) from None
        if not (total := len(pending)):
            raise StartupError(f"{options.input} has no requests.")
        results.resume(pending.remove)
        if 0 < results.rows < total:
            _log(f"Resuming: {results.rows:,} of {total:,} requests have their rows.")
        if results.unattributed:
            _log(f"Rows that record no model are taken to be from this one: {results.unattributed:,}.")
        _complete(options, values, pending, results, total)
    _log(f"{results.path} has a row for each request: {total - results.errors:,} answered, {results.errors:,} failed.")
    if results.first_error:
        _log(f"The first failure: {results.first_error}")
    return SOME_FAILED if results.errors else 0


def _complete(
    options: BatchOptions, values: dict[str, Any], pending: PendingLines, results: Results, total: int
) -> None:
    """Adds the missing rows, unless those that are there are another model's."""
    local = None
    if options.url is None:
        local = local_settings(resolve_flags(values))
        results.check_settings(local)
    for row in pending.invalid_rows():
        results.add(row)
    finished = results.rows == total
    if finished and local:
        return
    with open_endpoint(options.url, values) as endpoint:
        try:
            settings = asyncio.run(served_settings(endpoint))
        except RequestError as error:
            if not finished:
                raise
            _log(f"The rows' model is not compared with the server's. {error}")
            return
        if local:
            settings = replace(local, dtype=settings.dtype)  # which the device decides, if the flag is auto
        results.check_settings(settings)
        if not finished:
            asyncio.run(Run(endpoint, settings, pending, results, total, options).finish())


class Run:
    """Sends what is left, and shows how far it has come."""

    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        pending: PendingLines,
        results: Results,
        total: int,
        options: BatchOptions,
    ) -> None:
        self._sender = Sender(endpoint, settings, pending.requests(), self._add_row, options.retry_seconds)
        self._concurrency = options.concurrency
        self._results = results
        self._total = total
        self._tokens = 0
        self._began = time.monotonic()

    async def finish(self) -> None:
        console, before = Console(stderr=True), self._results.rows
        columns = BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
        try:
            with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as bar:
                console.show_cursor()  # a kill would leave it hidden
                showing = asyncio.create_task(self._show(bar))
                await self._sender.run(self._concurrency)
                showing.cancel()
        finally:
            if before < self._results.rows < self._total:
                _log(f"Stopped at {self._results.rows:,} of {self._total:,}. The same command resumes from there.")

    def _add_row(self, row: BatchResult) -> None:
        self._results.add(row)
        match row.response and row.response.body:
            case {"usage": {"total_tokens": int(tokens)}}:
                self._tokens += tokens

    async def _show(self, bar: Progress) -> None:
        task = bar.add_task(self._status(), total=self._total, completed=self._results.rows)
        while True:
            await asyncio.sleep(LOG_SECONDS if bar.disable else BAR_SECONDS)
            bar.update(task, completed=self._results.rows, description=self._status())
            if bar.disable:
                _log(self._status())

    def _status(self) -> str:
        rate = self._tokens / (time.monotonic() - self._began)
        error = self._sender.last_error
        state = f"Retrying: {error}" if error else f"{rate:,.0f} tokens/s in and out."
        return f"{self._results.rows:,} of {self._total:,}, {self._results.errors:,} failed. {state}"


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
