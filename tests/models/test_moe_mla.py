"""MoE and MLA families: their checkpoint layouts, and the routed experts that they report."""

import base64
import copy
import json
import re

import numpy as np
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from headrace import RequestError, StartupError
from tests.models.test_families import assert_equals_transformers
from tests.models.test_loading import edit_tensors
from tests.ops.test_quantized_gemm import E2M1
from tests.support.engines import DEVICES, greedy, load_of, open_engine
from tests.support.moe import SPARSE, V4
from tests.support.servers import serve_in_process
from tests.support.tiny import edit_json, random_ids, save_tiny


def save(folder, variant):
    model_type, config = SPARSE[variant]
    return save_tiny(folder, model_type, **config)


@pytest.mark.parametrize(
    "variant", ["mixtral", "qwen2-moe", "granite-moe", "ernie", "deepseek-v3", "deepseek-v4", "longcat"]
)
def test_the_names_that_transformers_has_in_memory_load_like_the_publishers(tmp_path, variant):
    model = save(tmp_path, variant)
    publishers = load_file(tmp_path / "model.safetensors").keys()
    model.save_pretrained(tmp_path, save_original_format=False)
    assert load_file(tmp_path / "model.safetensors").keys() != publishers
    assert_equals_transformers(tmp_path, model)


@pytest.mark.parametrize("variant", ["gpt-oss", "dbrx", "deepseek-v3", "deepseek-v4"])
def test_experts_and_mla_weights_that_are_read_in_many_pieces_load_whole(tmp_path, monkeypatch, variant):
    monkeypatch.setattr("headrace.models.loader.checkpoint.PIECE_ELEMENTS", 300)
    assert_equals_transformers(tmp_path, save(tmp_path, variant))


