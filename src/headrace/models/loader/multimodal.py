"""Separates the language model's tensors from the encoders' in a multimodal checkpoint."""

import re

from headrace.models.loader.checkpoint import Checkpoint

NESTED = re.compile(r"(?:model\.)?(?:language_model|text_model|language|llm)\.(?:model\.)?")
PLAIN = re.compile(r"lm_head\.|text_projection\.|model\.(layers|embed_tokens|norm|mtp)\.")


def language_name(name: str) -> str | None:
    """The tensor's name in a text-only checkpoint, or None if it belongs to an encoder."""
    if nested := NESTED.match(name):
        rest = name[nested.end() :]
        return rest if rest.startswith("lm_head.") else f"model.{rest}"
    return name if PLAIN.match(name) else None


def keep_language(checkpoint: Checkpoint) -> None:
    checkpoint.tensors = {new: stored for old, stored in checkpoint.tensors.items() if (new := language_name(old))}
