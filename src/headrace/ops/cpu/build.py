"""Compiles the C kernels for the host CPU, and caches the shared library."""

import atexit
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from headrace.config.cache_dir import cache_folder, write_atomically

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
    # The predefined macros name the compiler's version and the instruction sets, so hosts can share a cache.
    digest = hashlib.sha256(_run([*compiler, "-dM", "-E", "-x", "c", os.devnull]) + str(compiler).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    stem = f"kernels-{digest.hexdigest()[:16]}"
    if cached := _find_intact(stem):
        return cached

    logger.info("Compiling the CPU kernels for this host. This happens once.")
    try:
        scratch = Path(tempfile.mkdtemp(prefix="headrace-"))
    except OSError as error:
        raise BuildError(f"there is no space to compile the kernels ({error}). TMPDIR names another folder.") from None
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    library = _compile(compiler, scratch)
    try:
        cached = _keep(library, stem)
    except OSError as error:
        logger.warning("The CPU kernels cannot be cached (%s). XDG_CACHE_HOME names another folder.", error)
        return library
    shutil.rmtree(scratch)
    return cached


def _compile(compiler: list[str], folder: Path) -> Path:
    library = folder / "kernels.so"
    objects = {source: f"{folder}/{source.stem}.o" for source in sorted(SOURCES.glob("*.c"))}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(_run, ([*compiler, "-c", str(source), "-o", name] for source, name in objects.items())))
    _run([*compiler, "-shared", "-o", str(library), *objects.values(), "-lm"])
    return library


def _file_name(stem: str, library: Path) -> str:
    """It has a hash of the content, since loading a damaged library would kill the process."""
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def _find_intact(stem: str) -> Path | None:
    with suppress(OSError):
        for library in cache_folder().glob(f"{stem}-*.so"):
            if library.name == _file_name(stem, library):
                return library
            library.unlink()
    return None


def _keep(library: Path, stem: str) -> Path:
    cached = cache_folder() / _file_name(stem, library)
    write_atomically(cached, library.read_bytes())
    return cached


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except OSError:
        raise BuildError(f"there is no C compiler named {command[0]}. Install GCC or Clang, or set CC.") from None
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed: {error.stderr.decode(errors='replace')[-2000:]}") from None
