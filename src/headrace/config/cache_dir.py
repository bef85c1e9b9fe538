"""Where what is slow to make is kept between launches."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """It may not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "headrace"
