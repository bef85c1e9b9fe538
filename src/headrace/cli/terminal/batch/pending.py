"""The pending lines of a batch: those that have no output row yet.

They are in a temporary database, so memory does not grow with the input, which is read only once. A line's id is a
digest of its text, and its row carries that id. So the output alone tells what is done, and of which input.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator

from headrace.cli.terminal.batch.format import ID_PREFIX, BatchResult, Fault, Line, check_line, make_row

PADDING = " \t\n\ufeff\x1a"  # files that were joined have a BOM each, and perhaps DOS's end mark
SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE lines (id TEXT UNIQUE, number INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, code, message, text);
"""


class PendingLines:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # its file has no name, so not even a kill leaves it behind
        self._database.executescript(SCHEMA)
        self._num_without_id = 0

    def close(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM lines").fetchone()[0])

    def fill(self, texts: Iterable[str]) -> None:
        for number, padded in enumerate(texts, 1):
            if (text := padded.strip(PADDING)) and not text.isspace():
                self._add(number, text)

    def remove(self, row_id: str) -> bool:
        """Removes a line that is done. Returns whether there was such a line."""
        return self._database.execute("DELETE FROM lines WHERE id = ?", [row_id]).rowcount > 0

    def invalid_rows(self) -> Iterator[BatchResult]:
        """The rows of the lines that cannot be sent."""
        query = "SELECT id, number, custom_id, code, message FROM lines WHERE code IS NOT NULL"
        for row_id, number, custom_id, code, message in self._database.execute(query):
            yield make_row(Line(row_id, number, custom_id, b""), None, Fault(code, message))

    def requests(self) -> Iterator[Line]:
        query = "SELECT id, number, custom_id, text FROM lines WHERE code IS NULL ORDER BY number"
        return map(Line._make, self._database.execute(query))

    def _add(self, number: int, text: str) -> None:
        custom_id, fault = check_line(text)
        if first := self._database.execute("SELECT number FROM lines WHERE custom_id = ?", [custom_id]).fetchone():
            fault = Fault("duplicate_custom_id", f"Line {first[0]} has the custom_id {custom_id!r} already.")
            custom_id = None  # or, to a reader who looks rows up by it, this one would hide the answer
        encoded = text.encode(errors="surrogatepass")
        digest = hashlib.blake2b(encoded, digest_size=16)
        if custom_id is None:  # only such lines can be alike
            self._num_without_id += 1
            digest.update(b"\n%d" % self._num_without_id)
        values = (ID_PREFIX + digest.hexdigest(), number, custom_id, *(fault or (None, None)), encoded)
        self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", values)
