"""Checks multimodal items against the engine's limits, and prepares their cache keys and token ids."""

from collections.abc import Sequence

from msgspec.structs import replace

from headrace.contract.messages import EngineInfo
from headrace.contract.multimodal import MultiModalItem, PlaceholderExpander
from headrace.errors import RequestError


def check_not_truncated(media: Sequence[MultiModalItem], kept: int, context_length: int) -> None:
    """Refuses a truncation to the first `kept` tokens that would cut into an item."""
    if media and media[-1].span.stop > kept:
        raise RequestError(
            f"This model's maximum context length is {context_length} tokens, and cutting the prompt to fit would "
            f"cut its {media[-1].modality}."
        )


def check_fits_one_step(media: Sequence[MultiModalItem], engine: EngineInfo) -> None:
    """An item whose prefill cannot be chunked must fit in one step beside a token of each other request."""
    if media and engine.whole_media:
        needed = max(len(mm_item.span) for mm_item in media) + engine.max_running_requests - 1
        if needed > engine.chunked_prefill_size:
            raise RequestError(
                f"This model takes an image in one step, so --chunked-prefill-size must be at least {needed}, or "
                "--max-running-requests lower."
            )


def salted(
    salt: str, media: tuple[MultiModalItem, ...], expander: PlaceholderExpander | None
) -> tuple[str, tuple[MultiModalItem, ...]]:
    """The prefix cache's salt, and the media under keys that no other salt shares."""
    if not (media and expander):
        return salt, media
    return salt + expander.prefix_salt(media), tuple(replace(each, key=each.key + salt.encode()) for each in media)


def out_of_vocab_positions(prompt: list[int], media: Sequence[MultiModalItem], vocab_size: int) -> list[int]:
    """The positions of placeholders whose ids lie past the vocabulary, so that the model never predicts them."""
    return [position for each in media if prompt[each.span.start] >= vocab_size for position in each.positions.tolist()]


def with_in_vocab_ids(prompt: list[int], media: Sequence[MultiModalItem], vocab_size: int) -> list[int]:
    """Replaces such placeholders by 0. The encoder's output overwrites their embeddings, so any id will do."""
    out_of_vocab = set(out_of_vocab_positions(prompt, media, vocab_size)) if media else None
    return [0 if position in out_of_vocab else each for position, each in enumerate(prompt)] if out_of_vocab else prompt
