"""Startup benchmark: seconds from `headrace serve` to a first token, interleaved with a bare import of torch.

    python benchmarks/startup.py [--runs N] MODEL [FLAG ...]

The first launch has empty kernel caches, and the others reuse them. Memory is resident, over all the processes.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from urllib.error import URLError
from urllib.request import urlopen

import psutil
from huggingface_hub.constants import HF_HOME

BASELINE = """
import psutil, torch
torch.empty(1, device="cuda" if torch.cuda.is_available() else "cpu")
print(psutil.Process().memory_info().rss, flush=True)
"""
REQUEST = json.dumps({"input_ids": [1], "sampling_params": {"max_new_tokens": 1}}).encode()
POLL_SECONDS = 0.02


def import_torch() -> tuple[float, int]:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", BASELINE], stdout=subprocess.PIPE) as process:
        assert process.stdout
        resident = int(process.stdout.readline())
        return time.perf_counter() - started, resident


def launch(flags: list[str], caches: str) -> tuple[float, int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "headrace", "serve", *flags, "--port", str(port), "--log-level", "warning"]
    environment = os.environ | {"TRITON_CACHE_DIR": caches, "XDG_CACHE_HOME": caches, "HF_HOME": HF_HOME}
    started = time.perf_counter()
    with psutil.Popen(command, env=environment) as server:
        try:
            while server.poll() is None:
                try:
                    urlopen(f"http://127.0.0.1:{port}/generate", REQUEST).close()
                except URLError:
                    time.sleep(POLL_SECONDS)
                else:
                    seconds = time.perf_counter() - started
                    return seconds, sum(each.memory_info().rss for each in (server, *server.children(recursive=True)))
        finally:
            if server.poll() is None:
                server.terminate()
    sys.exit("The server exited.")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as caches:
        first = launch(options.flags, caches)
        baselines, launches = zip(
            *((import_torch(), launch(options.flags, caches)) for _ in range(options.runs)), strict=True
        )
    for name, runs in {"torch alone": baselines, "kernels cached": launches, "empty cache": [first]}.items():
        seconds, resident = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:15} {seconds:6.2f} s {resident / 2**20:7,.0f} MiB")


if __name__ == "__main__":
    main()
