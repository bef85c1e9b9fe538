"""Every parallel layout (TP, PP, EP, DP attention) gives transformers' logprobs, with real processes over Gloo."""

import copy

import pytest
import torch

from headrace import StartupError
from tests.models.test_families import VARIANTS
from tests.models.test_remote_code import VARIANTS as REMOTE_CODE_VARIANTS
from tests.support.engines import full_logprobs, greedy
from tests.support.moe import EXPERTS, GROUPS, LATENT
from tests.support.ranks import open_ranks
from tests.support.recurrent import save_recurrent
from tests.support.rotation import rotate, slow_when
from tests.support.tiny import VOCAB, random_ids, reference_logprobs, save_tiny

EIGHT_HEADS = {"hidden_size": 80, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 4}
FAMILIES = {
    "dense": ("qwen2", EIGHT_HEADS),
    "experts": ("qwen3_moe", EIGHT_HEADS | EXPERTS | {"num_experts": 12}),
    "mla": ("deepseek_v3", EIGHT_HEADS | EXPERTS | LATENT | GROUPS | {"num_key_value_heads": 8}),
}
LAYOUTS = {
    "tp2": {"tp": 2},
    "tp4": {"tp": 4},
    "tp2-whole-mlps": {"tp": 2, "moe_dense_tp_size": 1},
    "pp2": {"pp_size": 2},
    "pp3": {"pp_size": 3},
    "tp2-pp2": {"tp": 2, "pp_size": 2},
    "dp2": {"tp": 2, "dp": 2, "enable_dp_attention": True},
    "tp4-dp2": {"tp": 4, "attn_dp_size": 2},
}
EXPERT_LAYOUTS = {
    "ep2": {"tp": 2, "ep": 2},
    "tp4-ep2": {"tp": 4, "ep": 2},
    "dp2-ep2": {"tp": 2, "ep": 2, "enable_dp_attention": True},
    "dp4-ep2": {"tp": 4, "ep": 2, "enable_dp_attention": True},
    "tp4-dp2-ep4": {"tp": 4, "ep": 4, "attn_dp_size": 2},
    "dp2-ep2-pp2": {"tp": 2, "ep": 2, "attn_dp_size": 2, "pp_size": 2},
}
CASES = [(family, name) for family in FAMILIES for name in LAYOUTS | ({} if family == "dense" else EXPERT_LAYOUTS)]
UNUSUAL = {"llama-tied-biased", "persimmon", "command-r-plus", "gpt2", "olmoe", "gpt-oss", "deepseek-v3.2"}
UNUSUAL |= {"deepseek-v2-lite", "deepseek-v4", "internlm2-biased", "baichuan2-13b"}


def assert_equals_transformers(folder, model, lengths=(70, 3, 41), **flags):
    """Requests end at different times, so some DP-attention ranks and stages are idle while others work."""
    prompts = [random_ids(length, seed=length) for length in lengths]
    scoring = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": list(range(VOCAB))}
    with open_ranks(folder, chunked_prefill_size=37, **flags) as engine:
        replies = engine.generate(None, [greedy(3 + 5 * index) for index in range(len(prompts))], prompts, **scoring)
    for prompt, reply in zip(prompts, replies, strict=True):
        rows = reply["meta_info"]["input_token_ids_logprobs"][1:] + reply["meta_info"]["output_token_ids_logprobs"]
        actual = torch.tensor([[entry[0] for entry in row] for row in rows])
        expected = reference_logprobs(model, (prompt + reply["output_ids"])[:-1])
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


@rotate("layout")
@slow_when(lambda layout: layout in ("tp4", "tp4-dp2", "tp4-ep2", "dp4-ep2"))  # tp4-dp2-ep4 has their groups too
@pytest.mark.parametrize(("family", "layout"), CASES)
def test_a_layout_is_within_a_thousandth_of_transformers(tmp_path, family, layout, device):
    model_type, config = FAMILIES[family]
    model = save_tiny(tmp_path, model_type, **copy.deepcopy(config))
    assert_equals_transformers(tmp_path, model, device=device, **(LAYOUTS | EXPERT_LAYOUTS)[layout])


def save_even(folder, variant):
    model_type, config = copy.deepcopy(VARIANTS[variant])
    counts = ("n_routed_experts", "num_experts", "num_local_experts", "o_groups", "num_key_value_heads")
    config |= {name: 2 * config[name] for name in counts if config.get(name, 0) % 2 and config[name] > 1}
    return save_tiny(folder, model_type, **config)


@slow_when(lambda variant: variant not in UNUSUAL)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_can_be_sharded(tmp_path, variant):
    model = save_even(tmp_path, variant)
    assert_equals_transformers(tmp_path, model, lengths=(45,), tp=2, pp_size=2)


@slow_when(lambda variant: variant not in UNUSUAL)
@pytest.mark.parametrize("variant", REMOTE_CODE_VARIANTS)
def test_the_families_that_transformers_lacks_can_be_sharded_too(tmp_path, variant):
    reference = REMOTE_CODE_VARIANTS[variant](tmp_path)
    with open_ranks(tmp_path, tp=2, pp_size=2) as engine:
        tokens, actual = full_logprobs(engine, random_ids(45), 5, VOCAB)
    with torch.no_grad():
        torch.testing.assert_close(actual, reference(tokens[:-1]).log_softmax(-1)[:, :VOCAB], rtol=0, atol=1e-3)


@slow_when(lambda variant: variant in UNUSUAL)
@pytest.mark.parametrize("variant", ["longcat", "gpt-oss", "llama4", "deepseek-v4", "qwen2-moe"])
def test_experts_of_every_kind_can_be_spread_over_dp_attention_ranks(tmp_path, variant):
    assert_equals_transformers(tmp_path, save_even(tmp_path, variant), tp=2, ep=2, enable_dp_attention=True)


@pytest.mark.parametrize("layout", ["tp2-pp2", "dp2"])
def test_recurrent_layers_can_be_sharded(tmp_path, layout):
    model = save_recurrent(tmp_path, linear_num_key_heads=4, linear_num_value_heads=8)
    assert_equals_transformers(tmp_path, model, **LAYOUTS[layout])


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("dense", {"tp": 3}, "8 attention heads cannot be divided among 3 ranks. Try --tp 1, 2 or 4."),
        ("dense", {"tp": 2, "ep": 2}, "this model has no experts"),
        ("dense", {"pp_size": 5}, "--pp-size may be from 1 to 4, not 5"),
        ("dense", {"tp": 2, "model_impl": "transformers"}, "cannot be sharded across ranks. Try --dp"),
    ],
)
def test_a_layout_that_cannot_shard_the_model_is_refused_with_those_that_can(tmp_path, family, flags, message):
    save_tiny(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])
    with pytest.raises(StartupError, match=message):
        open_ranks(tmp_path, **flags)
