"""Finds a checkpoint on disk, or fetches from the Hub just the files that will be read."""

from pathlib import Path

from headrace.contract.checkpoint import read_shard_index
from headrace.contract.errors import StartupError
from headrace.contract.flags import Flags

MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_model_description.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
]
WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "quant_model_weight*", "[0-9]_*/model.safetensors"]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]


def locate(flags: Flags) -> tuple[Path, Path]:
    """The folders of the model and of the tokenizer."""
    own_tokenizer = flags.tokenizer_path in (None, flags.model_path)
    files = MODEL_FILES + (TOKENIZER_FILES if own_tokenizer else [])
    if flags.load_format == "dummy":
        model = _fetch(flags.model_path, files, flags.revision, flags.download_dir)
    else:
        model = _fetch(flags.model_path, files + WEIGHT_FILES, flags.revision, flags.download_dir)
        shards = set((read_shard_index(model) or {}).values())
        if not all((model / shard).exists() for shard in shards):
            model = _fetch(flags.model_path, sorted(shards), flags.revision, flags.download_dir)
    if own_tokenizer or flags.tokenizer_path is None:
        return model, model
    return model, _fetch(flags.tokenizer_path, TOKENIZER_FILES, None, flags.download_dir)


def _fetch(source: str, files: list[str], revision: str | None, cache: str | None) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise StartupError(f"{source} is a file. Name the folder that holds config.json.")
    if source.startswith(("/", ".", "~")):
        raise StartupError(f"There is no folder {source}.")

    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder does not need it

    try:
        return Path(snapshot_download(source, revision=revision, cache_dir=cache, allow_patterns=files))
    except errors.GatedRepoError:
        raise StartupError(f"{source} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise StartupError(f"{source} is not a folder, and could not be fetched from the Hub: {reason}") from None
