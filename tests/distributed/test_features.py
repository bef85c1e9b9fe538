"""Features under parallelism: what works on one device works with TP, PP, EP and DP attention."""

import gc
import shutil

import pytest
import torch

from headrace.contract.control import GetExpertLoad
from tests.distributed.test_layouts import EXPERT_LAYOUTS, LAYOUTS, assert_equals_transformers
from tests.engine.processors import Checksum
from tests.models.test_quantization import save_quantized
from tests.multimodal.families import CASES as MULTIMODAL_CASES
from tests.speculative.heads import CASES as DRAFTERS
from tests.support.engines import greedy, load_of, open_engine, wait_until
from tests.support.lora import save_full_adapter
from tests.support.pooling import TEXTS, pooled, save_modules, save_pooling, vectors
from tests.support.ranks import open_ranks
from tests.support.rotation import rotate, slow_when
from tests.support.tiny import random_ids, save_tiny
from tests.support.vision import ask, picture

NAMED = LAYOUTS | EXPERT_LAYOUTS
SHARED = random_ids(33, seed=99)
REQUESTS = [
    ({}, None),
    ({"temperature": 0.8, "top_p": 0.9, "sampling_seed": 1}, "a"),
    ({"regex": "[a-c]{3}-fixed-[0-9]{9}", "ignore_eos": False}, None),
    ({"frequency_penalty": 0.7, "logit_bias": {"5": 2.0}}, "b"),
    ({}, "a"),
    ({"temperature": 1.0, "sampling_seed": 2}, None),
]
SMALL_POOL = {"chunked_prefill_size": 23, "max_total_tokens": 112, "max_device_loras": 1, "enable_metrics": True}


def mixed_batch(engine, only=slice(None), new_tokens=24):
    prompts = [SHARED + random_ids(2 + 5 * index, seed=index) for index in range(len(REQUESTS))]
    fields = {
        "input_ids": prompts,
        "sampling_params": [greedy(new_tokens, **sampling) for sampling, _ in REQUESTS],
        "lora_path": [adapter for _, adapter in REQUESTS],
        "custom_logit_processor": [None, None, None, None, "checksum", "checksum"],
    }
    return engine.generate(**{name: values[only] for name, values in fields.items()}, return_logprob=True)


def scores(replies):
    return [[entry[:2] for entry in reply["meta_info"]["output_token_logprobs"]] for reply in replies]


@slow_when(lambda layout: layout != "dp2-ep2-pp2")
@pytest.mark.parametrize(
    ("drafter", "layout"),
    [
        ("glm-4.5", "tp2"),
        ("deepseek-v3", "ep2"),
        ("deepseek-v3", "dp2-ep2"),
        ("eagle3", "pp3"),
        ("eagle", "tp2-pp2"),
        ("standalone", "tp4-dp2"),
        ("glm-4.5", "dp2-ep2-pp2"),
    ],
)
def test_drafts_loras_grammars_processors_and_preemption_give_what_one_process_gives(tmp_path, device, drafter, layout):
    drafting, _ = DRAFTERS[drafter](tmp_path)
    paths = {name: save_full_adapter(tmp_path, tmp_path / name, seed) for seed, name in enumerate("ab")}
    flags = drafting | SMALL_POOL | {"lora_paths": paths, "logits_processors": {"checksum": Checksum}, "device": device}
    flags |= {"speculative_num_steps": 3, "quantization": "int8"}
    with open_engine(tmp_path, **flags) as engine:
        expected = mixed_batch(engine)
    with open_ranks(tmp_path, **flags, **NAMED[layout]) as engine:
        replies = mixed_batch(engine)
        wait_until(lambda: not load_of(engine)["running"])  # a GPU may still have the step after the last
        load = load_of(engine)
    assert [reply["output_ids"] for reply in replies] == [reply["output_ids"] for reply in expected]
    torch.testing.assert_close(scores(replies), scores(expected), rtol=0, atol=1e-3)
    assert load["drafted_tokens"] and load["running"] == load["used_tokens"] == 0


@slow_when(lambda drafter: drafter != "eagle3")
@pytest.mark.parametrize(("drafter", "layout"), [("eagle3", "tp2-pp2"), ("deepseek-v3", "dp2-ep2-pp2")])
def test_a_sharded_drafter_drafts_as_the_reference_does(tmp_path, proposals, drafter, layout):
    flags, propose = DRAFTERS[drafter](tmp_path)
    with open_ranks(tmp_path, **flags, **NAMED[layout], speculative_num_steps=3, chunked_prefill_size=16) as engine:
        proposals.clear()
        engine.generate(None, greedy(8), [SHARED, SHARED[:5], SHARED[7:]])
    assert len(proposals) > 9
    for _, tokens, drafts in proposals:
        assert drafts == propose(tokens, 3, lambda logits, _: int(logits.argmax()))


