"""Turns a tokenizer that has no tokenizer.json into one, once. No code of the checkpoint's is ever run."""

import hashlib
import json
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from headrace.config.cache_dir import cache_folder
from headrace.config.hf_config import OLDER_VOCABULARIES, read_json
from headrace.errors import StartupError
from headrace.frontend.tokenizer.convert.custom_code import convert_published

REVISION = 1  # of the conversion: raise it whenever the same files would give another result
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
WAY_OUT = "Name a folder that has a tokenizer.json with --tokenizer-path, or work in ids with --skip-tokenizer-init."
# transformers guesses at a class that it lacks, and makes an empty tokenizer of one whose files are absent.
TRANSFORMERS_SCRIPT = """
import pathlib, sys, transformers
source, target, name = sys.argv[1:]
if name and not hasattr(transformers, name.removesuffix("Fast")):
    sys.exit(f"transformers has no {name}")
tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False, local_files_only=True)
kind = type(tokenizer)
if kind is transformers.TokenizersBackend or not tokenizer.is_fast:
    sys.exit("tokenizer_config.json names no class that transformers can convert")
for key in ("vocab_file", "merges_file"):
    if (file := kind.vocab_files_names.get(key)) and not pathlib.Path(source, file).is_file():
        sys.exit(f"{kind.__name__} needs {file}")
tokenizer.save_pretrained(target)
"""

logger = logging.getLogger(__name__)


def with_tokenizer_json(folder: Path) -> Path:
    """The folder itself, unless it has only an older tokenizer: then one in the cache that stands for it."""
    if (folder / "tokenizer.json").is_file() or not any((folder / name).is_file() for name in OLDER_VOCABULARIES):
        return folder
    model, config = read_json(folder / "config.json"), read_json(folder / "tokenizer_config.json")
    try:
        names = [name for name in (*OLDER_VOCABULARIES, *SETTINGS) if (folder / name).is_file()]
        files = {name: (folder / name).read_bytes() for name in names}
        if choice := {key: model[key] for key in ("model_type", "tokenizer_class") if model.get(key)}:
            files["config.json"] = json.dumps(choice).encode()  # the class follows from these, if nothing names it
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        converted = cache_folder() / "tokenizers" / hashlib.sha256(repr((REVISION, digests)).encode()).hexdigest()[:32]
        if converted.is_dir() and not _is_intact(converted):
            shutil.rmtree(converted, ignore_errors=True)  # another launch may be doing the same
        if not converted.is_dir():
            logger.info("Converting the tokenizer into %s, for this launch and later ones.", converted)
            _convert(files, choice | config, converted)
    except OSError as error:
        raise StartupError(
            f"The tokenizer of {folder} cannot be converted: {error}. XDG_CACHE_HOME names the folder to keep it in."
        ) from None
    except StartupError as error:
        raise StartupError(f"The tokenizer of {folder} cannot be converted: {error}. {WAY_OUT}") from None
    return converted


def _is_intact(converted: Path) -> bool:
    """A crash can leave a file cut short."""
    try:
        for path in {converted / "tokenizer.json", *converted.glob("*.json")}:
            msgspec.json.decode(path.read_bytes(), type=msgspec.Raw)
    except (FileNotFoundError, msgspec.DecodeError):
        return False
    return True


def _convert(files: dict[str, bytes], config: dict[str, Any], converted: Path) -> None:
    """The converters see only a copy of the files in the key, and the result appears whole or not at all."""
    converted.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=converted.parent) as scratch:
        source, target = Path(scratch, "source"), Path(scratch, "target")
        source.mkdir()
        target.mkdir()
        for name, content in files.items():
            (source / name).write_bytes(content)
        if not convert_published(source, config, target):
            _convert_with_transformers(source, config, target)
        try:
            target.rename(converted)
        except OSError:
            if not converted.is_dir():  # or else another launch was first
                raise


def _convert_with_transformers(source: Path, config: dict[str, Any], target: Path) -> None:
    """In another process, since it imports torch. -P keeps the working folder, maybe a checkpoint, off the path."""
    class_name = config.get("tokenizer_class") or ""
    if class_name.startswith("LlamaTokenizer"):  # its files were written when a BOS was the default, as it no longer is
        settings = source / "tokenizer_config.json"
        settings.write_text(json.dumps({"add_bos_token": True} | read_json(settings)))
    command = [sys.executable, "-P", "-c", TRANSFORMERS_SCRIPT, str(source), str(target), class_name]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        if any(sign in result.stderr for sign in ("ImportError", "ModuleNotFoundError", "pip install sentencepiece")):
            raise StartupError("a package is missing (pip install transformers sentencepiece protobuf)")
        raise StartupError((result.stderr.strip() or f"exit status {result.returncode}").splitlines()[-1].rstrip("."))
