"""Merges `--json-model-override-args` into a config."""

from typing import Any

from headrace.config.multimodal import OUTER_FIELDS, flatten

Config = dict[str, Any]

TEXT_CONFIGS = ("text_config_dict", "text_config", "language_config")  # the first one present is used
ROPE_OBJECTS = ("rope_parameters", "rope_scaling")
ROPE_TYPE_FIELDS = ("rope_type", "type")
ROPE_BASE_FIELDS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")  # kept by any scaling
ROPE_TOP_FIELDS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")  # top level or nested
OVERRIDDEN = "_overridden"  # lists the fields that were changed, since a config may have other names for them
GLOBAL_LAYERS = "full_attention"  # settings that name no layer type are for these


def override_flat(config: Config, changes: Config) -> Config:
    """The result has the language model's settings at the top."""
    text, rest = _split_text(changes)
    flat = flatten(override_nested(config, changes))
    # `flatten` prefers the outer level for some fields, but a change counts at either level.
    text = {name: value for name, value in text.items() if name not in ("architectures", "model_type")}
    flat = merge(merge(flat, text), rest)
    return flat | {OVERRIDDEN: sorted(text | rest)} if changes else flat


def override_nested(config: Config, changes: Config) -> Config:
    """In a multimodal config, a top-level change also reaches the language model, unless only the top has the field."""
    text, rest = _split_text(changes)
    key = next((name for name in TEXT_CONFIGS if isinstance(config.get(name), dict)), None)
    if key is None:
        return merge(merge(config, text), rest)
    outer_only = {*OUTER_FIELDS, *(config.keys() - config[key].keys())} - set(ROPE_OBJECTS)
    inner = {name: value for name, value in rest.items() if name not in outer_only}
    outer = {name: value for name, value in rest.items() if name not in ROPE_OBJECTS}
    return merge(config | {key: merge(merge(config[key], text), inner)}, outer)


def merge(config: Config, changes: Config) -> Config:
    """Objects merge key by key. A null stays, since an absent field would mean the family's default."""
    merged = dict(config)
    for name, value in changes.items():
        if name in ROPE_OBJECTS and isinstance(value, dict | None):
            continue
        if isinstance(value, dict) and isinstance(config.get(name), dict):
            value = merge(config[name], value)
        merged[name] = value
    if "torch_dtype" in changes and "dtype" in config:  # its newer name, which counts first
        merged["dtype"] = changes.get("dtype", changes["torch_dtype"])
    _change_rope(merged, changes)
    return merged


def _split_text(changes: Config) -> tuple[Config, Config]:
    """Splits changes into those inside the language model's config, by any of its names, and the rest."""
    text: Config = {}
    rest: Config = {}
    for name, value in changes.items():
        if name in TEXT_CONFIGS and isinstance(value, dict):
            text |= value
        else:
            rest[name] = value
    return text, rest


def _change_rope(config: Config, changes: Config) -> None:
    """A change may be written in either of transformers' two layouts, whichever the config has."""
    if changes.get("rope_parameters", {}) is None:
        config["rope_parameters"] = None
    if changes.get("rope_scaling", {}) is None:
        saved = config.get("rope_scaling") or {}
        base = {field: saved[field] for field in ROPE_BASE_FIELDS if field in saved}
        config["rope_scaling"] = base | {"rope_type": "default"} if base else None
        if config.get("rope_parameters"):
            _merge_rope(config, "rope_parameters", {"rope_type": "default"})
    for name in ROPE_OBJECTS:
        if isinstance(config.get(name), dict):
            held = _global_settings(config[name])
            if moved := {field: changes[field] for field in ROPE_TOP_FIELDS if field in changes and field in held}:
                _merge_rope(config, name, moved)
    for name in ROPE_OBJECTS:
        if isinstance(change := changes.get(name), dict):
            in_force = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
            _merge_rope(config, in_force if isinstance(config.get(in_force), dict) else name, change)
            config |= {field: change[field] for field in ROPE_TOP_FIELDS if change.get(field) and field in config}


def _merge_rope(config: Config, name: str, change: Config) -> None:
    saved = config.get(name) or {}
    if not (_by_layer_type(saved) or _by_layer_type(change)):
        config[name] = _merge_scaling(saved, change)
    elif not _by_layer_type(change) and GLOBAL_LAYERS not in saved:  # only the family knows which layers it scales
        config["rope_scaling"] = _merge_scaling(_scaled_settings(saved), change)
    else:
        saved = saved if _by_layer_type(saved) or not saved else {GLOBAL_LAYERS: saved}
        change = change if _by_layer_type(change) else {GLOBAL_LAYERS: change}
        changed = {kind: each and _merge_scaling(saved.get(kind) or {}, each) for kind, each in change.items()}
        config |= {name: None, "rope_parameters": saved | changed}


def _merge_scaling(saved: Config, change: Config) -> Config:
    """A change of RoPE type drops the old type's parameters."""
    kind = _rope_type(change)
    if kind is not None and kind != _rope_type(saved):
        saved = {name: value for name, value in saved.items() if name in ROPE_BASE_FIELDS}
    return {name: value for name, value in (saved | change).items() if value is not None}


def _rope_type(settings: Config) -> Any:
    return next((settings[name] for name in ROPE_TYPE_FIELDS if name in settings), None)


def _by_layer_type(settings: Config) -> bool:
    return any(isinstance(value, dict) for value in settings.values())


def _global_settings(settings: Config) -> Config:
    return settings.get(GLOBAL_LAYERS) or settings


def _scaled_settings(by_layer_type: Config) -> Config:
    scaled = (each for each in by_layer_type.values() if isinstance(each, dict) and "factor" in each)
    return next(scaled, {})
