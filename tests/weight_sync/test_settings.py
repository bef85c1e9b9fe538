"""A weight update may bring new weights, but not another model's config."""

import json

import pytest
import transformers

from headrace import StartupError
from headrace.config.hf_config import read_config
from headrace.weight_sync.settings import check_same_model

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ({"rope_scaling": None}, {"rope_scaling": YARN}, "rope_type"),
        ({"rope_scaling": YARN}, {}, "rope_type"),
        ({"rope_scaling": {"long_factor": [1.0]}}, {"rope_parameters": {"long_factor": [2.0]}}, "long_factor"),
        ({"layer_types": ["full_attention"]}, {"layer_types": ["sliding_attention"]}, "layer_types"),
        ({"sliding_window": None}, {"sliding_window": 4096}, "sliding_window"),
        ({"vision_config": {"num_heads": 2}}, {"vision_config": {"num_heads": 4}}, "vision_config.num_heads"),
    ],
)
def test_a_config_that_would_compute_otherwise_is_refused(old, new, name):
    with pytest.raises(StartupError, match=f"but {name} is"):
        check_same_model(old, new)


@pytest.mark.parametrize(
    "published",
    [
        {"model_type": "qwen2", "sliding_window": 32768, "use_sliding_window": False, "rope_theta": 1e6},
        {"model_type": "qwen3", "rope_scaling": YARN, "sliding_window": None, "eos_token_id": [1, 2]},
        {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window": 512},
        {
            "model_type": "qwen2_5_vl",
            "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
            "sliding_window": 32768,
            "use_sliding_window": False,
            "vision_config": {"depth": 2, "model_type": "qwen2_5_vl"},
        },
    ],
    ids=lambda config: config["model_type"],
)
def test_a_config_that_transformers_has_saved_anew_is_the_same(published, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(published))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    old, new = read_config(tmp_path), read_config(tmp_path / "saved")
    assert old != new
    check_same_model(old, new)
    check_same_model(new, old)
