"""The cache of the compiled C kernels. One function stands for them, since they take seconds to compile."""

import ctypes
import errno
from pathlib import Path

import pytest
import torch

from headrace.ops import select_ops
from headrace.ops.cpu import build as building
from headrace.ops.cpu.build import build


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(building, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/headrace"


def answer():
    return ctypes.CDLL(str(build())).answer()


def test_an_intact_library_is_not_compiled_again(cache, monkeypatch):
    library = build()
    monkeypatch.delattr(building, "_compile")
    assert build() == library and list(cache.iterdir()) == [library]


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[:5000], lambda whole: b"", lambda whole: whole[:4096].ljust(len(whole), b"\0")]
)
def test_a_damaged_library_is_compiled_again(cache, damage):
    library = build()
    library.write_bytes(damage(library.read_bytes()))
    assert answer() == 42
    assert len(list(cache.iterdir())) == 1


def test_a_library_of_an_older_release_is_neither_loaded_nor_removed(cache):
    library = build()
    older = library.rename(cache / f"{library.stem.rpartition('-')[0]}.so")
    older.write_bytes(b"cut short")
    assert answer() == 42
    assert older.read_bytes() == b"cut short"


def test_with_a_full_disk_the_kernels_still_run_and_nothing_is_left_in_the_cache(cache, monkeypatch, caplog):
    def fill_up(path, content):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert answer() == 42
    assert not list(cache.iterdir()) and "No space left on device" in caplog.text


def test_a_library_that_cannot_be_loaded_leaves_plain_torch_and_says_why(cache, monkeypatch, caplog):
    monkeypatch.setattr("headrace.ops.cpu.ops.build", lambda: cache / "absent.so")
    assert select_ops(torch.device("cpu"), torch.float32).name == "reference"
    assert "cannot be loaded" in caplog.text
