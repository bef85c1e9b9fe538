"""The tuning table, and `headrace tune`."""

import json
from contextlib import suppress

import pytest
import torch

from headrace import StartupError
from headrace.cli.main import main
from headrace.ops import QuantDtype, QuantScheme, Routes
from tests.support.moe import SPARSE
from tests.support.tiny import save_tiny

pytest.importorskip("triton")
from triton.runtime.errors import OutOfResources

from headrace.ops.cuda import CudaOps, tune
from headrace.ops.cuda.gemm.backends import matmul
from headrace.ops.cuda.gpu import describe
from headrace.ops.cuda.hopper import gemm as hopper_gemm
from headrace.ops.cuda.hopper.gemm_config import GemmConfig, GemmProblem
from headrace.ops.cuda.moe.backends import triton_grouped
from headrace.ops.cuda.tuning_table import Key, read_table, save_table

GPU = describe(torch.device("cpu"))
GATED, TILE = "2 of 3x40x24 gated 32 bits", (32, 16, 64, 4, 2)
DEFAULT_GROUPED_TILE = (16, 64, 256, 4, 3)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.ops.cuda.tuning_table.cache_folder", lambda: tmp_path)
    (tmp_path / "tables").mkdir()
    read_table.cache_clear()
    yield tmp_path / "tables/interpreter.json"
    read_table.cache_clear()
    hopper_gemm.gemm_for.cache_clear()


@pytest.fixture
def ops():
    return CudaOps(torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.float32, gpu=GPU)


class Launches(list):
    """In place of a Triton GEMM kernel, it notes the tile of each launch."""

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, num_warps, num_stages, USE_PDL):
        *_, block_m, block_n, block_k = arguments
        self.append((block_m, block_n, 4 * block_k, num_warps, num_stages))


def grouped_tiles(ops, monkeypatch):
    monkeypatch.setattr(triton_grouped, "expert_matmul_kernel", launches := Launches())
    experts = tune.MoELayer(top_k=2, experts=3, hidden=24, inner=20).random_experts(ops)
    x = torch.zeros(5, 24, device=ops.device)
    ops.experts(x, Routes(x.new_zeros(5, 2, dtype=torch.int32), x.new_zeros(5, 2)), experts, x)
    return launches


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_table_of_version_1_sets_the_tiles_that_it_names_and_the_others_are_defaults(
    ops, table, monkeypatch, encoding
):
    text = json.dumps({"version": 1, "card": "interpreter", "tiles": {GATED: {"8": TILE}}}, indent=1)
    table.write_text(text, encoding, newline="\r\n")
    assert grouped_tiles(ops, monkeypatch) == [TILE, DEFAULT_GROUPED_TILE]


def test_saving_keeps_all_that_a_table_of_version_1_had(table):
    table.write_text(json.dumps({"version": 1, "card": "", "tiles": {"other": {"2": TILE}, GATED: {"4": TILE}}}))
    save_table(GPU, {Key("triton moe", GATED, 8): TILE, Key("triton gemv", "8x8 32 bits", 1): (8, 8, 1, 0)})
    assert json.loads(table.read_text()) == {
        "version": 2,
        "gpu": "interpreter",
        "kernels": {
            "triton moe": {"other": {"2": [*TILE]}, GATED: {"4": [*TILE], "8": [*TILE]}},
            "triton gemv": {"8x8 32 bits": {"1": [8, 8, 1, 0]}},
        },
    }


def test_the_table_sets_a_dense_gemms_tile_for_its_bucket_alone(ops, monkeypatch):
    save_table(GPU, {Key("triton gemm", "40x24 32 bits", 8): TILE})
    monkeypatch.setattr(matmul, "matmul_kernel", launches := Launches())
    for tokens in (5, 8, 9):
        ops.linear(torch.zeros(tokens, 24, device=ops.device), ops.new_matrix(40, 24))
    assert [tile == TILE for tile in launches] == [True, True, False]


