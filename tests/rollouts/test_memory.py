import json
import sys
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace import RequestError
from headrace.ops import ReferenceOps
from headrace.ops.holdings import DeviceBlock
from tests.drafting import heads
from tests.media.families import CASES
from tests.rollouts.support import PROMPT, assert_done, assert_serves
from tests.support.adapters import save_adapter
from tests.support.engines import DEVICES, greedy, open_engine
from tests.support.recurrent import save_recurrent
from tests.support.tiny import random_ids
from tests.support.vision import ask, picture

QWEN = Path(__file__).parents[2] / "benchmarks/shapes/qwen3-0.6b"
MIB = 1 << 20


@pytest.fixture(params=[*DEVICES, "storages"])
def place(request, monkeypatch):
    """The last frees and allocates storages as on a GPU, but on the host."""
    if request.param != "storages":
        return {"device": request.param}
    monkeypatch.setattr("headrace.rollouts.memory.HostBlock", DeviceBlock)
    monkeypatch.setattr(ReferenceOps, "zeros", lambda _, shape, dtype: torch.zeros(shape, dtype=dtype))
    return {"kernels": "reference"}


def test_with_a_backup_the_answers_are_the_same_after_each_release(tmp_path, place):
    save_recurrent(tmp_path)
    prompts = [random_ids(20 + 9 * seed, seed) for seed in range(3)]
    with open_engine(tmp_path, enable_weights_cpu_backup=True, enable_memory_saver=True, **place) as engine:
        first = [reply["output_ids"] for reply in engine.generate(None, greedy(9), prompts)]
        for tags in (None, ["kv_cache"], ["weights"], ["cuda_graph"]):
            engine.release_memory_occupation(tags)
            engine.resume_memory_occupation(tags)
            replies = engine.generate(None, greedy(9), prompts)
            assert [reply["output_ids"] for reply in replies] == first
            assert not any(reply["meta_info"]["cached_tokens"] for reply in replies)


def test_a_trainer_resumes_the_weights_then_sends_them_and_then_resumes_the_cache(old, new, place):
    with open_engine(old[0], **place) as engine:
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


def test_a_tower_is_kept_for_a_trainer_that_sends_only_the_language_model(tmp_path, place):
    reference = CASES["qwen2_vl"](tmp_path)
    language = {name: each for name, each in reference.model.state_dict().items() if "visual" not in name}
    question = (f"{reference.marker}What is this?", [picture(70, 41)], reference.vocab)
    with open_engine(tmp_path, **place) as engine:
        first = ask(engine, *question)[1]
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert_done(engine.update_weights_from_tensor(language))
        torch.testing.assert_close(ask(engine, *question)[1], first, rtol=0, atol=1e-4)


def test_a_drafter_and_adapters_are_kept_too(tmp_path, place):
    drafting = heads.CASES["standalone"](tmp_path).flags | {"speculative_num_steps": 3}
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    save_adapter(model, tmp_path / "adapter")

    def answers():
        replies = engine.generate(None, greedy(30), [PROMPT, PROMPT], lora_path=[None, "tuned"])
        return [(reply["output_ids"], reply["meta_info"]["spec_accept_length"]) for reply in replies]

    with open_engine(tmp_path, lora_paths=[f"tuned={tmp_path / 'adapter'}"], **drafting, **place) as engine:
        plain, tuned = first = answers()
        assert plain[0] != tuned[0] and plain[1] > 1
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert_done(engine.update_weights_from_tensor(model.state_dict()))
        assert answers() == first


def test_a_resume_that_finds_too_little_memory_can_be_tried_again(old, place, monkeypatch):
    if place.get("device") == "cpu":
        pytest.skip("the host's pages are taken only as they are used")
    allocate, turns = DeviceBlock.allocate, iter(range(99))

    def failing(block):
        if next(turns) == 5:
            raise torch.OutOfMemoryError
        allocate(block)

    monkeypatch.setattr(DeviceBlock, "allocate", failing)
    with open_engine(old[0], enable_weights_cpu_backup=True, **place) as engine:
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


@pytest.mark.parametrize("backup", [False, True])
def test_a_resume_warns_only_if_it_leaves_the_weights_undefined(old, caplog, backup):
    with open_engine(old[0], enable_weights_cpu_backup=backup) as engine:
        engine.release_memory_occupation()
        engine.resume_memory_occupation(["kv_cache"])
        assert "undefined" not in caplog.text
        engine.resume_memory_occupation()
        engine.resume_memory_occupation()
        assert caplog.text.count("weights are undefined") == (0 if backup else 1)
