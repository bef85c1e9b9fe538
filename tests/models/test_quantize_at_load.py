"""Quantising at load, and the 8-bit KV cache."""

import re
from contextlib import closing
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from headrace.ops import QuantDtype, QuantScheme, select_ops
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


def save_exact_in(folder, scheme, model_type):
    """Neither bfloat16 nor `scheme` changes these weights. Every row of them is whole blocks of 32."""
    experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64} if "moe" in model_type else {}
    model = save_tiny(folder, model_type, hidden_size=96, intermediate_size=160, num_hidden_layers=2, **experts)
    low, high, scale = {"int8": (-127, 127, 2**-9), "int4": (-7, 8, 2**-5)}[scheme]
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.bfloat16().float()
        if parameter.ndim > 1 and not KEPT.search(name):
            codes = torch.randint(low, high + 1, parameter.shape)
            codes[..., 0::32], codes[..., 1::32] = low, high  # every group spans all the codes
            parameter.data = codes * scale
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, experts_implementation="eager")


class RoundingInputs(TorchFunctionMode):
    """Rounds each 32 inputs of a linear layer to int8, but not those of the LM head or of the router."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.nn.functional.linear and len(arguments[1]) not in (VOCAB, 5):
            x, *others = arguments
            arguments = (round_trip(x.reshape(-1, 32), "int8").view_as(x), *others)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_cpus_integer_gemms_are_batch_invariant_and_cost_what_rounding_inputs_costs_transformers(
    tmp_path, scheme, model_type
):
    with closing(select_ops(torch.device("cpu"), torch.bfloat16)) as ops:
        if not ops.new_matrix(32, 32, scheme=QuantScheme(QuantDtype.INT8, 32)).scheme.input_block:
            pytest.skip("this CPU has no integer dot products")
    model = save_exact_in(tmp_path, scheme, model_type)
    prompts = [random_ids(length, seed=length) for length in (1, 2, 7, 50, 90)]
    flags = {"dtype": "bfloat16", "quantization": scheme, "chunked_prefill_size": 37, "disable_radix_cache": True}
    with open_engine(tmp_path, **flags) as engine:
        generate = partial(engine.generate, None, greedy(8), return_logprob=True, logprob_start_len=0)
        for alone, batched in zip(map(generate, prompts), generate(prompts), strict=True):
            for key in ("input_token_logprobs", "output_token_logprobs"):
                assert alone["meta_info"][key] == batched["meta_info"][key]
        tokens, actual = full_logprobs(engine, prompts[-1], 10, VOCAB)
    exact = reference_logprobs(model, tokens[:-1])
    with RoundingInputs():
        theirs = reference_logprobs(model, tokens[:-1])
    # Both errors are sums of the same roundings, so they differ only by chance. The median leaves out rerouted tokens.
    own_error, their_error = ((each - exact).norm(dim=1).median() for each in (actual, theirs))
    assert 0.8 < own_error / their_error < 1.25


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
