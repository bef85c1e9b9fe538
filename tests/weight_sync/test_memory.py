"""Releasing and resuming the memory of the weights and the KV cache."""

import json
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from headrace import RequestError
from headrace.ops import Ops, ReferenceOps
from headrace.ops.allocations import DeviceBlock
from tests.multimodal.families import CASES
from tests.speculative import heads
from tests.support.engines import DEVICES, greedy, open_engine
from tests.support.lora import save_adapter
from tests.support.moe import SPARSE
from tests.support.recurrent import save_recurrent
from tests.support.tiny import random_ids, save_tiny
from tests.support.vision import ask, picture
from tests.weight_sync.support import PROMPT, assert_done, assert_lacks, assert_serves, release_and_resume, retrained

QWEN = Path(__file__).parents[2] / "benchmarks/shapes/qwen3-0.6b"
MIB = 1 << 20


@pytest.fixture(params=[*DEVICES, "storages"])
def backend(request, monkeypatch):
    """The last frees and allocates storages as on a GPU, but on the host."""
    if request.param != "storages":
        return {"device": request.param}
    monkeypatch.setattr("headrace.weight_sync.memory_saver.HostBlock", DeviceBlock)
    monkeypatch.setattr(ReferenceOps, "zeros", lambda _, shape, dtype: torch.zeros(shape, dtype=dtype))
    return {"kernels": "reference"}


def test_with_a_backup_the_answers_are_the_same_after_each_release(tmp_path, backend):
    save_recurrent(tmp_path)
    prompts = [random_ids(20 + 9 * seed, seed) for seed in range(3)]
    with open_engine(tmp_path, enable_weights_cpu_backup=True, enable_memory_saver=True, **backend) as engine:
        first = [reply["output_ids"] for reply in engine.generate(None, greedy(9), prompts)]
        for tags in (None, ["kv_cache"], ["weights"], ["cuda_graph"]):
            engine.release_memory_occupation(tags)
            engine.resume_memory_occupation(tags)
            replies = engine.generate(None, greedy(9), prompts)
            assert [reply["output_ids"] for reply in replies] == first
            assert not any(reply["meta_info"]["cached_tokens"] for reply in replies)


def test_a_trainer_resumes_the_weights_then_sends_them_and_then_resumes_the_cache(old, new, backend):
    with open_engine(old[0], **backend) as engine:
        assert_serves(engine, old[1])
        engine.release_memory_occupation()
        engine.release_memory_occupation()
        done, message = engine.update_weights_from_tensor(new[1].state_dict())
        assert not done and "released" in message
        engine.resume_memory_occupation(["weights"])
        assert_done(engine.update_weights_from_tensor(new[1].state_dict()))
        with pytest.raises(RequestError, match="resume_memory_occupation"):
            engine.generate(input_ids=PROMPT)
        engine.resume_memory_occupation(["kv_cache"])
        assert_serves(engine, new[1])


def test_an_encoder_is_kept_for_a_trainer_that_sends_only_the_language_model(tmp_path, backend):
    reference = CASES["qwen2_vl"](tmp_path)
    language = {name: each for name, each in reference.model.state_dict().items() if "visual" not in name}
    question = (f"{reference.marker}What is this?", [picture(70, 41)], reference.vocab)
    with open_engine(tmp_path, **backend) as engine:
        first = ask(engine, *question)[1]
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert_done(engine.update_weights_from_tensor(language))
        torch.testing.assert_close(ask(engine, *question)[1], first, rtol=0, atol=1e-4)


def test_a_drafter_and_loras_are_kept_too(tmp_path, backend):
    drafting = heads.CASES["standalone"](tmp_path).flags | {"speculative_num_steps": 3}
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    save_adapter(model, tmp_path / "adapter")

    def answers():
        replies = engine.generate(None, greedy(30), [PROMPT, PROMPT], lora_path=[None, "tuned"])
        return [(reply["output_ids"], reply["meta_info"]["spec_accept_length"]) for reply in replies]

    with open_engine(tmp_path, lora_paths=[f"tuned={tmp_path / 'adapter'}"], **drafting, **backend) as engine:
        plain, tuned = first = answers()
        assert plain[0] != tuned[0] and plain[1] > 1
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert_lacks(engine, lora_path="tuned")
        assert_done(engine.update_weights_from_tensor(model.state_dict()))
        assert answers() == first


def test_a_resume_that_finds_too_little_memory_can_be_tried_again(old, backend, monkeypatch):
    if backend.get("device") == "cpu":
        pytest.skip("the host's pages are taken only as they are used")
    allocate, calls = DeviceBlock.allocate, iter(range(99))

    def failing(block):
        if next(calls) == 5:
            raise torch.OutOfMemoryError
        allocate(block)

    monkeypatch.setattr(DeviceBlock, "allocate", failing)
    with open_engine(old[0], enable_weights_cpu_backup=True, **backend) as engine:
        engine.release_memory_occupation()
        with pytest.raises(RequestError, match="too little memory"):
            engine.resume_memory_occupation()
        engine.resume_memory_occupation()
        assert_serves(engine, old[1])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take pages back only when they need them")
