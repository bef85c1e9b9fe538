"""The tuning tables, and `headrace tune`."""

import json

import pytest
import torch

from headrace import StartupError
from headrace.cli.main import main
from headrace.ops import Routes
from tests.support.moe import SPARSE
from tests.support.tiny import save_tiny

pytest.importorskip("triton")
from headrace.ops.cuda import CudaOps
from headrace.ops.cuda.gpu import describe
from headrace.ops.cuda.moe.dispatch import FusedMoE, default_tile
from headrace.ops.cuda.moe.tune import Layer
from headrace.ops.cuda.tiles import Tile, read_tiles, save_tiles

CPU = torch.device("cpu")
GPU = describe(CPU)
GATED, TILE = "2 of 3x40x24 gated 32 bits", Tile(32, 16, 64, 4, 2)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.ops.cuda.tiles.cache_folder", lambda: tmp_path)
    (tmp_path / "tables").mkdir()
    return tmp_path / "tables/interpreter.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_table_of_version_1_sets_the_tiles_that_it_names_and_the_others_are_defaults(table, monkeypatch, encoding):
    text = json.dumps({"version": 1, "card": "interpreter", "tiles": {GATED: {"8": [32, 16, 64, 4, 2]}}}, indent=1)
    table.write_text(text, encoding, newline="\r\n")
    used = []
    monkeypatch.setattr(FusedMoE, "sort", lambda *_: None)
    monkeypatch.setattr(FusedMoE, "grouped_gemm", lambda self, routes, pairs, tile, gemm: used.append(tile))
    ops = CudaOps(torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.float32, gpu=GPU)
    experts, x = Layer(routes=2, experts=3, hidden=24, inner=20).make_up(ops), torch.zeros(5, 24, device=ops.device)
    ops.experts(x, Routes(x.new_zeros(5, 2, dtype=torch.int32), x.new_zeros(5, 2)), experts, x)
    assert used == [TILE, default_tile(16, experts.down)]


def test_saving_keeps_the_other_gemms():
    save_tiles(GPU, {"other": {2: TILE}, GATED: {4: TILE}})
    save_tiles(GPU, {GATED: {8: TILE}})
    assert read_tiles(GPU) == {"other": {2: TILE}, GATED: {8: TILE}}


@pytest.mark.parametrize(
    "text",
    [
        "{",
        '{"version": 2, "card": "", "tiles": {}}',
        '{"version": 1, "card": "", "tiles": {"a": {"2": [3, 16, 64, 4, 2]}}}',
    ],
)
def test_a_table_that_cannot_be_read_is_passed_over_with_a_warning_and_never_overwritten(table, caplog, text):
    table.write_text(text)
    assert read_tiles(GPU) == {} and str(table) in caplog.text
    with pytest.raises(StartupError, match="Move it away"):
        save_tiles(GPU, {})
    assert table.read_text() == text


def test_tuning_is_refused_where_it_would_change_nothing(tmp_path, tiny_llama):
    save_tiny(tmp_path, "mixtral", **SPARSE["mixtral"][1])
    for arguments, cause in (([tiny_llama], "has none"), ([tmp_path], "Triton")):
        with pytest.raises(SystemExit, match=cause):
            main(["tune", *map(str, arguments), "--device", "cpu"])


@pytest.mark.gpu
def test_tuning_saves_a_tile_for_both_gemms_at_every_size(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.ops.cuda.moe.tune.N_K_STAGES", ())
    save_tiny(tmp_path, "mixtral", **SPARSE["mixtral"][1])
    main(["tune", str(tmp_path)])
    (path,) = (tmp_path / "tables").iterdir()
    sizes = [list(map(int, each)) for each in json.loads(path.read_text())["tiles"].values()]
    assert sizes == [[2**power for power in range(1, 12)]] * 2
