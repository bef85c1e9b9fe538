"""Dynamic RoPE and LongRoPE, against transformers' `generate` with its cache."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace import StartupError
from tests.engine.conftest import results_arrive_late  # noqa: F401
from tests.kv_cache.support import evict_device_pages, hand_off, open_pair
from tests.support.dense import DENSE, GEMMA3, UNPADDED, longrope
from tests.support.engines import greedy, load_of, open_engine
from tests.support.moe import SPARSE
from tests.support.ranks import open_ranks
from tests.support.rotation import slow_when
from tests.support.tiny import VOCAB, random_ids, save_tiny

ORIGINAL, NEW_TOKENS = 48, 36
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 300.0}
LONG = longrope(6) | {"original_max_position_embeddings": ORIGINAL}
SHORT_CONTEXT = {"max_position_embeddings": ORIGINAL}
GLOBAL_DYNAMIC = GEMMA3["rope_parameters"] | {"full_attention": DYNAMIC}
MODELS = {
    "dynamic": ("llama", SHORT_CONTEXT | {"rope_parameters": DYNAMIC}),
    "dynamic-in-some-layers": ("gemma3_text", GEMMA3 | SHORT_CONTEXT | {"rope_parameters": GLOBAL_DYNAMIC}),
    "phi3": ("phi3", UNPADDED | {"rope_parameters": LONG, "original_max_position_embeddings": ORIGINAL}),
    "longrope-mla": ("minicpm3", DENSE["minicpm3"][1] | {"rope_parameters": LONG}),
}
# All begin alike. They end short of the original length, pass it while decoding, or start past it.
PROMPTS = [random_ids(length) for length in (ORIGINAL + 1, 55, 55, 33, ORIGINAL, 10)]
SCORING = {"return_logprob": True, "token_ids_logprob": list(range(VOCAB))}
SMALL_POOL = {"chunked_prefill_size": 23, "max_total_tokens": 160}


def save(folder, name):
    model_type, config = MODELS[name]
    save_tiny(folder, model_type, **copy.deepcopy(config))


def generated_by_transformers(folder, prompt):
    """By a new model, since one keeps the scaling of the longest sequence that it has seen."""
    output = AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    return torch.cat(output.logits).log_softmax(-1)


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    save(folder := tmp_path_factory.mktemp("rope"), request.param)
    return folder, [generated_by_transformers(folder, prompt) for prompt in PROMPTS]


def generate(engine, prompts, **fields):
    return engine.generate(input_ids=prompts, sampling_params=greedy(NEW_TOKENS), **SCORING, **fields)


def logprobs(reply):
    return torch.tensor([[entry[0] for entry in row] for row in reply["meta_info"]["output_token_ids_logprobs"]])


def assert_equal(replies, expected):
    for reply, theirs in zip(replies, expected, strict=True):
        torch.testing.assert_close(logprobs(reply), theirs, rtol=0, atol=1e-3)


@slow_when(lambda case, model_impl: model_impl == "transformers" and case != "dynamic")
@pytest.mark.usefixtures("results_arrive_late")
@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_prompts_of_any_length_equal_transformers_through_chunks_hits_and_preemption(case, device, model_impl):
    folder, expected = case
    with open_engine(folder, device=device, model_impl=model_impl, **SMALL_POOL) as engine:
        replies = generate(engine, PROMPTS)
        assert load_of(engine)["preemptions"] > 0
    assert_equal(replies, expected)
    assert any(reply["meta_info"]["cached_tokens"] for reply in replies)


@pytest.mark.usefixtures("results_arrive_late")
def test_a_model_that_drafts_for_itself_is_scaled_alike_and_so_always_right(case, device):
    folder, expected = case
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": folder, "speculative_num_steps": 3}
    with open_engine(folder, device=device, **flags) as engine:
        replies = generate(engine, PROMPTS)
    assert_equal(replies, expected)
    assert [reply["meta_info"]["spec_accept_rate"] for reply in replies] == [1] * len(PROMPTS)


@pytest.mark.parametrize("case", ["dynamic", "phi3"], indirect=True)
def test_a_batch_gives_the_bits_of_each_request_alone(case, device):
    with open_engine(case[0], device=device, enable_deterministic_inference=True, **SMALL_POOL) as engine:
        for prompt, reply in zip(PROMPTS, generate(engine, PROMPTS), strict=True):
            engine.flush_cache()
            assert logprobs(generate(engine, prompt)).equal(logprobs(reply))


@pytest.mark.parametrize(("name", "hits"), [("dynamic", [0, 0, 0, 64, 32]), ("phi3", [0, 32, 64, 64, 32])])
def test_offloaded_pages_serve_only_prompts_that_are_scaled_alike(tmp_path, device, name, hits):
    save(tmp_path, name)
    prompts, replies = [random_ids(length) for length in (33, 70, 90, 70, 34)], []
    with open_engine(
        tmp_path, device=device, max_total_tokens=128, enable_hierarchical_cache=True, hicache_ratio=16
    ) as engine:
        for prompt in prompts:
            replies.append(generate(engine, prompt))
            evict_device_pages(engine)
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == hits
    assert_equal(replies, [generated_by_transformers(tmp_path, prompt) for prompt in prompts])


@pytest.mark.parametrize("case", ["dynamic", "phi3"], indirect=True)
def test_a_decode_engine_goes_on_from_the_scaling_of_the_prefill_engine(case, device):
    folder, expected = case
    with open_pair(folder, device=device) as (prefill, decode):
        _, replies = hand_off(prefill, decode, generate, prompts=PROMPTS)
    assert_equal(replies, expected)
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [48, 48, 48, 32, 32, 0]


@pytest.mark.parametrize("case", ["dynamic"], indirect=True)
def test_drafts_are_scaled_up_to_the_end_of_the_context(case):
    folder, expected = case
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": folder, "speculative_num_steps": 5}
    with open_engine(folder, context_length=len(PROMPTS[1]) + NEW_TOKENS, **flags) as engine:
        assert_equal(generate(engine, PROMPTS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dynamic", "phi3"], indirect=True)
def test_every_stage_of_a_pipeline_scales_alike(case):
    with open_ranks(case[0], pp_size=2, speculative_algorithm="NGRAM", **SMALL_POOL) as engine:
        assert_equal(generate(engine, PROMPTS), case[1])


@pytest.mark.parametrize(
    ("model", "scaling", "message"),
    [
        (DENSE["gemma3"], {"full_attention": DYNAMIC, "sliding_attention": DYNAMIC | {"factor": 2.0}}, "one type of"),
        (SPARSE["deepseek-v4"], DYNAMIC, "compressed attention"),
        (("llama", {}), DYNAMIC | {"mrope_section": [2, 2, 2]}, "mrope_section"),
    ],
)
def test_a_scaling_that_some_layer_cannot_take_is_refused(tmp_path, model, scaling, message):
    save_tiny(tmp_path, model[0], **copy.deepcopy(model[1]))
    with pytest.raises(StartupError, match=message):
        open_engine(tmp_path, json_model_override_args={"rope_scaling": scaling})
