"""Remote-code families, which transformers lacks, against references, through chunked prefill and cached decoding."""

import fnmatch
from functools import partial

import pytest
import torch

from headrace import StartupError
from headrace.config.server_args import Flags
from headrace.launch.download import locate
from headrace.models.loader import checkpoint
from tests.support import plain
from tests.support.engines import DEVICES, full_logprobs, open_engine
from tests.support.rotation import slow_when
from tests.support.tiny import EOS, VOCAB, byte_tokenizer, random_ids

VARIANTS = {
    "chatglm3": plain.chatglm,
    "chatglm2-32k": partial(
        plain.chatglm, rope={"rope_type": "linear", "factor": 4.0}, rope_ratio=4, _name_or_path="THUDM/chatglm2-6b-32k"
    ),
    "chatglm-biased": partial(plain.chatglm, rmsnorm=False, add_bias_linear=True, add_qkv_bias=False),
    "glm-4": partial(plain.chatglm, rope={"rope_theta": 5e6}, rope_ratio=500),
    "internlm2": plain.internlm2,
    "internlm2-biased": partial(plain.internlm2, bias=True),
    "mimo": plain.mimo,
    "baichuan-13b": partial(plain.baichuan, alibi=True, unit_head=False),
    "baichuan2-7b": partial(plain.baichuan, alibi=False, unit_head=True, vocab_size=125696),
    "baichuan2-13b": partial(plain.baichuan, alibi=True, unit_head=True, norm_head=True),
    "ling": plain.ling,
    "ling-unit-head": partial(
        plain.ling, norm_head=True, use_qkv_bias=True, first_k_dense_replace=1, head_dim=20, num_shared_experts=0,
        norm_topk_prob=False,
    ),
    "ling-top-1": partial(plain.ling, num_experts_per_tok=1, num_shared_experts=1),
    "xverse": plain.xverse,
    "xverse-unnormalised": partial(
        plain.xverse, architecture="XverseMoeForCausalLM", norm_topk_prob=False, num_shared_experts=None,
        attention_bias=True,
    ),
    "grok-2": plain.grok,
    "grok-stacked-mlp": partial(plain.grok, moe_intermediate_size=plain.INNER, rope_rotate_half_dims=True),
    "grok-experts-alone": partial(
        plain.grok, residual_moe=False, attn_logit_softcapping=-1.0, final_logit_softcapping=-1,
        attn_temperature_len=-1,
    ),
}  # fmt: skip