def test_llama_4_loads_from_the_checkpoint_that_has_a_vision_encoder_too(tmp_path):
    model = save(tmp_path, "llama4")
    tensors = {
        f"language_model.{name}": each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors | {"vision_model.class_embedding": torch.ones(3)}, tmp_path / "model.safetensors")
    text_config = json.loads((tmp_path / "config.json").read_text())
    config = {"architectures": ["Llama4ForConditionalGeneration"], "text_config": text_config, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_equals_transformers(tmp_path, model)


def test_what_transformers_5_17_saved_in_other_ways_loads_too(tmp_path):
    model = save(tmp_path / "v3.2", "deepseek-v3.2")
    edit_json(tmp_path / "v3.2/config.json", layer_types=["deepseek_sparse_attention"] * 3)
    assert_equals_transformers(tmp_path / "v3.2", model)
    model = save(tmp_path / "longcat", "longcat")
    unused = {"model.layers.0.mlp.experts.8.gate_proj.weight": torch.ones(44, 72)}
    edit_tensors(tmp_path / "longcat/model.safetensors", lambda all: all.update(unused))
    assert_equals_transformers(tmp_path / "longcat", model)


def test_an_mtp_layer_is_left_out_but_no_other(tmp_path):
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
        ("deepseek-v4", {"o_groups": 7}, "cannot form 7 o_groups"),
        ("deepseek-v4", {"layer_types": None, "compress_ratios": [0, 8, 4]}, "compress_ratios"),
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


def test_deepseek_v4_loads_as_it_is_published_with_experts_in_4_bits_and_the_rest_in_8(tmp_path):
    """The names, formats and config fields are those of DeepSeek-V4-Flash."""
    published = {"compress_ratios": [128, 0, 4, 0], "num_hash_layers": 1, "qk_rope_head_dim": 12, "rope_theta": 400.0}
    published["rope_scaling"] = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64}
    later = ("layer_types", "compress_rates", "mlp_layer_types", "rope_parameters")
    config = {name: value for name, value in V4.items() if name not in later}
    model = save_tiny(tmp_path, "deepseek_v4", **config | copy.deepcopy(published))
    edit_json(tmp_path / "config.json", [*later, "partial_rotary_factor"], **published)

    exact, stored = {}, {"mtp.0.enorm.weight": torch.ones(2)}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        exact[name], name = tensor, name.removeprefix("model.")
        stored[name] = tensor
        (rows, columns), scale = (*tensor.shape, 0)[:2], name.replace(".weight", ".scale")
        if ".experts." in name:
            codes, powers = torch.randint(16, tensor.shape), torch.randint(-5, -3, (rows, -(-columns // 32)))
            tensor.copy_(E2M1[codes] * 2.0 ** powers.repeat_interleave(32, 1)[:, :columns])
            stored[name] = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.int8)
        elif re.search(r"(attn\.w\w+|wq_b|shared_experts\.w\d)\.weight", name):
            stored[name], powers = (tensor * 64).to(torch.float8_e4m3fn), torch.full((-(-rows // 128), 1), -6)
            tensor.copy_(stored[name].float() / 64)
        else:
            continue
        stored[scale] = (2.0**powers).to(torch.float8_e8m0fnu)
    assert {"layers.2.attn.indexer.wq_b.scale", "layers.0.ffn.gate.tid2eid", "head.weight"} < stored.keys()
    save_file({name: each.clone() for name, each in exact.items()}, tmp_path / "model.safetensors")
    model = type(model).from_pretrained(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_equals_transformers(tmp_path, model, prompt_length=270)


def test_rope_scaling_of_the_compressed_layers_lengthens_the_context_of_deepseek_v4(tmp_path):
    save(tmp_path, "deepseek-v4")
    yarn = {"rope_type": "yarn", "factor": 64, "original_max_position_embeddings": 64}
    with open_engine(tmp_path, json_model_override_args={"rope_scaling": yarn}) as engine:
        assert engine.get_server_info()["context_length"] == 4096


def test_a_hash_table_that_names_no_expert_is_refused(tmp_path):
    save(tmp_path, "deepseek-v4")
    edit_tensors(tmp_path / "model.safetensors", lambda all: [all[name].add_(1) for name in all if "tid2eid" in name])
    with pytest.raises(StartupError, match="tid2eid has ids from 1 to 7"):
        open_engine(tmp_path)


def topk_ids_of_transformers(model, token_ids):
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
        expected = topk_ids_of_transformers(model, (prompt + reply["output_ids"])[:-1])[start:]
        np.testing.assert_array_equal(np.sort(actual), expected)


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_routes_give_the_routed_experts_of_each_choice(tmp_path, stream):
    model, prompt = save(tmp_path, "deepseek-v3"), random_ids(9)
    body = {"prompt": prompt, "n": 2, "seed": 1, "return_token_ids": True}
    body |= {"return_routed_experts": True, "routed_experts_start_len": 4}
    with serve_in_process(tmp_path) as server:
        chunks = server.events("/v1/completions", **body) if stream else [server.ask("/v1/completions", **body)]
    for index in range(2):
        choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        encoded = (choices if index else chunks)[-1]["sglext"]["routed_experts"]
        tokens = prompt + [token for choice in choices for token in choice["token_ids"]]
        actual = np.frombuffer(base64.b64decode(encoded), np.int32).reshape(-1, 3, 3)
        np.testing.assert_array_equal(np.sort(actual), topk_ids_of_transformers(model, tokens[:-1])[4:])


@pytest.mark.parametrize("device", DEVICES)
def test_the_metrics_count_the_tokens_that_transformers_sends_to_each_expert(tmp_path, device):
    model, prompt = save(tmp_path, "deepseek-v3"), random_ids(50)
    flags = {"enable_metrics": True, "skip_server_warmup": True, "chunked_prefill_size": 23, "device": device}
    with serve_in_process(tmp_path, **flags) as server:
        output = server.post("/generate", json={"input_ids": prompt, "sampling_params": greedy(9)}).json()["output_ids"]
        families = {each.name: each for each in text_string_to_metric_families(server.get("/metrics").text)}
    routes = topk_ids_of_transformers(model, prompt + output[:-1])
    # The first layer is dense, and the last takes only the tokens that are sampled after.
    expected = {"1": routes[:, 1], "2": routes[49:, 2]}
    assert {
        (each.labels["layer"], int(each.labels["expert"])): each.value
        for each in families["sglang:expert_tokens"].samples
    } == {(layer, expert): (ids == expert).sum() for layer, ids in expected.items() for expert in range(12)}


def test_routed_experts_are_refused_where_there_are_none(tmp_path, tiny_llama):
    with open_engine(tiny_llama) as engine, pytest.raises(RequestError, match="has none"):
        engine.generate("a", return_routed_experts=True)
    save(tmp_path, "mixtral")
    with open_engine(tmp_path) as engine, pytest.raises(RequestError, match="routed_experts_start_len is 9"):
        engine.generate("a", return_routed_experts=True, routed_experts_start_len=9)


def test_logprobs_hidden_states_and_experts_start_where_each_is_asked_whatever_the_others_ask(tmp_path):
    save(tmp_path, "deepseek-v3")
    asked = {
        "input_token_logprobs": {"return_logprob": True, "logprob_start_len": 30},
        "hidden_states": {"return_hidden_states": "last"},
        "routed_experts": {"return_routed_experts": True, "routed_experts_start_len": 5},
    }
    together = {name: value for fields in asked.values() for name, value in fields.items()}
    prompt, sampling = random_ids(50), greedy(9, logit_bias={97: 5})
    with open_engine(tmp_path, chunked_prefill_size=23, speculative_algorithm="NGRAM") as engine:
        everything = engine.generate(None, sampling, prompt, **together)["meta_info"]
        for name, fields in asked.items():
            assert everything[name] == engine.generate(None, sampling, prompt, **fields)["meta_info"][name]
        states = engine.generate(None, sampling, prompt, return_hidden_states=True)["meta_info"]["hidden_states"]
    assert (len(everything["input_token_logprobs"]), len(states[0]), len(states)) == (20, 50, 9)
    assert everything["hidden_states"] == states[-1]
