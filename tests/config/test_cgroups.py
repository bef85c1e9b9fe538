"""cgroup v1 and v2 limits, read from a made-up file tree."""

import math

import pytest

from headrace.config.cgroups import cpu_quota, limit_memory


def mount(root, groups, files):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a.slice/b", {"a.slice/cpu.max": "200000 100000", "a.slice/b/cpu.max": "max 100000"}, 2),
        ("2:cpu,cpuacct:/docker/x\n0::/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
    ids=["container", "systemd", "version 1", "none"],
)
def test_the_quota_is_the_least_of_the_cgroups_that_hold_the_process(tmp_path, groups, files, cores):
    assert cpu_quota(mount(tmp_path, groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "files", "free_and_total"),
    [
        ("0::/", {"memory.max": 500, "memory.stat": "anon 100\nfile 300"}, (400, 500)),
        (
            "0::/a/b",
            {"a/memory.max": 600, "a/memory.stat": "anon 450", "a/b/memory.max": 300, "a/b/memory.stat": "anon 50"},
            (150, 300),
        ),
        (
            "4:memory:/docker/x\n0::/",
            {"memory/memory.limit_in_bytes": 500, "memory/memory.stat": "rss 20\ntotal_cache 300\ntotal_rss 100"},
            (400, 500),
        ),
        ("0::/", {"memory.max": "max", "memory.stat": "anon 100"}, (900, 1000)),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": 2**62, "memory/memory.stat": "total_rss 1"},
            (900, 1000),
        ),
    ],
    ids=["container", "nested", "version 1", "none", "none in version 1"],
)
def test_memory_is_the_least_that_the_cgroups_leave(tmp_path, groups, files, free_and_total):
    assert limit_memory(900, 1000, mount(tmp_path, groups, files)) == free_and_total
