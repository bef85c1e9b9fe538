"""The JSON files of a checkpoint, which the front end and the model both read."""

import json
from pathlib import Path
from typing import Any

from headrace.contract.composite import ADAPTER_CONFIG, ADAPTER_FOLDERS, flatten
from headrace.contract.errors import StartupError

PICKLED = "pytorch_model.bin"
SLICED = "pytorch_model-*-TP-*.safetensors"  # with no index: for each rank of tensor parallelism, or common to all
OWN_CODE = {"modeling_gme_qwen2vl.GmeQwen2VL": "GmeQwen2VL"}  # by `auto_map`: it is not the architecture that it lists
GROK_VOCABULARY = "tokenizer.tok.json"
OLDER_VOCABULARIES = (
    "tokenizer.model", "sentencepiece.bpe.model", "tiktoken.model", "vocab.json", "merges.txt", "vocab.txt",
    GROK_VOCABULARY,
)  # fmt: skip


def read_json(path: Path) -> dict[str, Any]:
    """An absent file is empty: most of a checkpoint's files are optional."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())  # from bytes, so that a BOM and UTF-16 are understood
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def read_config(folder: Path, overrides: str = "{}") -> dict[str, Any]:
    """`config.json`, with the keys of `--json-model-override-args` laid over it."""
    if not (folder / "config.json").is_file():
        raise StartupError(f"{folder} has no config.json, so it is not a checkpoint in transformers' format.")
    config = flatten(read_json(folder / "config.json"))
    if "padded_vocab_size" in config:  # ChatGLM's name for it
        config["vocab_size"] = config["padded_vocab_size"]
    for name in ADAPTER_FOLDERS.get(str(named_architecture(config)), ()):
        if adapter := read_json(folder / name / ADAPTER_CONFIG):
            config.setdefault("adapters", {})[name] = adapter
    return config | dict(json.loads(overrides))


def named_architecture(config: dict[str, Any]) -> Any:
    """Usually the first that the config lists, or None."""
    code = str((config.get("auto_map") or {}).get("AutoModel")).rpartition("--")[2]  # a repository may come first
    return OWN_CODE.get(code) or next(iter(config.get("architectures") or ()), None)


def weights_file(folder: Path, suffix: str = "") -> Path:
    """It may not exist. Pickled weights count only where there are no safetensors."""
    return _safetensors_file(folder, suffix) if has_safetensors(folder) else folder / f"{PICKLED}{suffix}"


def has_safetensors(folder: Path) -> bool:
    usual = (_safetensors_file(folder, suffix) for suffix in ("", ".index.json"))
    return any(path.is_file() for path in usual) or any(folder.glob(SLICED))


def _safetensors_file(folder: Path, suffix: str) -> Path:
    """ModelSlim gives its files names of its own."""
    usual = folder / f"model.safetensors{suffix}"
    return usual if usual.is_file() else min(folder.glob(f"quant_model_weight*.safetensors{suffix}"), default=usual)


def read_shard_index(folder: Path) -> dict[str, str] | None:
    """Which file holds each tensor, or None if the checkpoint is a single file."""
    index = weights_file(folder, ".index.json")
    if not index.is_file():
        return None
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map.")
    return weight_map
