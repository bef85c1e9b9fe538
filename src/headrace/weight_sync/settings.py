"""Checks that a weight update's config does not contradict the config that is being served."""

import re
from typing import Any

from headrace.errors import StartupError

# Settings that change in passing when a trainer saves. Whether a head is tied shows in the tensors.
INCIDENTAL = re.compile(
    r".*(_token_id|suppress_tokens|dtype|_version|_name_or_path|dropout|_pdrop|_coef|_logits)"
    r"|use_cache|type|text_model_type|tie_.*|architectures"
)
ENCODER_PREFIXES = ("vision_config", "audio_config")


def check_same_model(old_config: dict[str, Any], new_config: dict[str, Any]) -> None:
    """A setting that only one has is taken for a default, which some releases of transformers write and some omit."""
    old, new = _settings(old_config), _settings(new_config)
    for name, value in old.items():
        if new.get(name, value) != value:
            raise StartupError(f"Only weights can be updated, but {name} is {new[name]} there, and {value} here.")


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """In a form that two releases of transformers would write alike."""
    settings = _plain(config | _rope(config))
    if "sliding_window" in config:
        slides = config.get("use_sliding_window", True)
        settings["sliding_window"] = (config["sliding_window"] or None) if slides else None
    for prefix in ENCODER_PREFIXES:
        own = _plain(config.get(prefix) or {})
        settings |= {f"{prefix}.{name}": value for name, value in own.items() if name != "model_type"}
    return settings


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in config.items()
        if isinstance(value, str | int | float | list) and not INCIDENTAL.fullmatch(name)
    }


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """The older layout has no `rope_scaling` at all where the newer one says "default"."""
    rope: dict[str, Any] = {}
    for name in ("rope_parameters", "rope_scaling"):
        if isinstance(given := config.get(name), dict):
            own = given.get("full_attention") or given
            rope |= own | {"rope_type": own.get("rope_type") or own.get("type")}
    if "long_factor" in rope:  # Phi-3's configs have called it "su" and "yarn"
        rope["rope_type"] = "longrope"
    if rope.get("rope_type") in (None, "mrope"):
        rope["rope_type"] = "default"
    return rope
