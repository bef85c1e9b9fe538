"""What the engine's sizes demand of a prompt's media, and the form in which it is given them."""

from collections.abc import Sequence

from msgspec.structs import replace

from headrace.contract.messages import EngineInfo
from headrace.contract.multimodal import MultiModalItem, PlaceholderExpander
from headrace.errors import RequestError


def check_uncut(media: Sequence[MultiModalItem], kept: int, context_length: int) -> None:
    """Only so many leading tokens of their prompt are `kept`."""
    if media and media[-1].span.stop > kept:
        raise RequestError(
            f"This model's maximum context length is {context_length} tokens, and cutting the prompt to fit would "
            f"cut its {media[-1].modality}."
        )


def check_whole(media: Sequence[MultiModalItem], engine: EngineInfo) -> None:
    """One that must be computed in one step has to fit beside a token of each other request."""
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


def unlisted_places(prompt: list[int], media: Sequence[MultiModalItem], vocab_size: int) -> list[int]:
    """Those of placeholders that lie past the vocabulary, so that the model never predicts them."""
    return [place for each in media if prompt[each.span.start] >= vocab_size for place in each.places.tolist()]


def with_listed_ids(prompt: list[int], media: Sequence[MultiModalItem], vocab_size: int) -> list[int]:
    """A feature replaces a placeholder's embedding, so the engine can be given any id in its place."""
    unlisted = set(unlisted_places(prompt, media, vocab_size)) if media else None
    return [0 if place in unlisted else each for place, each in enumerate(prompt)] if unlisted else prompt
