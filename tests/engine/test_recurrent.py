"""Recurrent states under the engine's features, against the same requests run alone."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.config.hf_config import read_config
from headrace.config.server_args import Flags
from headrace.contract.kv_cache import StateGroup
from headrace.models import declare_model
from headrace.ops import ReferenceOps
from headrace.runner.memory import GIB, Memory
from headrace.runner.memory_plan import plan_limits
from tests.engine.test_composition import (
    PLAIN,
    PROMPTS,
    SCORING,
    SETTINGS,
    assert_same,
    run_alone,
    run_together,
)
from tests.engine.test_gpu import SHAPES
from tests.support.engines import full_logprobs, greedy, load_of, open_engine
from tests.support.recurrent import save_recurrent
from tests.support.tiny import random_ids, reference_logprobs

pytestmark = pytest.mark.usefixtures("results_arrive_late")
PUBLISHED = SHAPES / "qwen3-next-80b-a3b"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("recurrent")
    save_recurrent(path)
    return path


@pytest.fixture(scope="module", params=SETTINGS)
def setting(request):
    exact = request.param.get("enable_deterministic_inference")
    return request.param | ({"kv_cache_dtype": "fp8_e4m3", "quantization": "fp8"} if exact else {})


@pytest.fixture(scope="module")
def alone(folder, setting):
    return run_alone(folder, setting)


def test_drafts_grammars_chunks_cache_hits_preemption_and_overlap_work_together(folder, setting, alone):
    together, load = run_together(folder, setting, ["drafts", "chunks", "cache", "preemption", "overlap"])
    assert_same(together, alone, setting)
    assert 0 < load["accepted_drafts"] < load["drafted_tokens"] and load["preemptions"] > 0
    assert any(reply["meta_info"]["cached_tokens"] for reply in together)


def test_a_forced_run_that_spans_pages_leaves_the_right_state(folder, setting):
    sampling = {"regex": "[ab]{3}" + "-a forced run" * 5 + "[ab]{20}", "max_new_tokens": 100, "sampling_seed": 1}
    with open_engine(folder, **setting) as engine:
        forced = engine.generate(None, sampling, PROMPTS[0], **SCORING)
        assert load_of(engine)["accepted_drafts"] > 48
    with open_engine(folder, **setting, chunked_prefill_size=1) as engine:
        assert_same([forced], [engine.generate(None, sampling, PROMPTS[0], **SCORING)], setting)


def test_samples_of_one_prompt_and_the_next_turn_resume_from_its_states(folder, setting):
    prompt, sampling = random_ids(100), [greedy(40, temperature=1, sampling_seed=seed) for seed in range(3)]

    def converse(engine):
        replies = engine.generate(None, sampling, [prompt] * 3, **SCORING)
        return [*replies, engine.generate(None, greedy(5), prompt + replies[1]["output_ids"] + [1], **SCORING)]

    with open_engine(folder, **setting) as cached, open_engine(folder, **setting, **PLAIN) as plain:
        replies = converse(cached)
        assert_same(replies, converse(plain), setting)
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 96, 96, 128]


def test_the_states_of_the_published_model_take_half_of_the_memory():
    ops = ReferenceOps(torch.device("meta"), torch.bfloat16)
    model = declare_model(read_config(PUBLISHED, "{}"), ops)
    free = model.weight_bytes + 60 * GIB
    capacity = plan_limits(Flags(model_path=""), model, ops, 0, Memory(free, free, False))
    # 36 layers have 32 states of 128 x 128, and for each of a page's tokens 8,192 inputs and 64 gates.
    states = capacity.pool(StateGroup()) * 36 * (32 * 128 * 128 * 4 + 16 * (8192 + 64) * 2)
    keys = capacity.tokens * 12 * 2 * 2 * 256 * 2
    assert states == pytest.approx(keys, rel=0.01) and 50 * GIB < states + keys < 60 * GIB


@pytest.mark.gpu
def test_the_bf16_error_at_real_widths_is_at_most_one_and_a_half_times_that_of_transformers(tmp_path):
    config = AutoConfig.from_pretrained(PUBLISHED, num_hidden_layers=4, vocab_size=1000, mlp_only_layers=[0, 1, 2, 3])
    config.layer_types = config.layer_types[:4]
    torch.manual_seed(0)
    with torch.device("cuda"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config)
        for layer in model.model.layers[:3]:
            layer.linear_attn.A_log.uniform_(-7, 2)
    model.save_pretrained(tmp_path)
    with open_engine(tmp_path, device="cuda", dtype="bfloat16", skip_tokenizer_init=True) as engine:
        tokens, ours = full_logprobs(engine, random_ids(700), 100, vocab=1000)
    exact, theirs = (
        reference_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).cuda(), tokens[:-1])
        for dtype in (torch.float32, torch.bfloat16)
    )
    ratio = (ours - exact).norm() / (theirs - exact).norm()
    print(f"{ratio:.2f} times the error of transformers")
    assert ratio <= 1.5


@pytest.mark.gpu
def test_at_the_published_shape_a_request_has_the_same_bits_in_any_batch():
    flags = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True}
    flags |= {"json_model_override_args": {"num_hidden_layers": 4}, "enable_deterministic_inference": True}
    prompt = random_ids(1500)
    others = [prompt[: 1400 * (index % 2)] + random_ids(20 + index, seed=index + 1) for index in range(30)]

    def run(engine, others):
        sampling = greedy(60, temperature=0.8, sampling_seed=1)
        meta = engine.generate(None, sampling, [*others, prompt], **SCORING)[-1]["meta_info"]
        return meta["output_token_logprobs"], meta["output_top_logprobs"], meta["cached_tokens"]

    with open_engine(PUBLISHED, **flags, chunked_prefill_size=1000, max_total_tokens=16384) as engine:
        *alone, _ = run(engine, [])
        assert run(engine, []) == (*alone, 1488)
        engine.flush_cache()
        assert run(engine, others) == (*alone, 1392)
