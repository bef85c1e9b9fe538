"""What is particular to the families with experts: their layouts on disk, and their routes."""

import base64
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import RequestError, StartupError
from tests.models.test_families import assert_equals_transformers
from tests.models.test_loading import edit_tensors
from tests.support.engines import DEVICES, greedy, load_of, open_engine
from tests.support.sparse import SPARSE
from tests.support.tiny import edit_json, random_ids, save_tiny


def save(folder, variant):
    model_type, config = SPARSE[variant]
    return save_tiny(folder, model_type, **config)


@pytest.mark.parametrize("variant", ["mixtral", "qwen2-moe", "granite-moe", "ernie", "deepseek-v3", "longcat"])
def test_the_names_that_transformers_has_in_memory_load_like_the_publishers(tmp_path, variant):
    model = save(tmp_path, variant)
    publishers = load_file(tmp_path / "model.safetensors").keys()
    model.save_pretrained(tmp_path, save_original_format=False)
    assert load_file(tmp_path / "model.safetensors").keys() != publishers
    assert_equals_transformers(tmp_path, model)


@pytest.mark.parametrize("variant", ["gpt-oss", "dbrx", "deepseek-v3"])
def test_experts_and_latent_weights_that_are_read_in_many_pieces_load_whole(tmp_path, monkeypatch, variant):
    monkeypatch.setattr("headrace.models.checkpoint.PIECE_ELEMENTS", 300)
    assert_equals_transformers(tmp_path, save(tmp_path, variant))


def test_llama_4_loads_from_the_checkpoint_that_has_a_vision_tower_too(tmp_path):
    model = save(tmp_path, "llama4")
    tensors = {
        f"language_model.{name}": each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors | {"vision_model.class_embedding": torch.ones(3)}, tmp_path / "model.safetensors")
    text_config = json.loads((tmp_path / "config.json").read_text())
    config = {"architectures": ["Llama4ForConditionalGeneration"], "text_config": text_config, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_equals_transformers(tmp_path, model)


def test_a_layer_that_predicts_further_tokens_is_left_out_but_no_other(tmp_path):
    model = save(tmp_path, "deepseek-v3")
    edit_tensors(
        tmp_path / "model.safetensors", lambda all: all.update({"model.layers.3.eh_proj.weight": torch.ones(2)})
    )
    assert_equals_transformers(tmp_path, model)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(StartupError, match=r"no place for: model\.layers\.3\.eh_proj"):
        open_engine(tmp_path)


@pytest.mark.parametrize(
    ("variant", "change", "message"),
    [
        ("qwen3-moe", {"num_experts_per_tok": 12}, "12 of 11 experts"),
        ("deepseek-v3", {"n_group": 5}, "12 experts cannot form 5 groups"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek-v3", {"n_routed_experts": 9}, r"gate\.weight has the shape \[12, 72\]"),
        ("gpt-oss", {"intermediate_size": 50}, r"experts\.0\.gate_proj\.weight has the shape"),
        ("dbrx", {"ffn_config": {"ffn_hidden_size": 44, "moe_num_experts": 4, "moe_top_k": 2}}, "not that of 4 x"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_with_its_cause(tmp_path, variant, change, message):
    save(tmp_path, variant)
    with pytest.raises(StartupError, match=message):
        open_engine(tmp_path, json_model_override_args=change)


def test_only_the_latent_is_cached(tmp_path, caplog):
    save(tmp_path, "deepseek-v3")
    open_engine(tmp_path, log_level="info").shutdown()
    assert "KV cache 2.4 MiB for 4,096 tokens" in caplog.text  # 3 layers of 40 + 12 floats a token


def routes_of_transformers(model, token_ids):
    chosen = [torch.zeros(len(token_ids), 3, dtype=torch.int64)] * len(model.model.layers)
    for index, layer in enumerate(model.model.layers):
        if gate := getattr(layer.mlp, "gate", None):
            hook = gate.register_forward_hook(lambda _, __, output, at=index: chosen.__setitem__(at, output[2]))
            model(torch.tensor([token_ids]))
            hook.remove()
    return torch.stack(chosen, dim=1).sort().values.numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_the_routed_experts_are_those_of_transformers_through_chunks_hits_drafts_and_preemption(tmp_path, device):
    model = save(tmp_path, "deepseek-v3")
    prompts = [random_ids(40) + random_ids(3 + seed, seed) for seed in range(1, 7)]
    starts, lengths = [0, 35, 45, 47, 0, 0], [60, 60, 60, 60, 1, 0]
    sampling = [greedy(length, logit_bias={97: 5}) for length in lengths]
    flags = {"chunked_prefill_size": 23, "max_total_tokens": 240, "speculative_algorithm": "NGRAM"}
    with open_engine(tmp_path, device=device, **flags) as engine:
        replies = engine.generate(None, sampling, prompts, return_routed_experts=True, routed_experts_start_len=starts)
        assert load_of(engine)["preemptions"] == sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert any(reply["meta_info"]["cached_tokens"] for reply in replies)
    for prompt, start, reply in zip(prompts, starts, replies, strict=True):
        actual = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32).reshape(-1, 3, 3)
        expected = routes_of_transformers(model, (prompt + reply["output_ids"])[:-1])[start:]
        np.testing.assert_array_equal(np.sort(actual), expected)


def test_routed_experts_are_refused_where_there_are_none(tmp_path, tiny_llama):
    with open_engine(tiny_llama) as engine, pytest.raises(RequestError, match="has none"):
        engine.generate("a", return_routed_experts=True)
    save(tmp_path, "mixtral")
    with open_engine(tmp_path) as engine, pytest.raises(RequestError, match="routed_experts_start_len is 9"):
        engine.generate("a", return_routed_experts=True, routed_experts_start_len=9)
