"""Each quantised format against transformers, which runs the weights that the format's definition gives."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headrace import StartupError
from tests.support import quantized
from tests.support.engines import full_logprobs, open_engine
from tests.support.tiny import VOCAB, edit_json, random_ids, reference_logprobs, save_tiny

SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 1}
MODELS = {"llama": {}, "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 160}}


def save_quantized(folder, name, model_type="llama"):
    """Returns the model with the weights that the stored codes stand for."""
    settings, write = quantized.FORMATS[name]
    model = save_tiny(folder, model_type, **SIZES, **MODELS[model_type])
    plain, stored = load_file(folder / "model.safetensors"), {}
    for key, tensor in plain.items():
        if key.endswith("_proj.weight"):
            plain[key], parts = write(*tensor.shape)
            stored |= {key.removesuffix("weight") + kind: part.contiguous() for kind, part in parts.items()}
        else:
            stored[key] = tensor
    save_file(plain, folder / "model.safetensors")
    model = type(model).from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    if "scheme" in settings:
        description = dict.fromkeys(stored, settings["scheme"]) | {"version": "1.0.0", "group_size": 32}
        (folder / "quant_model_description.json").write_text(json.dumps(description))
    elif "quant_algo" in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        edit_json(folder / "config.json", quantization_config=settings)
    save_file(stored, folder / f"{'quant_model_weights' if 'scheme' in settings else 'model'}.safetensors")
    return model


def assert_equals_transformers(folder, model, **flags):
    with open_engine(folder, **flags) as engine:
        tokens, actual = full_logprobs(engine, random_ids(20), 4, VOCAB)
    torch.testing.assert_close(actual, reference_logprobs(model, tokens[:-1]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("name", quantized.FORMATS)
def test_float32_logprobs_are_within_a_thousandth_of_the_dequantised_model(tmp_path, name, model_type):
    assert_equals_transformers(tmp_path, save_quantized(tmp_path, name, model_type))


def test_experts_that_must_be_dequantised_are_warned_of(tmp_path, caplog):
    save_quantized(tmp_path, "gptq-ordered", next(kind for kind in MODELS if kind != "llama"))
    open_engine(tmp_path).shutdown()
    assert "kept dequantised, from model.layers.0.mlp.experts.0.gate_proj" in caplog.text


def test_mxfp4_experts_equal_what_transformers_unpacks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = save_tiny(tmp_path, "gpt_oss", **SIZES, num_local_experts=5, head_dim=16)
    stored = load_file(tmp_path / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config=transformers.Mxfp4Config().to_dict())
    assert_equals_transformers(tmp_path, model, quantization="mxfp4")


@pytest.mark.parametrize(
    ("name", "change", "flags", "named"),
    [
        ("awq", {"version": "gemv"}, {}, "gemv"),
        ("awq", {"group_size": 16}, {}, "q_proj.qzeros"),
        ("awq", {"quant_method": "bitsandbytes"}, {}, "bitsandbytes"),
        ("awq", {}, {"quantization": "fp8"}, "contradicts"),
        ("awq", {}, {"load_format": "dummy"}, "--quantization"),
        ("gptq", {"bits": 3}, {}, "bits = 3"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, {}, "location"),
    ],
)
def test_what_would_change_the_numbers_is_refused_by_name(tmp_path, name, change, flags, named):
    save_quantized(tmp_path, name)
    edit_json(tmp_path / "config.json", quantization_config=quantized.FORMATS[name][0] | change)
    with pytest.raises(StartupError, match=named):
        open_engine(tmp_path, **flags)


def test_a_bias_that_the_model_lacks_is_passed_over_only_if_it_is_zero(tmp_path):
    model = save_quantized(tmp_path, "gptq")
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    bias = stored["model.layers.0.self_attn.o_proj.bias"] = torch.zeros(model.config.hidden_size)
    save_file(stored, tmp_path / "model.safetensors")
    assert_equals_transformers(tmp_path, model)
    bias[-1] = 1
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"no place for: .*o_proj\.bias"):
        open_engine(tmp_path)
