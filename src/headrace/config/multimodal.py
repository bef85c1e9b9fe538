"""Multimodal configs: finds the language model in a checkpoint that also has vision or audio encoders."""

from typing import Any

from headrace.config.model_info import info_for, model_info, model_tables, named_architecture
from headrace.errors import StartupError

OUTER_FIELDS = (
    "architectures", "auto_map", "model_type", "dtype", "torch_dtype", "eos_token_id", "pad_token_id", "projection_dim"
)  # fmt: skip


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Lifts the language model's settings to the top level, where a text-only model has them."""
    if not config.get("architectures") and (implied := info_for(config.get("model_type")).architecture):
        config = config | {"architectures": [implied]}
    if isinstance(older := config.get("text_config_dict"), dict):  # a legacy field, which overrides text_config
        config = config | {"text_config": older | {"model_type": model_info(config).text_config_dict_type}}
    if not isinstance(text := config.get("text_config") or config.get("language_config"), dict):
        return config
    outer = {name: value for name, value in config.items() if value is not None}
    kind = str(text.get("model_type") or "")
    flat = info_for(kind).nested_defaults | outer | text
    flat |= {name: outer[name] for name in OUTER_FIELDS if name in outer}
    if outer.get("tie_word_embeddings"):  # either level may be the one that says so
        flat["tie_word_embeddings"] = True
    return flat | {"text_model_type": kind}


def language_model_architecture(config: dict[str, Any]) -> str | None:
    """None unless the config's `ModelInfo` names a language model. The type of its `text_config` may name another."""
    info, text_type = model_info(config), config.get("text_model_type", "")
    if info.language_model is None:
        return None
    named = info_for(text_type).as_language_model
    if info.any_language_model and text_type and not named:  # its tensors may look like the usual one's
        known = [name for name in model_tables() if info_for(name).as_language_model]
        raise StartupError(
            f"This {named_architecture(config)} has a language model of the type {text_type}. Only these are "
            f"supported in it: {', '.join(known)}."
        )
    return named or info.language_model
