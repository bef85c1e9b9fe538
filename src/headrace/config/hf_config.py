"""Reads a Hugging Face checkpoint's config.json and weight index, for both the front end and the model."""

import json
import shlex
from pathlib import Path
from typing import Any

from headrace.config.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_ADAPTER, initial_loras
from headrace.config.model_info import model_info
from headrace.config.overrides import override_flat, override_nested
from headrace.config.server_args import Flags
from headrace.errors import StartupError

SAFETENSORS = "model.safetensors"
PICKLED = "pytorch_model.bin"
INDEX = ".index.json"
SAFETENSORS_ENDINGS = (".safetensors", f".safetensors{INDEX}")
SLICED = "pytorch_model-*-TP-*.safetensors"  # one file for each TP rank, or common to all; there is no index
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
    """`config.json` with `--json-model-override-args` merged in, and the language model's settings at the top."""
    saved, changes = _read_saved_config(folder), json.loads(overrides)
    if "padded_vocab_size" in saved:  # ChatGLM's name for it
        saved["vocab_size"] = saved["padded_vocab_size"]
    for name in model_info(saved).lora_folders:
        if adapter := read_json(folder / name / ADAPTER_CONFIG):
            saved.setdefault("adapters", {})[name] = adapter
    return override_flat(saved, changes)


def read_nested_config(folder: Path, overrides: str = "{}") -> dict[str, Any]:
    """Like `read_config`, but keeps the nesting that transformers expects."""
    return override_nested(_read_saved_config(folder), json.loads(overrides))


def _read_saved_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise StartupError(f"{folder} has no config.json, so it is not a checkpoint in transformers' format.")
    return read_json(folder / "config.json")


def refuse_adapter(folder: Path, flags: Flags) -> None:
    """Raises if `--model-path`, resolved to `folder`, holds a LoRA adapter that would not be served."""
    if not (adapter := read_json(folder / ADAPTER_CONFIG)):
        return
    source = flags.model_path
    option = f"--lora-paths {shlex.quote(f'adapter={source}')}"
    has_weights = flags.load_format == "dummy" or has_safetensors(folder) or weights_file(folder).is_file()
    if not (has_weights and (folder / "config.json").is_file()):
        base = shlex.quote(str(adapter.get("base_model_name_or_path") or "BASE_MODEL"))
        raise StartupError(f"{source} is an adapter. Serve it on its base model: headrace serve {base} {option}")
    # Of a model on the Hub only its own files count, whatever others a download has left in the cache.
    local = Path(source).expanduser().resolve()
    is_served = any(Path(each.lora_path).expanduser().resolve() == local for each in initial_loras(flags))
    if not is_served and any((local / name).is_file() for name in (ADAPTER_WEIGHTS, PICKLED_ADAPTER)):
        raise StartupError(
            f"{source} has both a model and an adapter. To serve the adapter, add {option}. If it is merged into the "
            f"weights already, remove {ADAPTER_CONFIG}."
        )


def weights_file(folder: Path) -> Path:
    """The single weights file or the shard index, chosen in transformers' order. It may not exist."""
    if named := read_json(folder / "config.json").get("transformers_weights"):
        if not str(named).endswith(SAFETENSORS_ENDINGS) or Path(named).name != named:
            raise StartupError(f"transformers_weights in config.json must name safetensors beside it, not {named}.")
        return folder / str(named)
    # ModelSlim gives its files names of its own. Its index comes first, since the pattern also matches its shards.
    own_names = [path for end in (INDEX, "") for path in sorted(folder.glob(f"quant_model_weight*.safetensors{end}"))]
    names = (folder / SAFETENSORS, folder / f"{SAFETENSORS}{INDEX}", *own_names)
    pickled = () if any(folder.glob(SLICED)) else (folder / PICKLED, folder / f"{PICKLED}{INDEX}")
    return next((path for path in (*names, *pickled) if path.is_file()), folder / SAFETENSORS)


def has_safetensors(folder: Path) -> bool:
    chosen = weights_file(folder)
    return (chosen.is_file() and chosen.name.endswith(SAFETENSORS_ENDINGS)) or any(folder.glob(SLICED))


def read_shard_index(folder: Path) -> dict[str, str] | None:
    """Which file holds each tensor, or None if the checkpoint is a single file."""
    index = weights_file(folder)
    if not (index.name.endswith(INDEX) and index.is_file()):
        return None
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map.")
    return weight_map
