"""Quantising at load, and the 8-bit KV cache."""

import re

import pytest
import torch
from transformers import DynamicCache

from tests.models.test_families import VARIANTS, assert_equals_transformers
from tests.support.engines import DEVICES, full_logprobs, greedy, open_engine
from tests.support.tiny import VOCAB, random_ids, reference_logprobs, save_tiny

KEPT = re.compile(r"embed_tokens|lm_head|\.gate\.weight|kv_b_proj")


def round_trip(weights, scheme):
    """Each row scaled to the format's range, by torch's own rounding."""
    if scheme == "fp8":
        scales = weights.abs().amax(-1, keepdim=True) / 448
        return (weights / scales).to(torch.float8_e4m3fn).float() * scales
    rows = weights.flatten(0, -2)
    scales = rows.abs().amax(1) / 127
    return ((rows / scales[:, None]).round() * scales[:, None]).view_as(weights)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", ["qwen2", "deepseek-v3"])
@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_quantising_at_load_equals_transformers_on_rounded_weights(tmp_path, scheme, variant, device):
    model_type, config = VARIANTS[variant]
    model = save_tiny(tmp_path, model_type, **config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not KEPT.search(name):
            parameter.data = round_trip(parameter.data, scheme)
    assert_equals_transformers(tmp_path, model, quantization=scheme, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_weights_that_four_bits_hold_exactly_lose_nothing(tmp_path, device):
    model = save_tiny(tmp_path, hidden_size=96, intermediate_size=160)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not KEPT.search(name):
            codes = torch.randint(0, 16, parameter.shape)
            codes[:, 0::32], codes[:, 1::32] = 0, 15  # every group spans all the codes
            parameter.data = (codes - 7) * (0.5 + torch.rand(len(codes), 1)) / 50
    model.save_pretrained(tmp_path)
    assert_equals_transformers(tmp_path, model, quantization="int4", device=device)


class RoundingCache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        return super().update(*(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *arguments, **options)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("device", DEVICES)
def test_an_8_bit_cache_is_a_quarter_of_float32s_and_costs_what_it_costs_transformers(
    tmp_path, caplog, device, kernels
):
    model = save_tiny(tmp_path)
    with open_engine(tmp_path, kv_cache_dtype="fp8_e4m3", device=device, kernels=kernels, log_level="info") as engine:
        tokens, actual = full_logprobs(engine, random_ids(90), 30, VOCAB)
    assert "KV cache 0.6 MiB for 4,096 tokens" in caplog.text  # 3 layers of 2 x 2 x 12 bytes a token
    with torch.no_grad():
        theirs = model(torch.tensor([tokens[:-1]]), past_key_values=RoundingCache()).logits[0].log_softmax(-1)
    exact = reference_logprobs(model, tokens[:-1])
    assert 0.9 < (actual - exact).norm() / (theirs - exact).norm() < 1.1


def test_a_bfloat16_model_with_keys_and_values_past_float16_is_as_exact_as_any_on_a_cpu(tmp_path):
    """Powers of two change no digit of any sum. The last prompt comes back from host pages."""
    model, prompts = save_tiny(tmp_path / "plain"), [random_ids(90), random_ids(100, 1), random_ids(90)]
    for layer in model.model.layers:
        for name, gain in {"q_proj": 2.0**-20, "k_proj": 2.0**20, "v_proj": 2.0**40, "o_proj": 2.0**-40}.items():
            getattr(layer.self_attn, name).weight.data.mul_(gain)
    model.save_pretrained(tmp_path / "extreme")
    flags = {"dtype": "bfloat16", "max_total_tokens": 128, "enable_hierarchical_cache": True, "hicache_ratio": 4}

    def logprobs(folder):
        with open_engine(folder, tokenizer_path=str(tmp_path / "plain"), **flags) as engine:
            replies = [engine.generate(None, greedy(5), each, return_logprob=True)["meta_info"] for each in prompts]
        assert replies[-1]["cached_tokens"] == 80
        return torch.tensor([[entry[0] for entry in reply["output_token_logprobs"]] for reply in replies])

    torch.testing.assert_close(logprobs(tmp_path / "extreme"), logprobs(tmp_path / "plain"), rtol=0, atol=1e-3)