@slow_when(lambda layout, new_tokens: "ep" in layout or new_tokens > 3)
@pytest.mark.parametrize("new_tokens", [3, 24])
@pytest.mark.parametrize("layout", [{"tp": 3}, {"tp": 3, "ep": 3, "enable_dp_attention": True}], ids=str)
def test_a_request_gives_the_same_bits_alone_and_in_a_batch_on_any_dp_rank(tmp_path, device, layout, new_tokens):
    sizes = {"num_key_value_heads": 3, "num_experts": 6, "moe_intermediate_size": 48, "intermediate_size": 48}
    save_tiny(tmp_path, "qwen2_moe", num_experts_per_tok=3, shared_expert_intermediate_size=30, **sizes)
    paths = {name: save_full_adapter(tmp_path, tmp_path / name, seed) for seed, name in enumerate("ab")}
    flags = SMALL_POOL | {"lora_paths": paths, "logits_processors": {"checksum": Checksum}, "device": device}
    with open_ranks(tmp_path, **flags, **layout, enable_deterministic_inference=True) as engine:
        alone = [mixed_batch(engine, slice(index, index + 1), new_tokens)[0] for index in range(len(REQUESTS))]
        assert engine.flush_cache().success
        assert scores(mixed_batch(engine, new_tokens=new_tokens)) == scores(alone)


@rotate("name")
@pytest.mark.parametrize("name", ["fp8-block", "gptq-8-v2", "awq", "gptq-ordered", "ct-nvfp4", "slim-w4a8-groups"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_quantised_weights_are_sharded_even_within_their_groups(tmp_path, name, model_type):
    assert_equals_transformers(tmp_path, save_quantized(tmp_path, name, model_type), lengths=(20,), tp=2)


@pytest.mark.parametrize("flags", [{"quantization": "int4"}, {"load_format": "dummy"}], ids=str)
def test_weights_that_are_made_at_load_do_not_depend_on_the_layout(tiny_llama, flags):
    results = []
    for layout in ({}, LAYOUTS["tp2-pp2"]):
        with open_ranks(tiny_llama, **flags, **layout) as engine:
            results.append(scores(engine.generate(None, greedy(8), [SHARED], return_logprob=True)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


def test_a_lora_that_is_loaded_later_reaches_every_rank_and_outlives_its_files(tmp_path):
    save_tiny(tmp_path, tie_word_embeddings=True)
    results = []
    for layout in ({}, LAYOUTS["tp2-pp2"]):
        with open_ranks(tmp_path, enable_lora=True, lora_target_modules=["all"], **layout) as engine:
            assert not engine.load_lora_adapter("late", tmp_path / "late").success
            for seed in (0, 1, 0):
                assert engine.load_lora_adapter("late", save_full_adapter(tmp_path, tmp_path / "late", seed)).success
                shutil.rmtree(tmp_path / "late")
                results += scores(engine.generate(None, greedy(4), [SHARED], lora_path="late", return_logprob=True))
                assert engine.unload_lora_adapter("late").success
    torch.testing.assert_close(results[3:], results[:3], rtol=0, atol=1e-3)
    assert results[0] != results[1]


def test_a_lora_that_one_rank_cannot_read_harms_no_other_with_its_content(tiny_llama, tmp_path, monkeypatch):
    path = save_full_adapter(tiny_llama, tmp_path / "a", 0)
    with open_ranks(tiny_llama, tp=2, lora_paths={"a": path}) as engine:
        monkeypatch.chdir(tmp_path)  # of rank 0 alone
        assert "Rank 1" in engine.load_lora_adapter("b", "./a").error_message
        gc.collect()
        assert len(engine.generate(None, greedy(2), SHARED, lora_path="a")["output_ids"]) == 2


@slow_when(lambda family: family in ("gemma3", "phi4mm"))
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, "tp2-pp2") for family in ("qwen3_vl", "gemma3", "mllama", "phi4mm")),
        ("qwen3_vl_moe", "dp2"),
    ],
)
def test_images_give_the_references_logprobs(tmp_path, family, layout):
    reference, images = MULTIMODAL_CASES[family](tmp_path), [picture(70, 41), picture(33, 90, seed=1)]
    text = f"Compare these two, one {reference.marker} with\n{reference.marker}\nand say how they differ."
    with open_ranks(tmp_path, chunked_prefill_size=29, max_running_requests=4, **NAMED[layout]) as engine:
        reply, logprobs = ask(engine, text, images, reference.vocab, routed_dp_rank=int(layout == "dp2"))
    torch.testing.assert_close(logprobs, reference.logprobs(text, images, reply["output_ids"])[1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", ["tp2-pp2", "dp2"])
def test_an_encoder_gives_the_vectors_of_transformers(tmp_path, layout):
    model, tokenizer = save_pooling(tmp_path, "bert")
    save_modules(tmp_path, {"pooling_mode_mean_tokens": True, "word_embedding_dimension": 72}, normalizes=True)
    with open_ranks(tmp_path, chunked_prefill_size=None, **NAMED[layout]) as engine:
        actual = vectors(engine.encode(TEXTS))
    expected = torch.stack([pooled(model, tokenizer.encode(text), "mean") for text in TEXTS])
    torch.testing.assert_close(actual, torch.nn.functional.normalize(expected), rtol=0, atol=1e-3)


def test_the_experts_that_are_reported_and_counted_are_those_of_one_process(tmp_path):
    DRAFTERS["glm-4.5"](tmp_path)
    results = []
    for layout in ({}, NAMED["dp2-ep2-pp2"]):
        with open_ranks(tmp_path, enable_metrics=True, disable_radix_cache=True, **layout) as engine:
            prompts = [SHARED, SHARED[3:9], SHARED[1:]]
            replies = engine.generate(None, greedy(5), prompts, return_routed_experts=True)
            counts = engine._wait(engine._frontend.control.run(GetExpertLoad()))
            results.append(([reply["meta_info"]["routed_experts"] for reply in replies], counts))
    assert results[0] == results[1]
