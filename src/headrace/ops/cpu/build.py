"""Compiles the C kernels for this machine, once."""

import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from headrace.contract.folder import cache_folder

SOURCES = Path(__file__).parent / "kernels"
# Contraction is off so that the compiler cannot fuse a multiply-add in one tile shape and not in another.
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fPIC", "-pthread")
NATIVE = "-mcpu=native" if platform.machine() in ("arm64", "aarch64", "ppc64le") else "-march=native"

logger = logging.getLogger(__name__)


class BuildError(RuntimeError):
    pass


def build(target_flags: Sequence[str] = (NATIVE,)) -> Path:
    """The path of the shared library."""
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *target_flags]
    # The predefined macros name the compiler's version and the instruction sets, so machines can share a cache.
    digest = hashlib.sha256(_run([*compiler, "-dM", "-E", "-x", "c", os.devnull]) + str(compiler).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    library = _writable_folder() / f"kernels-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        logger.info("Compiling the CPU kernels for this machine. This happens once.")
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            unfinished = Path(scratch) / library.name
            objects = {source: f"{scratch}/{source.stem}.o" for source in sorted(SOURCES.glob("*.c"))}
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                list(
                    threads.map(_run, ([*compiler, "-c", str(source), "-o", name] for source, name in objects.items()))
                )
            _run([*compiler, "-shared", "-o", str(unfinished), *objects.values(), "-lm"])
            unfinished.replace(library)  # atomic, since another process may be building the same
    return library


def _writable_folder() -> Path:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(tempfile.mkdtemp(prefix="headrace-"))
    return folder if os.access(folder, os.W_OK) else Path(tempfile.mkdtemp(prefix="headrace-"))


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except OSError:
        raise BuildError(f"there is no C compiler named {command[0]}. Install GCC or Clang, or set CC.") from None
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed: {error.stderr.decode(errors='replace')[-2000:]}") from None
