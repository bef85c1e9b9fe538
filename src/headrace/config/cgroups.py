"""cgroup (v1 and v2) CPU and memory limits, as a container or systemd sets them on this process."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# For each version: the file with the limit, and the entry of memory.stat with what cannot be reclaimed.
MEMORY_NAMES = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))


def cpu_quota(root: Path = Path("/")) -> float:
    """The quota in cores; infinite if there is none."""
    quotas = [math.inf]
    for folder in _folders("cpu", root):
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, (folder / "cpu.max").read_text().split())
            quotas.append(quota / period)
        with suppress(OSError):
            quota, period = (int((folder / f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
            if quota > 0:
                quotas.append(quota / period)
    return min(quotas)


def limit_memory(free: int, total: int, root: Path = Path("/")) -> tuple[int, int]:
    """Caps the node's free and total bytes by this process's cgroup limits."""
    for folder in _folders("memory", root):
        for limit_file, used in MEMORY_NAMES:
            with suppress(OSError, ValueError, KeyError):  # no such file, or a limit of "max"
                limit = int((folder / limit_file).read_text())
                usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free, total = min(free, limit - int(usage[used])), min(total, limit)
    return free, total


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup directory and its ancestors. A container may see only its own, at the mount's root."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                yield from (mount / each for each in (own, *own.parents))
