"""`ModelInfo`: what is known about a model apart from its layers, read from the TOML files in `models/families/`.

It is data, so that the API server can have it without importing torch or any family.
"""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

FAMILIES = Path(__file__).parents[1] / "models" / "families"
CHAT_TEMPLATES = "chat_templates"  # the one table of a file that is no `ModelInfo`: Jinja sources, by name


class ScoreLayer(Struct, frozen=True, forbid_unknown_fields=True):
    """A layer of a classification head. The last gives the scores, and the others keep the hidden size."""

    name: str
    activation: str = "Identity"  # its class in torch.nn
    bias: bool = True


class Embedder(Struct, frozen=True, forbid_unknown_fields=True):
    """An embedding model whose settings are only in its publisher's code."""

    module: str  # what modules.json lists in place of sentence-transformers' Transformer
    max_length: int
    chat_template: str  # overrides the tokenizer's


class ModelInfo(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One TOML table, named for an architecture, a `model_type`, or the `AutoModel` class of an `auto_map`.

    A name that ends in * is a prefix. A model that needs none of this has no table.
    """

    # config.json
    architecture: str | None = None  # overrides the config's for an AutoModel class; fills it in for a model_type
    nested_defaults: dict[str, Any] = {}  # what a `text_config` of this model_type may leave out
    text_config_dict_type: str | None = None  # the model_type of a legacy `text_config_dict`, which names none
    bidirectional: bool = False  # for an AutoModel class: it is non-causal unless `is_causal` says otherwise

    # Images and audio
    modalities: tuple[Literal["image", "audio"], ...] = ()
    encoder: str | None = None  # "module.Class" in `models/families/`; by default `MultiModalEncoder` itself
    language_model: str | None = None  # its usual architecture, unless a family is registered under the outer one
    any_language_model: bool = False  # transformers builds whichever `text_config` names, so that must be a known one
    as_language_model: str | None = None  # the architecture that a `text_config` of this model_type stands for
    lora_folders: tuple[str, ...] = ()  # LoRAs that are a part of the model

    # Pooling
    generates: bool = False  # though it is named like a bare backbone
    encoder_only: bool = False
    dual_encoder: bool = False  # texts and images are projected into one space
    embedder: Embedder | None = None
    score_head: tuple[ScoreLayer, ...] = (ScoreLayer("score", bias=False),)

    chat_template: str | None = None  # the name of the one to use where a checkpoint has none
    overflows_float16: bool = False  # so `--dtype auto` is bfloat16, whatever the config names
    longrope_recomputes: bool = False  # transformers' `generate` drops its cache at the original length

    @property
    def is_multimodal(self) -> bool:
        return bool(self.modalities)


def model_info(config: dict[str, Any]) -> ModelInfo:
    return info_for(config.get("model_type"), named_architecture(config))


def info_for(*names: object) -> ModelInfo:
    """Merges the tables that match any of the names. An exact name overrides a prefix, and a later name an earlier."""
    fields: dict[str, Any] = {}
    for name in map(str, names):
        for pattern, table in model_tables().items():
            if pattern.endswith("*") and name.startswith(pattern[:-1]):
                fields |= table
        fields |= model_tables().get(name, {})
    return msgspec.convert(fields, ModelInfo)


def auto_model_info(auto_map: dict[str, Any] | None) -> ModelInfo:
    """Of the checkpoint's own `AutoModel` class, whose name may follow a repository's and "--"."""
    return info_for(str((auto_map or {}).get("AutoModel")).rpartition("--")[2])


def named_architecture(config: dict[str, Any]) -> Any:
    """The architecture's name, usually the first that the config lists; None if it lists none."""
    return auto_model_info(config.get("auto_map")).architecture or next(iter(config.get("architectures") or ()), None)


def named_chat_template(name: str | None) -> str | None:
    """A template that is only in a publisher's code, by the name that SGLang's --chat-template has for it."""
    templates: dict[str, str] = {}
    for file in _family_files():
        templates |= file.get(CHAT_TEMPLATES, {})
    return templates.get(name) if name else None


@cache
def model_tables() -> dict[str, dict[str, Any]]:
    return {name: table for file in _family_files() for name, table in file.items() if name != CHAT_TEMPLATES}


@cache
def _family_files() -> list[dict[str, Any]]:
    return [tomllib.loads(path.read_text("utf-8")) for path in sorted(FAMILIES.glob("*.toml"))]
