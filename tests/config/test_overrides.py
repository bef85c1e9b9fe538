"""`--json-model-override-args` changes what it names, and nothing else."""

import copy
import json

import pytest
import torch
import transformers

from headrace.config.hf_config import read_config, read_nested_config
from headrace.models.registry import family_config
from tests.models.test_families import assert_equals_transformers
from tests.support.tiny import SHAPE, edit_json, save_tiny

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
BASE = {"rope_theta": 300.0}
NEW, OLD = {"rope_parameters": YARN | BASE}, {"rope_scaling": YARN, **BASE}
ROPE_CHANGES = [
    *(
        (saved, change, meant)
        for saved in (NEW, OLD)
        for change, meant in [
            ({"rope_parameters": {"factor": 8.0}}, YARN | BASE | {"factor": 8.0}),
            ({"rope_scaling": {"factor": 8.0}}, YARN | BASE | {"factor": 8.0}),
            ({"rope_parameters": {"rope_theta": 50.0}}, YARN | {"rope_theta": 50.0}),
            ({"rope_theta": 50.0}, YARN | {"rope_theta": 50.0}),
            ({"rope_scaling": None}, BASE),
            ({"rope_scaling": {"type": "linear", "factor": 2.0}}, BASE | {"rope_type": "linear", "factor": 2.0}),
        ]
    ),
    ({"rope_parameters": BASE}, {"rope_parameters": YARN}, YARN | BASE),
    (BASE, {"rope_parameters": YARN}, YARN | BASE),
    ({"rope_parameters": YARN | BASE | {"beta_fast": 2.0}}, {"rope_parameters": {"beta_fast": None}}, YARN | BASE),
    (
        {"rope_scaling": LLAMA3, **BASE},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        BASE | {"rope_type": "yarn", "factor": 2.0},
    ),
]


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def frequencies(config):
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    return torch.cat([each[0, :, :6] for each in rotary(torch.zeros(1), torch.arange(100)[None])], dim=1)


@pytest.mark.parametrize("where", ["top", "text_config", "top, multimodal"])
@pytest.mark.parametrize(("saved", "change", "meant"), ROPE_CHANGES)
def test_one_rope_setting_changes_in_either_layout_for_us_and_for_transformers(tmp_path, saved, change, meant, where):
    config = SHAPE | saved | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    if where != "top":
        config = {"architectures": ["Idefics3ForConditionalGeneration"], "text_config": config}
    overrides = json.dumps({"text_config": change} if where == "text_config" else change)
    expected = frequencies(transformers.LlamaConfig(**SHAPE, rope_parameters=dict(meant)))

    ours = family_config(read_config(write_config(tmp_path, config), overrides)).rotary()
    torch.testing.assert_close(ours.rope_cache(100, torch.device("cpu")).angles, expected, rtol=0, atol=1e-4)
    nested = read_nested_config(tmp_path, overrides)
    assert frequencies(transformers.LlamaConfig.from_dict(nested.get("text_config", nested))).equal(expected)


@pytest.mark.parametrize("old_layout", [False, True])
@pytest.mark.parametrize(
    "change", [{"rope_scaling": {"factor": 2.0}}, {"rope_parameters": {"full_attention": {"factor": 2.0}}}]
)
def test_a_change_to_the_global_layers_leaves_the_windowed_ones(tmp_path, change, old_layout):
    scaled, local = {"rope_type": "linear", "factor": 8.0}, {"rope_type": "default", "rope_theta": 70.0}
    saved = {"rope_parameters": {"full_attention": scaled | BASE, "sliding_attention": local}}
    if old_layout:
        saved = {"rope_scaling": scaled, "rope_local_base_freq": 70.0, **BASE}
    write_config(tmp_path, SHAPE | saved | {"architectures": ["Gemma3ForCausalLM"]})

    ours = family_config(read_config(tmp_path, json.dumps(change)))
    ropes = [ours.global_rotary().rope, ours.local_rotary().rope]
    assert [(each.rope_theta, each.factor) for each in ropes] == [(300, 2), (70, 1)]
    theirs = transformers.Gemma3TextConfig.from_dict(read_nested_config(tmp_path, json.dumps(change)))
    assert theirs.rope_parameters == {"full_attention": scaled | BASE | {"factor": 2.0}, "sliding_attention": local}


def test_any_nested_object_is_merged_and_a_null_stays(tmp_path):
    vision = {"patch_size": 14, "image_size": 224}
    write_config(tmp_path, {"eos_token_id": 1, "vision_config": vision, "text_config": {"sliding_window": 9, "a": 1}})
    changes = {"vision_config": {"image_size": 448}, "text_config": {"sliding_window": None, "eos_token_id": 2}}
    nested, flat = (read(tmp_path, json.dumps(changes)) for read in (read_nested_config, read_config))
    assert nested["vision_config"] == flat["vision_config"] == {"patch_size": 14, "image_size": 448}
    assert nested["text_config"] == {"sliding_window": None, "a": 1, "eos_token_id": 2}
    assert (flat["sliding_window"], flat["a"], flat["eos_token_id"]) == (None, 1, 2)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_a_change_written_for_text_config_reaches_a_model_that_was_saved_without_one(tmp_path, model_impl):
    model = save_tiny(tmp_path, **copy.deepcopy(NEW))
    edit_json(tmp_path / "config.json", ["rope_parameters"], **BASE, rope_scaling=YARN | {"factor": 2.0})
    change = {"text_config": {"rope_parameters": {"factor": 4.0}}}
    assert_equals_transformers(tmp_path, model, json_model_override_args=change, model_impl=model_impl)


def test_a_change_counts_though_the_config_has_another_name_for_that_field(tmp_path):
    saved = {"architectures": ["CohereForCausalLM"], "layer_norm_eps": 0.1, "dtype": "float16"}
    config = read_config(write_config(tmp_path, SHAPE | saved), '{"rms_norm_eps": 0.5, "torch_dtype": "bfloat16"}')
    assert (family_config(config).rms_norm_eps, config["dtype"]) == (0.5, "bfloat16")


def test_switching_the_scaling_off_keeps_the_axes_that_are_stored_with_it(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "mrope_section": [2, 3, 3]}
    (tmp_path / "config.json").write_text(json.dumps({"rope_scaling": scaling}))
    config = read_config(tmp_path, '{"rope_scaling": null}')
    assert config["rope_scaling"] == {"rope_type": "default", "mrope_section": [2, 3, 3]}
