"""GPTQ version 1 stores each zero point minus one. Quantisers differ in what that does to a zero point of 0."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.test_quantization import SIZES, assert_equals_transformers
from tests.support.quantized import pack
from tests.support.tiny import edit_json, save_tiny


def less_one_in_each_field(zeros, bits):
    return pack(zeros - 1, bits)


def less_one_in_whole_words(zeros, bits):
    return pack(zeros, bits) - {4: 0x11111111, 8: 0x01010101}[bits]


@pytest.mark.parametrize(
    ("bits", "quantizer", "write_zeros"),
    [
        (4, ["gptqmodel:2.2.0"], less_one_in_whole_words),
        (8, ["optimum:1.24.0", "gptqmodel:7.7.0"], less_one_in_whole_words),
        (4, "gptqmodel:0.9.10-dev0", less_one_in_whole_words),
        (4, ["gptqmodel:7.10.0"], less_one_in_each_field),
        (4, None, less_one_in_each_field),
    ],
)
def test_zero_points_of_0_are_read_as_their_writer_reads_them(tmp_path, bits, quantizer, write_zeros):
    model, file = save_tiny(tmp_path, **SIZES), tmp_path / "model.safetensors"
    tensors = load_file(file)
    for name in [each for each in tensors if each.endswith("_proj.weight")]:
        codes = torch.randint(2**bits, tensors.pop(name).shape)
        zeros = torch.tensor([0, 0, 1, 2 ** (bits - 1), 2**bits - 1])[torch.randint(5, codes[:, ::32].shape)]
        scales = torch.rand(zeros.shape) * 0.2 / 2**bits
        weight = (codes - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1)
        model.get_parameter(name).data.copy_(weight)
        parts = {"qweight": pack(codes, bits).T, "qzeros": write_zeros(zeros.T, bits), "scales": scales.T}
        tensors |= {name.removesuffix("weight") + kind: part.contiguous() for kind, part in parts.items()}
    save_file(tensors, file)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False, "meta": {"quantizer": quantizer}}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert_equals_transformers(tmp_path, model)