def test_each_tag_gives_its_memory_back_on_a_cpu():
    config = {"num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 8192, "vocab_size": 1000}
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "json_model_override_args": json.dumps(config)}
    # In float32, a layer has 6 MiB for its MLP and 1.5 MiB for attention, and 8 KiB for each token.
    sizes = {"kv_cache": 8 * 1024 * 8 * 1024, "weights": 8 * 7.5 * MIB}
    with open_engine(QWEN, **flags) as engine:
        engine.generate(None, greedy(1), [random_ids(128, seed) for seed in range(8)])
        for tag, size in sizes.items():
            before = psutil.Process().memory_info().rss
            engine.release_memory_occupation([tag])
            assert before - psutil.Process().memory_info().rss > 0.95 * size


@pytest.mark.gpu
def test_a_gpu_gets_its_memory_back_and_graphs_are_captured_once_more(old, monkeypatch):
    flags = {"device": "cuda", "max_total_tokens": 4_000_000, "enable_weights_cpu_backup": True}
    with open_engine(old[0], **flags) as engine:
        expected = engine.generate(None, greedy(9), PROMPT)["output_ids"]
        before = torch.cuda.memory_reserved()
        engine.release_memory_occupation()
        assert before - torch.cuda.memory_reserved() > 2 << 30
        engine.resume_memory_occupation()
        assert engine.generate(None, greedy(9), PROMPT)["output_ids"] == expected
        engine.flush_cache()
        monkeypatch.setattr("headrace.models.decoder.Decoder.forward", None)
        assert engine.generate(None, greedy(9), PROMPT)["output_ids"] == expected


@pytest.mark.parametrize("last", ["model.layers.1.self_attn.k_proj.weight", "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_after_a_release_requests_are_refused_until_every_weight_has_been_sent(old, new, model_impl, last):
    tensors = new[1].state_dict()
    with open_engine(old[0], model_impl=model_impl) as engine:
        release_and_resume(engine)
        assert_lacks(engine)
        assert not engine.update_weights_from_tensor(tensors | {last: torch.ones(3)})[0]
        assert_lacks(engine)
        assert_done(engine.update_weights_from_tensor({name: tensors[name] for name in tensors if name != last}))
        assert_lacks(engine, last)
        assert_done(engine.update_weights_from_tensor({last: tensors[last]}))
        assert_serves(engine, new[1])


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_a_tied_pair_needs_sending_under_only_one_of_its_names(tmp_path, model_impl):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    with open_engine(tmp_path, model_impl=model_impl) as engine:
        for left_out in ("lm_head.weight", "model.embed_tokens.weight"):
            release_and_resume(engine)
            tensors = {name: each for name, each in model.state_dict().items() if name != left_out}
            assert_done(engine.update_weights_from_tensor(tensors))
            assert_serves(engine, model)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_a_stack_of_experts_is_undefined_until_each_has_been_sent(tmp_path, model_impl):
    model_type, config = SPARSE["mixtral"]
    model = save_tiny(tmp_path, model_type, **config | {"num_hidden_layers": 1})
    stored = load_file(tmp_path / "model.safetensors")
    last = stored.pop(name := next(name for name in stored if "experts.1.w2" in name))
    with open_engine(tmp_path, model_impl=model_impl) as engine:
        release_and_resume(engine)
        assert_done(engine.update_weights_from_tensor(stored))
        assert_lacks(engine, "experts")
        assert_done(engine.update_weights_from_tensor({name: last}))
        assert_serves(engine, model)


def test_a_release_of_the_cache_alone_asks_for_no_weights(old):
    with open_engine(old[0]) as engine:
        engine.release_memory_occupation(["kv_cache", "cuda_graph"])
        engine.resume_memory_occupation()
        assert_serves(engine, old[1])


def test_a_release_drops_the_graphs_whatever_its_tags(old, monkeypatch):
    """On a GPU, a graph that was kept would replay on the addresses of freed memory."""
    drops = []
    monkeypatch.setattr(Ops, "drop_graphs", lambda ops: drops.append(ops))
    with open_engine(old[0], enable_weights_cpu_backup=True) as engine:
        for tag in ("kv_cache", "weights", "cuda_graph"):
            drops.clear()
            engine.release_memory_occupation([tag])
            assert drops, tag
            engine.resume_memory_occupation([tag])


def test_an_mtp_layer_that_the_trainer_leaves_out_is_not_waited_for_and_changes_no_answer(tmp_path):
    drafting = heads.CASES["qwen3-next"](tmp_path).flags | {"speculative_num_steps": 3}
    model = retrained(AutoModelForCausalLM.from_pretrained(tmp_path))
    with open_engine(tmp_path, **drafting) as engine:
        release_and_resume(engine)
        assert_done(engine.update_weights_from_tensor(model.named_parameters()))
        assert_serves(engine, model)
