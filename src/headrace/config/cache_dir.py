"""The cache directory, which keeps slow-to-build artefacts between launches."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory


def cache_folder() -> Path:
    """The directory may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "headrace"


def write_atomically(path: Path, content: bytes) -> None:
    """Another process may be reading or writing the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        unfinished = Path(scratch, path.name)
        unfinished.write_bytes(content)
        unfinished.replace(path)
