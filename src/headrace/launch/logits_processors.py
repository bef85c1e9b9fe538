"""The logits processor registry: built-in ones, overridden by entry points, overridden by --logits-processors."""

import logging
import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from headrace.config.hf_config import read_json
from headrace.contract.messages import EngineConfig
from headrace.errors import StartupError
from headrace.frontend.tokenizer.tokenizer import Tokenizer
from headrace.sampling import LogitsProcessor, Processors
from headrace.sampling.builtin_processors import (
    AllowedTokens,
    BadWords,
    BannedTokens,
    BannedWords,
    NoRepeatNgram,
    ThinkingBudget,
)

ENTRY_POINTS = "headrace.logits_processors"

logger = logging.getLogger(__name__)


def register_processors(engine_config: EngineConfig) -> Processors:
    flags, tokenizer_folder = engine_config.flags, Path(engine_config.tokenizer_folder)

    def vocabulary() -> list[bytes]:
        return Tokenizer(tokenizer_folder, read_json(tokenizer_folder / "tokenizer_config.json")).vocabulary()

    registry: dict[str, LogitsProcessor[Any]] = {
        "allowed_token_ids": AllowedTokens(engine_config.vocab_size),
        "bad_words_ids": BadWords(engine_config.vocab_size),
        "banned_tokens": BannedTokens(engine_config.vocab_size),
        "no_repeat_ngram": NoRepeatNgram(),
    }
    if not flags.skip_tokenizer_init:
        registry["banned_words"] = BannedWords(vocabulary)
        registry["thinking_budget"] = ThinkingBudget(engine_config.thinking, engine_config.eos_ids)
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            registry[entry.name] = _instantiate(entry.name, entry.value)
        except StartupError as error:  # someone else's broken package must not keep the server down
            logger.warning("%s", error)
    return Processors(registry | {name: _instantiate(name, given) for name, given in flags.logits_processors.items()})


def importable(processors: Mapping[str, Any]) -> dict[str, str]:
    """Each processor as "module:Class", so that another process can instantiate it."""

    def import_path(name: str, given: Any) -> str:
        if isinstance(given, type) and given.__module__ != "__main__" and "<locals>" not in given.__qualname__:
            return f"{given.__module__}:{given.__qualname__}"
        if isinstance(given, str):
            return given
        raise StartupError(f"Other ranks must import the logits processor {name}, so give it as module:Class.")

    return {name: import_path(name, given) for name, given in processors.items()}


def _instantiate(name: str, given: Any) -> LogitsProcessor[Any]:
    """From "module:Class", a class or an instance."""
    try:
        found = pkgutil.resolve_name(given) if isinstance(given, str) else given
        processor = found() if isinstance(found, type) else found
    except Exception as error:
        raise StartupError(f"The logits processor {name} cannot be made from {given!r}: {error}") from None
    if not isinstance(processor, LogitsProcessor):
        raise StartupError(f"The logits processor {name}, {given!r}, is not a headrace.LogitsProcessor.")
    return processor
