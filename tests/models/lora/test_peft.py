"""LoRA outputs against PEFT's."""

import copy
from itertools import product

import pytest
import torch

from tests.models.test_quantization import save_quantized
from tests.multimodal.families import CASES
from tests.support.engines import DEVICES, greedy, open_engine
from tests.support.lora import PROJECTIONS, save_adapter
from tests.support.moe import SPARSE
from tests.support.pooling import TEXTS, pooled, save_modules, save_pooling, vectors
from tests.support.quantized import FORMATS
from tests.support.recurrent import QWEN3_NEXT
from tests.support.tiny import VOCAB, random_ids, reference_logprobs, save_tiny
from tests.support.vision import ask, picture

VARIANTS = {
    "plain": {},
    "few": {"target_modules": ["q_proj", "v_proj", "up_proj"], "r": 3, "layers_to_transform": [0, 2]},
    "stabilised": {"use_rslora": True, "r": 19},
    "patterns": {"rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.down_proj": 9}, "alpha_pattern": {"^.*0.*o_proj": 20}},
    "ends": {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MOE = {"num_experts_per_tok": 2, "num_local_experts": 5}
MLA = {
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 40,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
}
FAMILIES = {
    "tied": ("llama", {"tie_word_embeddings": True}, VARIANTS["ends"]),
    "fused": ("phi3", {"pad_token_id": 0}, {"target_modules": "all-linear"}),
    "renamed and transposed": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "c_fc", "wte"]}),
    "sandwich, scaled embeddings": ("gemma2", {"head_dim": 12}, {"target_modules": [*PROJECTIONS, "embed_tokens"]}),
    "parallel": ("cohere", {}, {}),
    "experts": ("mixtral", MOE, EXPERTS | {"alpha_pattern": {"experts.down_proj": 3}}),
    "one GEMM of experts": ("mixtral", MOE, EXPERTS | {"target_parameters": ["experts.down_proj"]}),
    "interleaved experts": ("gpt_oss", MOE | {"head_dim": 12, "intermediate_size": 72}, EXPERTS),
    "transposed experts": (*SPARSE["llama4"], EXPERTS),
    "recurrent": ("qwen3_next", QWEN3_NEXT, {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]}),
    "MLA, shared experts": (
        "deepseek_v3",
        MLA | {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "v_head_dim": 10}
        | {"moe_intermediate_size": 20, "first_k_dense_replace": 1},
        {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", *PROJECTIONS[3:]]},
    ),
}  # fmt: skip
SCORING = {"return_logprob": True, "logprob_start_len": 0, "token_ids_logprob": list(range(VOCAB))}


def assert_batch_equals(engine, references, tolerance=1e-3):
    """One request for each adapter, all in one batch: prompt and output, over the whole vocabulary."""
    prompts = [random_ids(21 + 6 * index, seed=index) for index in range(len(references))]
    replies = engine.generate(None, greedy(5), prompts, lora_path=list(references), **SCORING)
    plain = engine.generate(None, greedy(5), prompts, lora_path=list(references))  # sampled inside a graph
    for (name, reference), prompt, reply, other in zip(references.items(), prompts, replies, plain, strict=True):
        rows = reply["meta_info"]["input_token_ids_logprobs"][1:] + reply["meta_info"]["output_token_ids_logprobs"]
        actual, token_ids = torch.tensor([[entry[0] for entry in row] for row in rows]), prompt + reply["output_ids"]
        torch.testing.assert_close(actual, reference_logprobs(reference, token_ids)[:-1], rtol=0, atol=tolerance)
        assert other["output_ids"] == reply["output_ids"]
        assert name is None or (actual - reference_logprobs(references[None], token_ids)[:-1]).abs().max() > 0.05


