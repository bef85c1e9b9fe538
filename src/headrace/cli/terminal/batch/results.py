"""A batch's output file. Rows are only ever appended, so a kill can harm no more than the last."""

import codecs
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from headrace.cli.terminal.batch.format import ID_PREFIX, BatchResult
from headrace.cli.terminal.batch.settings import Settings
from headrace.client.printable import one_line
from headrace.errors import StartupError

ROW_START = b'{"id":"' + ID_PREFIX.encode()
LINE_BREAKS = "\x85\u2028\u2029"  # JSON allows them in a string, but many readers split lines at them


class Results:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.rows = 0
        self.errors = 0
        self.first_error: str | None = None
        self.unattributed = 0  # answers that do not record their settings
        self._settings: dict[bytes, Settings] = {}  # those that the others record, each once
        self._file = file

    def resume(self, remove_line: Callable[[str], bool]) -> None:
        """Removes each row's pending line. The file is not changed until all of it has proved to be this batch's."""
        self._file.seek(0)
        text = b"\n"
        for number, text in enumerate(self._file, 1):
            if not (content := text.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                row = msgspec.json.decode(content, type=BatchResult)
            except (ValueError, RecursionError):
                if not text.endswith(b"\n") and ROW_START.startswith(text[: len(ROW_START)]):
                    self._file.truncate(self._file.tell() - len(text))  # a kill has torn it
                    return
                raise StartupError(
                    f"{self.path} exists, and its line {number} is not a row of a batch. Give -o another file."
                ) from None
            if not remove_line(row.id):
                raise StartupError(
                    f"Line {number} of {self.path} (custom_id {row.custom_id!r}) repeats a row, or is for a request "
                    "that the input does not have as it was. Delete that line, or give -o another file."
                )
            self._count(row)
            if row.settings:
                self._settings[msgspec.json.encode(row.settings)] = row.settings
            elif row.response:
                self.unattributed += 1
        if not text.endswith(b"\n"):
            self._write(b"\n")

    def check_settings(self, now: Settings) -> None:
        for earlier in self._settings.values():
            if difference := next(earlier.differences(now), None):
                raise StartupError(f"The rows of {self.path} are from {one_line(difference)}. Give -o another file.")

    def add(self, row: BatchResult) -> None:
        encoded = msgspec.json.encode(row)
        for character in LINE_BREAKS:
            encoded = encoded.replace(character.encode(), b"\\u%04x" % ord(character))
        self._write(encoded + b"\n")
        self._count(row)

    def _count(self, row: BatchResult) -> None:
        self.rows += 1
        if row.error:
            self.errors += 1
            self.first_error = self.first_error or one_line(row.error.message)

    def _write(self, data: bytes) -> None:
        """Past the file's buffer, which would lose rows to a kill."""
        with _write_errors(self.path):
            while data:
                data = data[os.write(self._file.fileno(), data) :]


@contextmanager
def open_results(path: Path, source: Path) -> Iterator[Results]:
    with _write_errors(path):
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} is not a regular file, which -o must be, so that a batch can resume from it.")
        if path.exists() and path.samefile(source):
            raise StartupError(f"{path} is the input itself. Give -o another file.")
        file = path.open("a+b")
    with file:
        with _write_errors(path):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it ends with the process, however that ends
            except BlockingIOError:
                raise StartupError(
                    f"Another batch is writing to {path}. Let it end, or give -o another file."
                ) from None
        yield Results(path, file)
        with _write_errors(path):
            os.fsync(file.fileno())


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from None
