"""The command line and environment of a Python subprocess."""

import os
import sys


def python_module(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment for a child that imports from where this process does, and from nowhere else.

    Without -P it would import from the current folder, which may be a checkpoint's.
    """
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return [sys.executable, "-P", "-m", module, *arguments], {**os.environ, "PYTHONPATH": path}
