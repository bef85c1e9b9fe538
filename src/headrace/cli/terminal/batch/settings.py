"""The model and flags that produced a batch's rows. Each row records them, so one output never mixes two models."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from headrace.client.endpoint import Endpoint
from headrace.config.hf_config import OLDER_VOCABULARIES, SLICED, read_shard_index, weights_file
from headrace.config.lora import initial_loras
from headrace.config.options import option
from headrace.config.server_args import Flags
from headrace.errors import RequestError
from headrace.launch.download import locate, locate_lora

# These change what a request is answered, and not only whether or how fast.
ANSWER_FLAGS = (
    "allow_auto_truncate", "default_chat_template_kwargs", "is_embedding", "json_model_override_args",
    "kv_cache_dtype", "preferred_sampling_params", "quantization", "random_seed", "sampling_defaults",
    "skip_tokenizer_init", "weight_version",
)  # fmt: skip
PARSER_FLAGS = ("reasoning_parser", "tool_call_parser")  # a server reports what it has made of these
DEFAULTS = Flags(model_path="")
DTYPES = {"auto": None, "half": "float16", "float": "float32"}

# Digests are stored, so a change to any of these stops older outputs from resuming.
MODEL_FILES = (
    "config.json", "generation_config.json", "*processor_config.json", "modules.json", "[0-9]_*/*", "*-lora/*", SLICED
)  # fmt: skip
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.j*", "additional_chat_templates/*")
WHOLE_BYTES = 64 << 20  # of a larger file, only samples are read
SAMPLES, SAMPLE_BYTES = 1024, 4096


class ModelSource(Struct, frozen=True, omit_defaults=True):
    name: str  # as it was given
    digest: str | None = None  # of its files, if the command has loaded them itself

    def is_same(self, other: "ModelSource") -> bool:
        return self.digest == other.digest if self.digest and other.digest else self.name == other.name


class Settings(Struct, frozen=True, omit_defaults=True):
    """What is None is not known, and is not compared."""

    sources: dict[str, ModelSource] = {}  # the model; and the tokenizer, chat template and adapters, if they are named
    dtype: str | None = None
    flags: dict[str, Any] | None = None  # those that differ from their defaults

    def differences(self, now: "Settings") -> Iterator[str]:
        """Each follows the words "The rows are from"."""
        for role, old in self.sources.items():
            if (new := now.sources.get(role)) and not old.is_same(new):
                other = "whose files have changed since" if old.name == new.name else f"and not {new.name}"
                yield f"the {role} {old.name}, {other}"
        if self.dtype and now.dtype and self.dtype != now.dtype:
            yield f"--dtype {self.dtype}, and not {now.dtype}"
        if self.flags is None or now.flags is None:
            return
        for role in ("tokenizer", "chat template"):
            if (role in self.sources) != (role in now.sources):
                yield f"another {role}"
        for name in ANSWER_FLAGS + (PARSER_FLAGS if self._is_local == now._is_local else ()):
            before, after = (flags.get(name, getattr(DEFAULTS, name)) for flags in (self.flags, now.flags))
            if before != after:
                yield f"{option(name)} {before!r}, and not {after!r}"

    @property
    def _is_local(self) -> bool:
        return any(each.digest for each in self.sources.values())


def local_settings(flags: Flags) -> Settings:
    """Those of a server that has yet to be started."""
    model, tokenizer = locate(flags)
    files = [*_matching(model, MODEL_FILES), *_tokenizer_files(tokenizer)]
    if flags.load_format != "dummy":
        shards = set((read_shard_index(model) or {}).values())
        files += [weights_file(model), *(model / shard for shard in sorted(shards))]
    digests = {"model": _digest(files), "tokenizer": _digest(_tokenizer_files(tokenizer))}
    if flags.chat_template and (template := Path(flags.chat_template).expanduser()).is_file():
        digests["chat template"] = _digest([template])
    adapters = {each.lora_name: each.lora_path for each in initial_loras(flags)}
    for name, path in adapters.items():
        digests[f"adapter {name}"] = _digest(_matching(locate_lora(path, flags.download_dir), ["adapter_*"]))
    return _settings(msgspec.structs.asdict(flags) | {"adapters": adapters}, digests)


async def served_settings(endpoint: Endpoint) -> Settings:
    """Another kind of server tells only its model's name, and not even that if it has several."""
    cards = await endpoint.model_cards()
    if cards[0].get("owned_by") == "headrace":
        try:
            if isinstance(info := await endpoint.get("/server_info"), dict):
                return _settings(info, {})
        except RequestError as error:
            if error.status not in (403, 404):  # as from a gateway that passes on only /v1
                raise
    names = [str(card.get("root") or card.get("id")) for card in cards if not card.get("parent")]
    return Settings({"model": ModelSource(names[0])} if len(names) == 1 else {})


def _settings(info: Mapping[str, Any], digests: Mapping[str, str]) -> Settings:
    """`info` has the flags by their names, as /server_info does."""
    names = {"model": info["model_path"] + (f"@{info['revision']}" if info["revision"] else "")}
    if info["load_format"] == "dummy":
        names["model"] += " with dummy weights"
    if info["tokenizer_path"] not in (None, info["model_path"]):
        names["tokenizer"] = info["tokenizer_path"]
    if info["chat_template"]:
        names["chat template"] = info["chat_template"]
    names |= {f"adapter {name}": path for name, path in info["adapters"].items()}
    given = {name: info.get(name) for name in ANSWER_FLAGS + PARSER_FLAGS}
    flags = {name: value for name, value in given.items() if value not in (None, getattr(DEFAULTS, name))}
    sources = {role: ModelSource(name, digests.get(role)) for role, name in names.items()}
    return Settings(sources, DTYPES.get(info["dtype"], info["dtype"]), flags)


def _tokenizer_files(folder: Path) -> list[Path]:
    older = () if (folder / "tokenizer.json").is_file() else OLDER_VOCABULARIES
    return _matching(folder, [*TOKENIZER_FILES, *older])


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _digest(paths: Iterable[Path]) -> str:
    """It follows the content, so a checkpoint may be moved or copied. Training changes too much for samples to miss."""
    digest = hashlib.blake2b(digest_size=8)
    for path in filter(Path.is_file, paths):
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        if size <= WHOLE_BYTES:
            digest.update(path.read_bytes())
            continue
        with path.open("rb") as file:
            for sample in range(SAMPLES):
                file.seek(sample * size // SAMPLES)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()
