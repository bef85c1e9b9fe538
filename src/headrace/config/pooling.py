"""Pooling config: detects embedding, classification and reward models, for both the front end and the model."""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from headrace.config.hf_config import read_json
from headrace.config.model_info import model_info, named_architecture
from headrace.errors import StartupError

Mode = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
CLASSIFIER_ENDINGS = ("ForSequenceClassification", "ForRewardModel")
CLIP_FOLDER = "0_CLIPModel"  # where sentence-transformers keeps that checkpoint, below its own files
OLDER_CLIP_EOS = 2  # a legacy placeholder, which transformers takes to mean the highest id
OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "weightedmean_tokens": "weightedmean"}


class Dense(Struct, frozen=True):
    """A sentence-transformers Dense module."""

    folder: str
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False


class Pooling(Struct, frozen=True):
    mode: Mode
    labels: int = 0  # if positive, the output is a classification head's raw scores
    has_types: bool = False  # token type embeddings mark the second text of a pair
    dense: tuple[Dense, ...] = ()
    normalizes: bool = False
    longest: int | None = None  # the longest input, if the model was trained for less than its context
    lower_case: bool = False
    prefix: str = ""  # prepended to every text
    eos_token: str | None = None  # appended to every text, even if tokenizer.json does not add it
    reward_token_id: int | None = None  # appended to every text, and no other special token is added
    template: str | None = None  # a named chat template that overrides the tokenizer's
    read_token: int | Literal["highest"] | None = None  # a text is pooled only up to this token's first occurrence
    projection: int | None = None  # the width of the joint text-image space, in a dual encoder such as CLIP

    @property
    def classifies(self) -> bool:
        return self.labels > 0


def read_pooling(folder: Path, config: dict[str, Any], is_embedding: bool) -> Pooling | None:
    """None for a model that generates."""
    if (pooling := _detect(folder, config, is_embedding)) is None:
        return None
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    eos = settings.get("eos_token") if settings.get("add_eos_token") else None
    reward = config.get("reward_token_id")
    if not isinstance(reward, int | None):
        raise StartupError(f"config.json has the reward_token_id {reward!r}, which is no token id.")
    return replace(pooling, eos_token=eos.get("content") if isinstance(eos, dict) else eos, reward_token_id=reward)


def _detect(folder: Path, config: dict[str, Any], is_embedding: bool) -> Pooling | None:
    architecture, info = str(named_architecture(config)), model_info(config)
    if architecture.endswith(CLASSIFIER_ENDINGS):
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        has_types = info.encoder_only and config.get("type_vocab_size", 2) > 1
        return Pooling(
            "cls" if info.encoder_only else "lasttoken", 1 if "Reward" in architecture else labels, has_types
        )
    if info.dual_encoder:
        return _dual_encoder(folder, config)
    if embedder := info.embedder:
        plain = Pooling("lasttoken", normalizes=True, longest=config.get("max_length", embedder.max_length))
        return replace(_read_modules(folder, first=embedder.module) or plain, template=embedder.chat_template)
    if listed := _read_modules(folder):
        return listed
    is_backbone = architecture.endswith("Model") and not architecture.endswith("LMHeadModel") and not info.generates
    if is_embedding or info.encoder_only or is_backbone:
        return Pooling("mean" if info.encoder_only else "lasttoken", normalizes=True)
    return None


def require_generation(folder: Path, config: dict[str, Any], is_embedding: bool) -> None:
    if read_pooling(folder, config, is_embedding):
        raise StartupError("This command is for models that generate, and this one gives a vector for each input.")


def _dual_encoder(folder: Path, config: dict[str, Any]) -> Pooling:
    kinds = [kind for kind, _ in _list_modules(folder.parent if folder.name == CLIP_FOLDER else folder) or ()]
    if kinds[1:] not in ([], ["Normalize"]):
        raise StartupError(f"modules.json lists {', '.join(kinds)}. After CLIP, only Normalize is supported.")
    eos, width = config.get("eos_token_id"), config.get("projection_dim")
    if not (isinstance(eos, int) and isinstance(width, int) and width > 0):
        raise StartupError(f"CLIP needs one eos_token_id and a projection_dim, and config.json has {eos} and {width}.")
    read_token: Any = "highest" if eos == OLDER_CLIP_EOS else eos
    return Pooling("lasttoken", normalizes=len(kinds) != 1, read_token=read_token, projection=width)


def _list_modules(folder: Path) -> list[tuple[str, str]] | None:
    """The class name and folder of each module in modules.json, or None if there is no such file."""
    if not (path := folder / "modules.json").is_file():
        return None
    try:
        return [(each["type"].rpartition(".")[2], each["path"]) for each in json.loads(path.read_bytes())]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} is no list of modules: {error!r}") from None


def _read_modules(folder: Path, first: str = "Transformer") -> Pooling | None:
    """None unless this is a sentence-transformers embedder. `first` is a publisher's name for its Transformer."""
    about = read_json(folder / "config_sentence_transformers.json")
    is_embedder = about.get("model_type", "SentenceTransformer") == "SentenceTransformer"
    if not is_embedder or (modules := _list_modules(folder)) is None:
        return None
    normalizes = bool(modules) and modules[-1][0] == "Normalize"
    kinds = ["Transformer" if kind == first else kind for kind, _ in modules]
    if (
        kinds[: len(kinds) - normalizes] != ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense")]
        or modules[0][1]
    ):
        raise StartupError(
            f"modules.json lists {', '.join(kinds)}. Only a Transformer in the top folder, then Pooling, Dense modules "
            "and Normalize are supported."
        )
    pooling, *dense = (_module_config(folder, path) for _, path in modules[1 : len(modules) - normalizes])
    transformer = read_json(folder / "sentence_bert_config.json")
    prefix = (about.get("prompts") or {}).get(about.get("default_prompt_name"), "")
    if prefix and not pooling.get("include_prompt", True):
        raise StartupError("A default prompt that is left out of the pooling (include_prompt) is not supported.")
    fields = {
        "mode": _mode(pooling),
        "dense": dense,
        "normalizes": normalizes,
        "longest": transformer.get("max_seq_length") or _tokenizer_limit(folder),
        "lower_case": transformer.get("do_lower_case", False),
        "prefix": prefix,
    }
    try:
        return msgspec.convert(fields, Pooling)
    except msgspec.ValidationError as error:
        raise StartupError(f"The sentence-transformers modules in {folder} are not supported: {error}") from None


def _module_config(folder: Path, path: str) -> dict[str, Any]:
    if not (config := read_json(folder / path / "config.json")):
        raise StartupError(f"modules.json names {path}, but {folder} has no {path}/config.json.")
    return config | {"folder": path}


def _mode(pooling: dict[str, Any]) -> str:
    """The pooling mode. Several modes are joined into one name, which validation then refuses."""
    older = [
        name.removeprefix("pooling_mode_") for name, on in pooling.items() if name.startswith("pooling_mode_") and on
    ]
    modes = pooling.get("pooling_mode") or [OLDER_MODES.get(name, name) for name in older] or "mean"
    return modes if isinstance(modes, str) else "+".join(map(str, modes))


def _tokenizer_limit(folder: Path) -> int | None:
    limit = read_json(folder / "tokenizer_config.json").get("model_max_length")
    return limit if isinstance(limit, int) and limit < 2**31 else None  # a huge value means no limit