@pytest.mark.parametrize("device", [*DEVICES, "reference"])
def test_adapters_of_every_kind_equal_peft_in_one_batch(tmp_path, device):
    model = save_tiny(tmp_path, attention_bias=True)
    references = {name: save_adapter(model, tmp_path / name, **settings) for name, settings in VARIANTS.items()}
    flags = {"kernels": device} if device == "reference" else {"device": device}
    with open_engine(tmp_path, lora_paths={name: tmp_path / name for name in VARIANTS}, **flags) as engine:
        assert_batch_equals(engine, {None: model} | references)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_takes_adapters_with_no_code_of_its_own(tmp_path, family, device):
    model_type, config, settings = FAMILIES[family]
    model = save_tiny(tmp_path, model_type, **config | {"attn_implementation": "eager"})
    references = {name: save_adapter(model, tmp_path / name, seed, **settings) for seed, name in enumerate("ab")}
    with open_engine(tmp_path, device=device, lora_paths=[f"{name}={tmp_path / name}" for name in "ab"]) as engine:
        assert_batch_equals(engine, {None: model} | references)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "model_type"), [("gptq-ordered", "llama"), (next(iter(FORMATS)), "qwen3_moe")])
def test_adapters_over_a_quantised_base_equal_peft_over_its_dequantised_weights(tmp_path, name, model_type, device):
    model = save_quantized(tmp_path, name, model_type)
    reference = save_adapter(model, tmp_path / "a")
    with open_engine(tmp_path, device=device, lora_paths={"a": tmp_path / "a"}) as engine:
        assert_batch_equals(engine, {None: model, "a": reference})


def test_an_adapter_from_when_each_expert_was_a_module_equals_the_weights_with_it_merged_in(tmp_path):
    model, tensors = save_tiny(tmp_path, "mixtral", **MOE), {}
    merged = copy.deepcopy(model)
    for layer, expert, name in product(range(3), range(5), ("w1", "w2", "w3")):
        experts = merged.model.layers[layer].mlp.experts
        gate, up = experts.gate_up_proj.data[expert].chunk(2)
        weight = {"w1": gate, "w2": experts.down_proj.data[expert], "w3": up}[name]
        down, up = torch.randn(4, weight.shape[1]) / 10, torch.randn(len(weight), 4) / 10
        weight += 6 / 4 * up @ down
        stem = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"
        tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
    (folder := tmp_path / "a").mkdir()
    torch.save(tensors, folder / "adapter_model.bin")
    (folder / "adapter_config.json").write_text('\ufeff{"peft_type": "LORA", "r": 4, "lora_alpha": 6}\r\n')
    with open_engine(tmp_path, lora_paths={"a": folder}) as engine:
        assert_batch_equals(engine, {None: model, "a": merged})


@pytest.mark.parametrize(
    ("model_type", "mode", "targets"),
    [("bert", "cls", ["query", "value", "dense"]), ("qwen3", "lasttoken", PROJECTIONS)],
)
def test_an_embedder_takes_adapters(tmp_path, model_type, mode, targets):
    model, tokenizer = save_pooling(tmp_path, model_type)
    save_modules(tmp_path, {"pooling_mode": mode})
    adapted = save_adapter(model, tmp_path / "a", target_modules=targets, exclude_modules=["pooler.dense"])
    token_ids = tokenizer(TEXTS[:3])["input_ids"]
    with open_engine(tmp_path, lora_paths={"a": tmp_path / "a"}, chunked_prefill_size=1024) as engine:
        actual = vectors(engine.encode(input_ids=token_ids, lora_path=["a", None, "a"]))
    expected = [pooled(each, ids, mode) for each, ids in zip((adapted, model, adapted), token_ids, strict=True)]
    torch.testing.assert_close(actual, torch.stack(expected), rtol=0, atol=1e-3)


def test_an_adapter_of_the_language_model_serves_prompts_with_images_and_one_of_the_encoder_is_refused(tmp_path):
    reference = CASES["qwen2_vl"](tmp_path)
    save_adapter(reference.model, tmp_path / "encoder", target_modules=["q_proj", "qkv"])
    reference.model = save_adapter(reference.model, tmp_path / "a", target_modules=r".*language_model.*_proj")
    text, images = f"one {reference.marker} two", [picture(40, 30)]
    with open_engine(tmp_path, lora_paths={"a": tmp_path / "a"}) as engine:
        reply, actual = ask(engine, text, images, reference.vocab, lora_path="a")
        assert "not part of the language model" in engine.load_lora_adapter("b", tmp_path / "encoder").error_message
    torch.testing.assert_close(actual, reference.logprobs(text, images, reply["output_ids"])[1], rtol=0, atol=1e-3)
