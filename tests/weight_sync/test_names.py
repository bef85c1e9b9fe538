"""Every family takes new weights under a checkpoint's names, and under those that transformers has in memory."""

import pytest
import torch
from safetensors.torch import load_file

from headrace.models import Checkpoint
from tests.models.test_families import VARIANTS
from tests.multimodal.families import CASES
from tests.support.engines import open_engine
from tests.support.recurrent import save_recurrent
from tests.support.tiny import save_tiny
from tests.support.vision import ask, picture
from tests.weight_sync.support import assert_done, assert_serves, release_and_resume, retrained, send_one_by_one

QUICK = {"llama-tied-biased", "gpt2", "mixtral", "gpt-oss", "deepseek-v3.2", "qwen2_vl", "mllama"}


def mostly_slow(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


def assert_takes_all_names(folder, model, **flags):
    with open_engine(folder, **flags) as engine:
        release_and_resume(engine)
        send_one_by_one(engine, (other := retrained(model)).state_dict())
        assert_serves(engine, other)
        release_and_resume(engine)
        send_one_by_one(engine, load_file(folder / "model.safetensors"))
        assert_serves(engine, model)


@pytest.mark.parametrize("variant", mostly_slow(VARIANTS))
def test_a_family_takes_its_tensors_one_at_a_time_under_either_names(tmp_path, variant):
    model_type, config = VARIANTS[variant]
    assert_takes_all_names(tmp_path, save_tiny(tmp_path, model_type, **config))


def test_recurrent_layers_do_too(tmp_path):
    assert_takes_all_names(tmp_path, save_recurrent(tmp_path))


def test_the_transformers_backend_does_too_though_it_stacks_the_experts(tmp_path):
    model_type, config = VARIANTS["mixtral"]
    model = save_tiny(tmp_path, model_type, **config | {"num_hidden_layers": 1})
    assert_takes_all_names(tmp_path, model, model_impl="transformers")


@pytest.mark.parametrize("family", mostly_slow(CASES))
def test_encoders_take_new_weights_and_what_was_encoded_is_forgotten(tmp_path, family):
    reference = CASES[family](tmp_path)
    text, images = f"{reference.marker}What is this?", [picture(70, 41)]
    stored = dict((checkpoint := Checkpoint(tmp_path)).read_whole(checkpoint.tensors, torch.device("cpu")))

    def answer():
        return ask(engine, text, images, reference.vocab)

    with open_engine(tmp_path) as engine:
        _, first = answer()
        for restore in (
            lambda: engine.update_weights_from_disk(tmp_path),
            lambda: engine.update_weights_from_tensor(stored),
        ):
            assert_done(engine.update_weights_from_tensor({name: each * 0.5 for name, each in stored.items()}))
            assert (answer()[1] - first).abs().max() > 0.1
            release_and_resume(engine)
            assert_done(restore())
            assert torch.equal(answer()[1], first)
        if type(getattr(reference, "model", None)).__name__ in engine.get_model_info()["architectures"]:
            reference.model = retrained(reference.model)
            send_one_by_one(engine, reference.model.state_dict())
            reply, logprobs = answer()
            torch.testing.assert_close(
                logprobs, reference.logprobs(text, images, reply["output_ids"])[1], atol=1e-3, rtol=0
            )


def test_without_encoders_their_tensors_are_skipped_but_not_those_under_a_wrappers_prefix(tmp_path):
    tensors = CASES["qwen2_vl"](tmp_path).model.state_dict()
    with open_engine(tmp_path, enable_multimodal=False) as engine:
        assert_done(engine.update_weights_from_tensor(tensors))
        done, message = engine.update_weights_from_tensor({f"module.{name}": each for name, each in tensors.items()})
        assert not done and "module.lm_head.weight" in message
