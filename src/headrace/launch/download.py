"""Model download: finds a checkpoint on disk, or fetches only the needed files from the Hugging Face Hub."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from headrace.config.hf_config import (
    GROK_VOCABULARY,
    OLDER_VOCABULARIES,
    PICKLED,
    SLICED,
    has_safetensors,
    read_config,
    read_shard_index,
    refuse_adapter,
    weights_file,
)
from headrace.config.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_ADAPTER
from headrace.config.model_info import model_info
from headrace.config.pooling import CLIP_FOLDER, read_pooling
from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.quoting import first_line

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
    "preprocessor_config.json",
    "processor_config.json",
    ADAPTER_CONFIG,
    f"*-lora/{ADAPTER_CONFIG}",
]
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "quant_model_weight*",
    "[0-9]_*/model.safetensors",
    SLICED,
]
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
]
OLDER_TOKENIZER_FILES = [*OLDER_VOCABULARIES, "added_tokens.json", "config.json"]

Fetch = Callable[[list[str]], Path]


def locate(flags: Flags) -> tuple[Path, Path]:
    """The folders of the model and of the tokenizer."""
    own_tokenizer = flags.tokenizer_path in (None, flags.model_path)
    files = MODEL_FILES + (TOKENIZER_FILES if own_tokenizer else []) + (["*.py"] if flags.trust_remote_code else [])
    files += [] if flags.load_format == "dummy" else WEIGHT_FILES
    fetch = partial(_fetch, flags.model_path, flags.revision, flags.download_dir)
    model = fetch(files)
    if not (model / "config.json").is_file() and (model / CLIP_FOLDER).is_dir():
        fetch = partial(fetch, within=CLIP_FOLDER)
        model = fetch(files)
    if flags.load_format != "dummy" and (model / "config.json").is_file():
        _fetch_remaining_weights(flags, model, fetch)
    refuse_adapter(model, flags)
    tokenizer = model
    if (source := flags.tokenizer_path) and not own_tokenizer:
        if Path(source).name == GROK_VOCABULARY:  # its publisher's command names the file
            source = str(Path(source).parent)
        fetch = partial(_fetch, source, None, flags.download_dir)
        tokenizer = fetch(TOKENIZER_FILES)
    if not flags.skip_tokenizer_init and not (tokenizer / "tokenizer.json").is_file():
        tokenizer = fetch(TOKENIZER_FILES + OLDER_TOKENIZER_FILES)
    return model, tokenizer


def locate_lora(source: str, cache: str | None) -> Path:
    if Path(source).is_file():
        raise StartupError(f"{source} is a file. Name the folder that holds {ADAPTER_CONFIG}.")
    folder = _fetch(source, None, cache, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    return folder if (folder / ADAPTER_WEIGHTS).is_file() else _fetch(source, None, cache, [PICKLED_ADAPTER])


def _fetch_remaining_weights(flags: Flags, model: Path, fetch: Fetch) -> None:
    """Fetches pickled weights for each folder that has no safetensors, and then the shards that an index names."""
    config = read_config(model, flags.json_model_override_args)
    if "transformers_weights" in config:
        fetch([weights_file(model).name])
    if adapters := [f"{name}/{ADAPTER_WEIGHTS}" for name in model_info(config).lora_folders]:
        fetch(adapters)
    pooling = read_pooling(model, config, flags.is_embedding)
    for part in map(Path, ["", *(module.folder for module in (pooling.dense if pooling else ()))]):
        if not has_safetensors(model / part):
            if flags.load_format == "safetensors":
                raise StartupError(
                    f"{model / part} has no safetensors, and --load-format safetensors permits nothing else. "
                    f"--load-format auto reads {PICKLED} too."
                )
            fetch([str(part / PICKLED), str(part / f"{PICKLED}.index.json")])
        shards = {str(part / shard) for shard in (read_shard_index(model / part) or {}).values()}
        if not all((model / shard).exists() for shard in shards):
            fetch(sorted(shards))


def _fetch(source: str, revision: str | None, cache: str | None, files: list[str], within: str = "") -> Path:
    """`within` is the source's folder that has the files."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / within
    if folder.exists():
        raise StartupError(f"{source} is a file. Name the folder that holds config.json.")
    if source.startswith(("/", ".", "~")):
        raise StartupError(f"There is no folder {source}.")

    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder does not need it

    patterns = [str(Path(within, each)) for each in files]
    try:
        return Path(snapshot_download(source, revision=revision, cache_dir=cache, allow_patterns=patterns), within)
    except errors.GatedRepoError:
        raise StartupError(f"{source} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except Exception as error:  # its HTTP library's errors too, and which library that is depends on its version
        reason = first_line(error)
        raise StartupError(f"{source} is not a folder, and could not be fetched from the Hub: {reason}") from None
