import gc
import os
import signal

import pytest
import torch

os.environ["USE_HUB_KERNELS"] = "0"  # the reference is transformers' own plain code
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which transformers may do

from tests.support.c_kernels import build_once
from tests.support.engines import DEVICES, ForwardHook, Script
from tests.support.ranks import forked_workers  # noqa: F401
from tests.support.rotation import mark_slow_cases
from tests.support.tiny import save_tiny


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, which the processes that tests interrupt would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that never die. Each engine's shutdown collects garbage, and would walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m and -k deselect
def pytest_collection_modifyitems(items):
    mark_slow_cases(items)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def c_kernels():
    build_once()


@pytest.fixture(scope="module", autouse=True)
def freeze_survivors():
    """transformers imports each model on first use, so the heap goes on growing after collection."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder)
    return folder


@pytest.fixture
def forward_hook(monkeypatch):
    forward_hook = ForwardHook(monkeypatch)
    yield forward_hook
    forward_hook.open.set()


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)