def test_the_table_sets_a_wgmma_config_and_its_kernel_is_compiled_with_the_others(monkeypatch):
    monkeypatch.setattr(hopper_gemm, "source", lambda problem, config: config)
    monkeypatch.setattr(hopper_gemm, "load", lambda configs: loaded.extend(configs) or configs)
    problem, config, loaded = GemmProblem(4096, 4096, torch.bfloat16, torch.bfloat16, None), (32, 3, 64, 1, 1, 1), []
    hopper_gemm.Gemm(GPU, problem)
    assert GemmConfig(*config) not in loaded
    save_table(GPU, {Key("wgmma gemm", "4096x4096 16 bits", 256): config})
    hopper_gemm.Gemm(GPU, problem)
    assert GemmConfig(*config) in loaded


@pytest.mark.parametrize("tile", [(3, 16, 64, 4, 2), (32, 16)])
def test_a_config_that_the_kernel_lacks_is_passed_over_with_one_warning(ops, monkeypatch, caplog, tile):
    save_table(GPU, {Key("triton moe", GATED, 8): tile})
    assert grouped_tiles(ops, monkeypatch) == grouped_tiles(ops, monkeypatch) == [DEFAULT_GROUPED_TILE] * 2
    assert caplog.text.count(f"no config {list(tile)} for {GATED}") == 1


@pytest.mark.parametrize(
    "text", ["{", '{"version": 3, "gpu": "", "kernels": {}}', '{"version": 1, "card": "", "tiles": {"a": {"2": 5}}}']
)
def test_a_table_that_cannot_be_read_is_passed_over_with_a_warning_and_never_overwritten(table, caplog, text):
    table.write_text(text)
    assert read_table(GPU) == {} and str(table) in caplog.text
    with pytest.raises(StartupError, match="Move it away"):
        save_table(GPU, {})
    assert table.read_text() == text


def test_the_table_that_ships_opens():
    configs = read_table(GPU._replace(name="NVIDIA H100 80GB HBM3"))
    assert configs[Key("triton moe", "8 of 128x1536x2048 gated 16 bits", 2048)] == (128, 256, 128, 8, 4)


def test_tuning_is_refused_on_a_cpu(tiny_llama):
    with pytest.raises(SystemExit, match="Triton"):
        main(["tune", str(tiny_llama), "--device", "cpu"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scheme",
    [None, QuantScheme(QuantDtype.FP8, 128, quantizes_inputs=True), QuantScheme(QuantDtype.INT4, 128)],
    ids=str,
)
@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
def test_every_candidate_gives_the_result_of_the_default(monkeypatch, scheme, grouped):
    monkeypatch.setattr(tune, "TOKENS", (1500, 100, 1))
    ops = CudaOps(torch.device("cuda"), torch.bfloat16)
    layer = tune.MoELayer(2, 8, 512, 256, scheme, scheme) if grouped else tune.DenseLayer(1024, 2048, scheme)
    compared = 0
    for backend, (call, *_) in tune.tunable_calls(ops, layer):
        outputs = []
        for config in backend.candidates(call):
            if grouped:
                call.output.fill_(torch.nan)
            with suppress(OutOfResources):
                output = backend.run(call, config)
                outputs.append((call.output if grouped else output).float())
        assert all((output - outputs[0]).norm() < 0.01 * outputs[0].norm() for output in outputs)
        compared += len(outputs) - 1
    assert compared >= 10


@pytest.mark.gpu
def test_tuning_saves_configs_for_dense_layers_and_both_of_the_experts_gemms(tmp_path, monkeypatch):
    monkeypatch.setattr(triton_grouped, "N_K_STAGES", ())
    monkeypatch.setattr(tune, "TOKENS", (16, 2, 1))
    save_tiny(tmp_path, "mixtral", **SPARSE["mixtral"][1])
    main(["tune", str(tmp_path)])
    (path,) = (tmp_path / "tables").iterdir()
    kernels = json.loads(path.read_text())["kernels"]
    assert [list(each) for each in kernels["triton moe"].values()] == [["2", "16"]] * 2
    assert kernels["triton gemv"] and len(kernels) >= 3