@slow_when(lambda variant, kernels: kernels == "reference" and not variant.startswith(("baichuan", "grok")))
@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_logprobs_are_within_a_thousandth_of_the_reference(tmp_path, variant, device, kernels):
    reference = VARIANTS[variant](tmp_path)
    with open_engine(tmp_path, chunked_prefill_size=37, device=device, kernels=kernels) as engine:
        tokens, actual = full_logprobs(engine, random_ids(90), 30, VOCAB)
    with torch.no_grad():
        torch.testing.assert_close(actual, reference(tokens[:-1]).log_softmax(-1)[:, :VOCAB], rtol=0, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_groks_attention_sharpens_past_the_published_length(tmp_path, device):
    reference = plain.grok(tmp_path, attn_temperature_len=1024, max_position_embeddings=131072)
    with open_engine(tmp_path, device=device, max_total_tokens=2048) as engine:
        tokens, actual = full_logprobs(engine, random_ids(1400), 5, VOCAB)
    torch.testing.assert_close(actual, reference(tokens[:-1]).log_softmax(-1), rtol=0, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_internlm2_rewards_are_the_value_head_at_the_last_token(tmp_path, device):
    reference, prompts = plain.internlm2(tmp_path, reward=True), [random_ids(length, length) for length in (5, 90)]
    with open_engine(tmp_path, chunked_prefill_size=37, device=device) as engine:
        actual = torch.tensor([reply["embedding"] for reply in engine.encode(input_ids=prompts)])
    with torch.no_grad():
        torch.testing.assert_close(actual, torch.stack([reference(ids)[-1] for ids in prompts]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("piece", [1 << 21, 7 * plain.HIDDEN], ids=["whole", "pieces across slices"])
def test_grok_loads_from_files_that_are_split_for_eight_ranks(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(checkpoint, "PIECE_ELEMENTS", piece)
    reference = plain.grok(tmp_path, moe_intermediate_size=40)
    plain.slice_for_ranks(tmp_path, 8)
    with open_engine(tmp_path, load_format="safetensors") as engine:
        tokens, actual = full_logprobs(engine, random_ids(40), 5, VOCAB)
    torch.testing.assert_close(actual, reference(tokens[:-1]).log_softmax(-1), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("lost", "message"),
    [("*2-TP-003*", "TP-003.safetensors has its slice"), ("*TP-007*", "has the shape"), ("*4-TP-common*", "lacks")],
)
def test_a_missing_file_of_groks_is_noticed(tmp_path, lost, message):
    plain.grok(tmp_path, moe_intermediate_size=40)
    plain.slice_for_ranks(tmp_path, 8)
    for path in tmp_path.glob(lost):
        path.unlink()
    with pytest.raises(StartupError, match=message):
        open_engine(tmp_path)


def test_all_of_groks_files_are_fetched_and_its_tokenizer_may_be_named_as_a_file(tmp_path, monkeypatch):
    names = ["pytorch_model-00000-TP-common.safetensors", "pytorch_model-00006-TP-007.safetensors"]
    names += ["config.json", "tokenizer.tok.json"]

    def download(source, allow_patterns, **_):
        for name in (name for pattern in allow_patterns for name in fnmatch.filter(names, pattern)):
            (tmp_path / name).write_text("{}")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert locate(Flags(model_path="xai-org/grok-2")) == (tmp_path, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(names)
    assert locate(Flags(model_path=str(tmp_path), tokenizer_path=str(tmp_path / names[-1]))) == (tmp_path, tmp_path)


def test_internlm2_scores_a_text_at_one_reward_token_and_adds_no_bos(tmp_path):
    reference = plain.internlm2(tmp_path, reward=True)
    with open_engine(tmp_path, json_model_override_args={"reward_token_id": EOS}) as engine:
        actual = torch.tensor([reply["embedding"] for reply in engine.encode(["<s>one", "<s>one</s>"])])
    with torch.no_grad():
        expected = reference([*byte_tokenizer().encode("<s>one", add_special_tokens=False), EOS])[-1]
    torch.testing.assert_close(actual, expected.expand(2, 1), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("variant", "change", "named"),
    [
        ("chatglm3", {"multi_query_attention": False}, "multi_query_attention"),
        ("chatglm3", {"post_layer_norm": False}, "post_layer_norm"),
        ("chatglm3", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
        ("chatglm3", {"pre_seq_len": 128}, "pre_seq_len"),
        ("chatglm3", {"quantization_bit": 4}, "quantization_bit"),
        ("chatglm3", {"padded_vocab_size": 65024, "rope_ratio": 50}, "rope_ratio.*_name_or_path"),
        ("baichuan2-13b", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "ALiBi"),
        ("baichuan2-13b", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("ling", {"use_bias": True}, "use_bias"),
        ("ling", {"score_function": "sigmoid"}, "score_function"),
        ("ling", {"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
        ("grok-2", {"attn_temperature_len": 1}, "attn_temperature_len"),
        ("grok-2", {"rope_type": "yarn_log"}, "rope_type"),
        ("grok-2", {"sliding_window_size": 64}, "sliding_window_size"),
    ],
)
def test_a_setting_that_would_change_the_numbers_is_refused_by_name(tmp_path, variant, change, named):
    VARIANTS[variant](tmp_path)
    with pytest.raises(StartupError, match=named):
        open_engine(tmp_path, json_model_override_args=change)
