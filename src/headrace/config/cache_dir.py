"""The cache directory, which keeps slow-to-build artefacts between launches."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """The directory may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "headrace"
