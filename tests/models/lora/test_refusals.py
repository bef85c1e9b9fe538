"""A LoRA adapter that cannot be served as PEFT would run it is refused at load, and the engine keeps serving."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import RequestError, StartupError
from tests.support.engines import greedy, open_engine
from tests.support.lora import PROJECTIONS, save_adapter
from tests.support.tiny import edit_json, random_model, save_tiny

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def engine(loras):
    flags = {"max_lora_rank": 8, "lora_target_modules": ["qkv_proj", *PROJECTIONS[3:], "embed_tokens"]}
    with open_engine(loras.folder, lora_paths=loras.paths("a"), max_loras_per_batch=2, **flags) as engine:
        yield engine


def assert_refused(engine, folder, message, name="new", pinned=False):
    success, error, loaded = engine.load_lora_adapter(name, folder, pinned)
    assert not success and message in error and list(loaded) == ["a"]
    assert len(engine.generate("one", greedy(2), lora_path="a")["output_ids"]) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["norm"]}, "sets modules_to_save"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"bias": "all"}, "$.bias"),
        ({"trainable_token_indices": [3]}, "sets trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "may change the base model"),
        ({"r": 9}, "--max-lora-rank is 8"),
        ({"target_modules": ["lm_head"]}, "--lora-target-modules must include lm_head"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_served_is_named(engine, loras, tmp_path, settings, message):
    save_adapter(loras.model, tmp_path, **settings)
    assert_refused(engine, tmp_path, message)


@pytest.mark.parametrize(
    ("config", "message"),
    [({"num_hidden_layers": 4}, "this model does not have"), ({"intermediate_size": 90}, "but the model's is")],
)
def test_an_adapter_of_another_model_is_refused(engine, tmp_path, config, message):
    save_adapter(random_model(**config), tmp_path)
    assert_refused(engine, tmp_path, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (dict.clear, "match nothing"),
        (lambda tensors: tensors.pop(f"{QUERY}.lora_B.weight"), "only one of lora_A and lora_B"),
        (lambda tensors: tensors[f"{QUERY}.lora_A.weight"].fill_(torch.nan), "not finite"),
        (lambda tensors: tensors.update({f"{QUERY}.weight": torch.ones(72, 72)}), "not a LoRA weight"),
        (lambda tensors: tensors.update({"base_model.model.lm_head.weight": torch.ones(270, 72)}), "other values"),
    ],
)
def test_tensors_that_are_missing_or_would_be_ignored_are_refused(engine, loras, tmp_path, edit, message):
    shutil.copy(loras.folder / "a/adapter_config.json", tmp_path)
    edit(tensors := load_file(loras.folder / "a/adapter_model.safetensors"))
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert_refused(engine, tmp_path, message)


def test_wrong_files_are_refused(engine, loras, tmp_path):
    assert_refused(engine, tmp_path / "absent", "There is no folder")
    assert_refused(engine, tmp_path, "has no adapter_config.json")
    shutil.copytree(loras.folder / "a", tmp_path, dirs_exist_ok=True)
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    assert_refused(engine, weights, "Name the folder")
    edit_json(config, r=4)
    assert_refused(engine, tmp_path, "the rank 4, but lora_A and lora_B are")
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(engine, tmp_path, "damaged or incomplete")
    edit_json(config, peft_type="IA3")
    assert_refused(engine, tmp_path, "IA3")


def test_a_name_is_taken_once_and_one_lora_slot_stays_unpinned(engine, loras):
    assert_refused(engine, loras.folder / "b", "has that name already", name="a")
    assert engine.load_lora_adapter("first", loras.folder / "b", pinned=True).success
    assert "--max-device-loras" in engine.load_lora_adapter("second", loras.folder / "c", pinned=True).error_message
    assert engine.unload_lora_adapter("first").success and not engine.unload_lora_adapter("first").success


def test_an_adapter_cannot_have_the_base_models_name(engine, loras):
    assert_refused(engine, loras.folder / "b", "base model is served under that name", name=str(loras.folder))
    with pytest.raises(StartupError, match="base model is served under that name"):
        open_engine(loras.folder, lora_paths=loras.paths("a"), served_model_name="a")


def test_a_router_takes_no_adapter(tmp_path):
    model = save_tiny(tmp_path, "mixtral", num_local_experts=3)
    save_adapter(model, tmp_path / "a", target_modules=["q_proj"], target_parameters=["gate.weight"])
    with pytest.raises(StartupError, match=r"mlp\.gate\.weight, which cannot take an adapter"):
        open_engine(tmp_path, lora_paths={"a": tmp_path / "a"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_target_modules": ["query"]}, "names query, but this model has only down_proj"),
        ({"model_impl": "transformers"}, "needs a native model family"),
        ({"lora_paths": ["a="]}, "--lora-paths cannot have"),
        ({"lora_paths": ['{"lora_name": "a", "lora_path": "/absent", "pined": true}']}, "pined"),
    ],
)
def test_flags_that_cannot_be_honoured_stop_the_start(loras, flags, message):
    with pytest.raises(StartupError, match=message):
        open_engine(loras.folder, enable_lora=True, **flags)


def test_an_engine_without_lora_says_how_to_enable_it(loras):
    with open_engine(loras.folder) as engine:
        assert "--enable-lora" in engine.load_lora_adapter("a", loras.folder / "a").error_message
        with pytest.raises(RequestError, match="--enable-lora"):
            engine.generate("one", lora_path="a")
