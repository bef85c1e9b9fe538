"""Opens a text file as people save them: in UTF-8, UTF-16 or UTF-32, with or without a BOM, with any line ending."""

import codecs
import io
import json
from pathlib import Path
from typing import TextIO

from headrace.errors import StartupError

# A lone surrogate, which no valid bytes decode to. U+FFFD would not do, since a file may well hold that.
UNREADABLE = "\udcff"

codecs.register_error(__name__, lambda error: (UNREADABLE, getattr(error, "end", 0)))


def decode_user_text(raw: io.BufferedReader) -> TextIO:
    """Bytes that are not text come out as `UNREADABLE`, so that a reader can name their line and go on."""
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek()[:4]), errors=__name__)


def open_user_text(path: Path) -> TextIO:
    try:
        return decode_user_text(path.open("rb"))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None


def read_user_text(path: Path) -> str:
    with open_user_text(path) as file:
        return whole_text(file, str(path))


def whole_text(file: TextIO, name: str) -> str:
    """Reads all of a file, and raises if any bytes of it are not text."""
    text = file.read()
    if (position := text.find(UNREADABLE)) >= 0:
        line = text.count("\n", 0, position) + 1
        raise StartupError(f"Line {line} of {name} has bytes that are not text. Save the file as UTF-8.")
    return text
