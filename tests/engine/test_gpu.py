"""Engine tests that need a GPU: no syncs, CUDA graphs, bf16 error and determinism."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from headrace.runner import ModelRunner
from tests.speculative.heads import CASES
from tests.support.engines import full_logprobs, greedy, open_engine
from tests.support.tiny import random_ids, reference_logprobs

pytestmark = pytest.mark.gpu
SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("drafter", ["ngram", "eagle3", "deepseek-v3"])
def test_a_step_never_waits_for_the_device(tiny_llama, tmp_path, monkeypatch, drafter):
    folder, flags = tiny_llama, {"speculative_algorithm": "NGRAM"}
    if drafter in CASES:
        folder, flags = tmp_path, CASES[drafter](tmp_path).flags

    def forbidding_syncs(method):
        def wrapped(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return wrapped

    monkeypatch.setattr(ModelRunner, "forward", forbidding_syncs(ModelRunner.forward))
    monkeypatch.setattr(ModelRunner, "sample", forbidding_syncs(ModelRunner.sample))
    everything = {
        "top_p": 0.9,
        "regex": "[ab]{10}c{10}[ab]{10}",
        "presence_penalty": 1,
        "min_new_tokens": 2,
        "logit_bias": {97: 1},
    }
    scoring = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [1]}
    everything["custom_params"] = {"ngram_size": 30, "token_ids": [1]}
    scoring |= {"return_hidden_states": True, "custom_logit_processor": [["no_repeat_ngram", "banned_tokens"], None]}
    with open_engine(folder, device="cuda", **flags) as engine:
        replies = engine.generate(["ab" * 200, "a"], [everything, greedy(30)], **scoring)
    assert [len(reply["output_ids"]) for reply in replies] == [31, 30]


def test_steps_replay_graphs_and_run_no_python_model_code(tiny_llama, monkeypatch):
    with open_engine(tiny_llama, device="cuda") as engine:
        monkeypatch.setattr("headrace.models.decoder.Decoder.forward", None)
        assert len(engine.generate(["a" * 300, "b", "c"], greedy(20))[0]["output_ids"]) == 20


def test_a_small_models_longest_step_is_a_graph_with_the_tokens_of_eager_steps(tiny_llama, monkeypatch):
    flags = {"device": "cuda", "chunked_prefill_size": 6144, "max_running_requests": 32, "max_total_tokens": 8192}
    prompts = [random_ids(200, seed) for seed in range(25)]
    with open_engine(tiny_llama, disable_cuda_graph=True, **flags) as engine:
        expected = [reply["output_ids"] for reply in engine.generate(None, greedy(3), prompts)]
    with open_engine(tiny_llama, **flags) as engine:
        monkeypatch.setattr("headrace.models.decoder.Decoder.forward", None)
        assert [reply["output_ids"] for reply in engine.generate(None, greedy(3), prompts)] == expected


def test_shutdown_gives_the_gpus_memory_back(tiny_llama):
    before = torch.cuda.memory_reserved()
    with open_engine(tiny_llama, device="cuda", max_total_tokens=4_000_000):
        assert torch.cuda.memory_reserved() - before > 2 << 30
    assert torch.cuda.memory_reserved() - before < 128 << 20  # cuBLAS keeps its workspaces


@pytest.mark.parametrize(("shape", "layers"), [("qwen3-0.6b", 28), ("llama-3.1-8b", 8)])
def test_the_bf16_error_at_real_widths_is_at_most_one_and_a_half_times_that_of_transformers(tmp_path, shape, layers):
    config = json.loads((SHAPES / shape / "config.json").read_text()) | {
        "num_hidden_layers": layers,
        "vocab_size": 1000,
    }
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).bfloat16().save_pretrained(tmp_path)
    with open_engine(tmp_path, device="cuda", dtype="bfloat16", skip_tokenizer_init=True) as engine:
        tokens, ours = full_logprobs(engine, random_ids(700), 100, vocab=1000)
    exact, theirs = (
        reference_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).cuda(), tokens[:-1])
        for dtype in (torch.float32, torch.bfloat16)
    )
    for name, part in {"prefill": slice(700), "decode": slice(700, None)}.items():
        ratio = (ours - exact)[part].norm() / (theirs - exact)[part].norm()
        print(f"{shape} {name}: {ratio:.2f} times the error of transformers")
        assert ratio <= 1.5


@pytest.mark.parametrize("shape", ["qwen3-0.6b", "llama-3.1-8b"])
def test_deterministic_mode_gives_a_request_the_same_bits_in_any_batch(shape):
    flags = {
        "device": "cuda",
        "dtype": "bfloat16",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "json_model_override_args": json.dumps({"num_hidden_layers": 3}),
        "enable_deterministic_inference": True,
        "max_running_requests": 256,
        "max_total_tokens": 100_000,
        "chunked_prefill_size": 8192,
    }
    prompt = random_ids(1500)
    others = [prompt[: 1400 * (index % 2)] + random_ids(20 + index, seed=index + 1) for index in range(255)]

    def run(engine, others, priority=None):
        sampling = {"max_new_tokens": 200, "temperature": 0.8, "top_p": 0.9, "sampling_seed": 1, "ignore_eos": True}
        scoring = {"return_logprob": True, "top_logprobs_num": 3}
        meta = engine.generate(None, sampling, [*others, prompt], priority=priority, **scoring)[-1]["meta_info"]
        return (meta["output_token_logprobs"], meta["output_top_logprobs"]), meta

    with open_engine(SHAPES / shape, **flags) as engine:
        alone, _ = run(engine, [])
        after_a_hit, meta = run(engine, [])
        assert after_a_hit == alone and meta["cached_tokens"] > 1400
        engine.flush_cache()
        assert run(engine, others)[0] == alone
    with open_engine(SHAPES / shape, **flags | {"max_total_tokens": 2560, "chunked_prefill_size": 100}) as engine:
        chunked_and_preempted, meta = run(engine, [random_ids(200, seed=seed) for seed in (1, 2, 3)])
        assert chunked_and_preempted == alone and meta["num_retractions"] > 0


def test_rows_that_share_a_prefix_get_the_logprobs_of_transformers(tiny_llama, monkeypatch):
    groups = []
    forward = ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda self, step: (groups.append(len(step.shared)), forward(self, step))
    )
    prompts = [random_ids(400, seed=index % 2) + random_ids(1 + index, seed=index + 2) for index in range(30)]
    with open_engine(tiny_llama, device="cuda") as engine:
        replies = engine.generate(None, greedy(20), prompts, return_logprob=True)
    assert max(groups) == 2
    reference = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    for prompt, reply in zip(prompts, replies, strict=True):
        logprobs, token_ids, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        expected = reference_logprobs(reference, prompt + list(token_ids[:-1]))[len(prompt) - 1 :]
        assert logprobs == pytest.approx(expected[range(20), token_ids].tolist(), abs=1e-3)


@pytest.mark.parametrize("flags", [{}, {"enable_deterministic_inference": True}, {"disable_cuda_graph": True}], ids=str)
def test_no_kernel_is_compiled_after_start_up(tiny_llama, monkeypatch, flags):
    from triton import knobs

    with open_engine(tiny_llama, device="cuda", dtype="float16", chunked_prefill_size=4096, **flags) as engine:
        compiled = []
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        for rows in (1, 2, 3, 5, 17, 32):
            sampling = [greedy(3), {"top_k": 2, "regex": "a{3}", "presence_penalty": 1}] * rows
            prompts = [random_ids(1 + (rows > 2) * 7 * rows, seed=rows + index) for index in range(rows)]
            engine.generate(None, sampling[:rows], prompts, return_logprob=True, logprob_start_len=0)
    assert not compiled
