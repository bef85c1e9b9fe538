"""W8A8: kernels may quantise a GEMM's activations only where the checkpoint or --quantization asks for it."""

import pytest
import torch

from headrace.config.hf_config import read_config
from headrace.config.parallel import ParallelConfig, RankCoords
from headrace.config.server_args import Flags
from headrace.distributed import ALONE, Group, Mesh
from headrace.models import Checkpoint, declare_model, load_weights
from headrace.models.sharding import shard_model
from headrace.ops import ReferenceOps
from headrace.weight_sync.native import NativeWeights
from tests.distributed.test_shards import LastOfTwo
from tests.models.test_quantization import MODELS, SIZES, save_quantized
from tests.support import quantized
from tests.support.tiny import edit_json, save_tiny

W8A8 = {"fp8-tensor", "fp8-block", "fbgemm", "modelopt-fp8", "slim-dynamic", "slim-static", "slim-static-int64"}
INT8, FP8 = {"type": "int", "num_bits": 8}, {"type": "float", "num_bits": 8}


def load(folder, quantization=None, ranks=1):
    ops, checkpoint = ReferenceOps(torch.device("cpu"), torch.bfloat16), Checkpoint(folder)
    mesh = Mesh(ParallelConfig(1, 1, 2), RankCoords(0, 0, 1), Group(ops, LastOfTwo())) if ranks == 2 else ALONE
    model = shard_model(declare_model(read_config(folder), ops, checkpoint, quantization, mesh), mesh)
    load_weights(model, checkpoint, lambda _: None)
    return model


def flags_of(model):
    """`quantizes_inputs` of the matrices that the kernels are given."""
    return {each.value.scheme.quantizes_inputs for each in model.layer_matrices if each.scheme}


def assert_flag(folder, expected, quantization=None):
    for ranks in (1, 2):
        model = load(folder, quantization, ranks)
        assert flags_of(model) == {expected}
        weights = NativeWeights(model, Flags(model_path=str(folder), quantization=quantization), read_config(folder))
        weights.from_folder(folder).write(lambda _: None)
        weights.from_tensors(dict(each_tensor(folder)), folder).write(lambda _: None)
        assert flags_of(model) == {expected}


def each_tensor(folder):
    checkpoint = Checkpoint(folder)
    return ((name, checkpoint.map(name).clone()) for name in checkpoint.tensors)


@pytest.mark.parametrize("name", sorted(quantized.FORMATS.keys() - {"w4afp8"}))
def test_a_format_quantises_activations_on_any_rank_and_after_updates_if_it_is_w8a8(tmp_path, name):
    save_quantized(tmp_path, name)
    assert_flag(tmp_path, name in W8A8)


def test_w4afp8_quantises_activations_for_its_8_bit_matrices_alone(tmp_path):
    save_quantized(tmp_path, "w4afp8")
    schemes = [each.scheme for each in load(tmp_path).layer_matrices]
    assert {(each.code.bits, each.quantizes_inputs) for each in schemes} == {(8, True), (4, False)}


@pytest.mark.parametrize(("flag", "expected"), [("fp8", True), ("w8a8_int8", True), ("int8", False), ("int4", False)])
def test_quantising_at_load_quantises_activations_for_the_methods_that_are_w8a8_in_sglang(tmp_path, flag, expected):
    save_tiny(tmp_path, "qwen3_moe", **SIZES, **MODELS["qwen3_moe"])
    assert_flag(tmp_path, expected, flag)


@pytest.mark.parametrize(
    ("name", "activations", "expected"),
    [
        ("ct-int8", [INT8], True),
        ("ct-fp8-block", [FP8], True),
        ("ct-int8", [FP8], False),
        ("ct-int8", [INT8 | {"symmetric": False}], False),
        ("ct-int4", [INT8], False),
        ("ct-int8", [INT8, None], False),
        ("ct-int8", [None, INT8], False),
    ],
)
def test_compressed_tensors_quantises_activations_if_each_scheme_that_fits_says_so(
    tmp_path, name, activations, expected
):
    save_quantized(tmp_path, name)
    settings = quantized.FORMATS[name][0]
    groups = {
        str(at): settings["config_groups"]["0"] | {"input_activations": each} for at, each in enumerate(activations)
    }
    edit_json(tmp_path / "config.json", quantization_config=settings | {"config_groups": groups})
    assert flags_of(load(tmp_path)) == {expected}
