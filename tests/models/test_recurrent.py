"""Qwen3-Next against transformers, and its states under the engine's features."""

import pytest
import torch

from headrace import StartupError
from tests.engine.conftest import results_arrive_late  # noqa: F401
from tests.models.test_families import assert_equals_transformers
from tests.models.test_loading import edit_tensors
from tests.support.engines import DEVICES, full_logprobs, open_engine
from tests.support.recurrent import save_recurrent
from tests.support.rotation import slow_when
from tests.support.tiny import VOCAB, edit_json, random_ids, reference_logprobs

VARIANTS = {
    "hybrid": {},
    "ungrouped": {"linear_num_key_heads": 6, "linear_conv_kernel_dim": 7, "attention_bias": True},
    "recurrent-only": {"layer_types": ["linear_attention"] * 4, "norm_topk_prob": False, "use_cache": False},
}


@slow_when(lambda variant, kernels: kernels == "reference" and variant != "hybrid")
@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_logprobs_are_within_a_thousandth_of_transformers(tmp_path, variant, device, kernels):
    model = save_recurrent(tmp_path, **VARIANTS[variant])
    assert_equals_transformers(tmp_path, model, device=device, kernels=kernels)


@pytest.mark.parametrize("device", DEVICES)
def test_the_published_layout_loads_and_a_page_size_is_rounded_to_whole_chunks(tmp_path, monkeypatch, device):
    monkeypatch.setattr("headrace.models.loader.checkpoint.PIECE_ELEMENTS", 300)
    model = save_recurrent(tmp_path, layer_types=None)
    edit_json(tmp_path / "config.json", ["layer_types", "rope_parameters"], full_attention_interval=4, rope_theta=1e4)
    edit_tensors(tmp_path / "model.safetensors", lambda all: all.update({"mtp.fc.weight": torch.ones(2, 2)}))
    assert_equals_transformers(tmp_path, model, device=device, page_size=40)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_error_in_16_bits_is_at_most_one_and_a_half_times_that_of_transformers(tmp_path, dtype, device):
    model = save_recurrent(tmp_path, mlp_only_layers=[0, 1, 2, 3])  # or top-k flips from rounding would dominate
    with open_engine(tmp_path, dtype=dtype, device=device, chunked_prefill_size=37) as engine:
        tokens, actual = full_logprobs(engine, random_ids(200), 60, VOCAB)
    exact = reference_logprobs(model, tokens[:-1])
    theirs = reference_logprobs(type(model).from_pretrained(tmp_path, dtype=dtype).to(device), tokens[:-1])
    assert (actual - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_num_key_heads": 4}, "6 linear_num_value_heads cannot share 4"),
        ({"linear_conv_kernel_dim": 18}, "linear_conv_kernel_dim"),
        ({"linear_conv_kernel_dim": 3}, r"conv1d\.weight has the shape \[192, 1, 4\]"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"is_causal": False}, "sees only earlier tokens"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_with_its_cause(tmp_path, change, message):
    save_recurrent(tmp_path)
    with pytest.raises(StartupError, match=message):
        open_engine(tmp_path, json_model_override_args=change)
