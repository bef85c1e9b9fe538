"""Expands a prompt's multimodal placeholders, and binds each image or audio item to its token positions."""

import hashlib
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from headrace.config.server_args import DEFAULT_MM_LIMIT, Flags
from headrace.contract.multimodal import (
    MODALITIES,
    ExpandedPlaceholder,
    Modality,
    MultiModalData,
    MultiModalItem,
    PlaceholderExpander,
)
from headrace.errors import RequestError
from headrace.frontend.multimodal.packages import lacking_packages
from headrace.frontend.tokenizer.tokenizer import UNMATCH, Tokenizer


class Attachment(NamedTuple):
    modality: Modality
    source: Any  # a URL, a data URI, base64 or a path; from Python also bytes, or the pixels or samples themselves
    low_detail: bool = False
    reservation: object = None  # while it is referred to, the fetched file counts as held


def spread_media(images: Any, audio: Any, batch: int | None) -> list[list[Attachment]]:
    """SGLang's `image_data` and `audio_data`, for each prompt. For a batch, a list has an entry for each."""
    found: list[list[Attachment]] = [[] for _ in range(batch or 1)]
    for modality, given in zip(MODALITIES, (images, audio), strict=True):
        entries = given if batch and isinstance(given, list) and given else [given] * len(found)
        if len(entries) != len(found):
            raise RequestError(f"{modality}_data has {len(entries)} entries, for {batch} prompts.")
        for attachments, entry in zip(found, entries, strict=True):
            sources = entry if isinstance(entry, list) else [entry]
            attachments += (_attachment(modality, source) for source in sources if source is not None)
    return found


def _attachment(modality: Modality, source: Any) -> Attachment:
    if not isinstance(source, dict):
        return Attachment(modality, source)
    others = {name for name, value in source.items() if value is not None} - {"url", "detail"}
    if others or not isinstance(source.get("url"), str) or source.get("detail") not in (None, "auto", "low", "high"):
        raise RequestError(f"An object in {modality}_data has a url, and at most a detail of auto, low or high.")
    return Attachment(modality, source["url"], source.get("detail") == "low")


class Prompt(NamedTuple):
    token_ids: list[int]
    media: tuple[MultiModalItem, ...] = ()


class Attachments:
    """All of this blocks, on the network too. Any thread may call it."""

    def __init__(
        self, flags: Flags, tokenizer: Tokenizer, open_expander: Callable[[], PlaceholderExpander], trusted: bool
    ) -> None:
        from headrace.frontend.multimodal.fetch import Fetcher  # aiohttp is slow to import, and text does not need it

        self._limits = flags.limit_mm_data_per_request
        self._tokenizer = tokenizer
        self._open_expander = open_expander
        self._fetcher = Fetcher(flags, trusted)
        self._lacking = {modality: lacking_packages(modality) for modality in MODALITIES}
        tokenizer.allow_unmatching()

    @cached_property
    def expander(self) -> PlaceholderExpander:
        return self._open_expander()

    def takes(self, modality: Modality) -> bool:
        return modality in self.expander.placeholders and not self._lacking[modality]

    def escape(self, text: str) -> str:
        """A marker that someone has typed is then tokenised as the ordinary text that it is."""
        return self._reserved.sub(lambda found: found[0][0] + UNMATCH + found[0][1:], text)

    def check(self, attachments: Sequence[Attachment]) -> None:
        for modality, count in Counter(each.modality for each in attachments).items():
            if modality not in self.expander.placeholders:
                raise RequestError(f"This model takes no {modality} input.")
            if lacking := self._lacking[modality]:
                raise RequestError(f"This server takes no {modality} input: {lacking}.")
            if count > (most := self._limits.get(modality, DEFAULT_MM_LIMIT)):
                raise RequestError(
                    f"The prompt has {count} {modality} inputs, and --limit-mm-data-per-request allows {most}."
                )

    def fetch(self, prompts: Sequence[Sequence[Attachment]]) -> list[list[Attachment]]:
        """Replaces each URL or path by its bytes. Those that several prompts name are fetched once."""
        named: dict[str | Path, str] = {}  # with what to call it in an error
        for attachments in prompts:
            self.check(attachments)
            seen = Counter[Modality]()
            for modality, source, *_ in attachments:
                seen[modality] += 1
                if isinstance(source, str | Path):
                    named.setdefault(source, f"{modality.capitalize()} {seen[modality]}")
        files, reservation = self._fetcher.fetch(named)

        def fetched(attachment: Attachment) -> Attachment:
            if isinstance(attachment.source, str | Path):
                return attachment._replace(source=files[attachment.source], reservation=reservation)
            return attachment

        return [list(map(fetched, attachments)) for attachments in prompts]

    def bind(self, prompt: str | list[int], attachments: Sequence[Attachment], add_special_tokens: bool) -> Prompt:
        """The prompt has a marker for each attachment. In token ids, the markers may be expanded already."""
        self.check(attachments)
        groups: dict[Modality, list[ExpandedPlaceholder]] = {each.modality: [] for each in attachments}
        if isinstance(prompt, str):  # before anything is fetched
            for modality in self.expander.placeholders:
                self._check_markers(modality, len(self._pattern(modality).findall(prompt)), attachments)
        [attachments] = self.fetch([attachments])
        for attachment, mm_data in zip(attachments, self._mm_data(attachments), strict=True):
            group = groups[mm_data.modality]
            with _naming(mm_data.modality, len(group)):
                group.append(self.expander.expand_placeholder(mm_data, len(group)))
            # A request has its files until it ends, and the finaliser has the reservation for as long.
            weakref.finalize(group[-1].mm_data, lambda _: None, attachment.reservation)
        for modality, group in groups.items():
            prompt = self._expand(prompt, modality, group, attachments)
        token_ids = self._tokenizer.encode(prompt, add_special_tokens) if isinstance(prompt, str) else prompt
        media = [mm_item for modality, group in groups.items() for mm_item in self._locate(token_ids, modality, group)]
        media.sort(key=lambda mm_item: mm_item.span.start)
        if any(one.span.stop > other.span.start for one, other in pairwise(media)):
            raise RequestError("The prompt has one multimodal item's placeholders among those of another.")
        return Prompt(token_ids, tuple(media))

    @cached_property
    def _reserved(self) -> re.Pattern[str]:
        placeholders = self.expander.placeholders
        tokens = (re.escape(each.placeholder) for each in placeholders.values())
        return re.compile("|".join([*(self._pattern(modality).pattern for modality in placeholders), *tokens]))

    def _pattern(self, modality: Modality) -> re.Pattern[str]:
        spelling = self.expander.placeholders[modality]
        return re.compile(spelling.pattern or re.escape(spelling.marker))

    def _check_markers(self, modality: Modality, markers: int, attachments: Sequence[Attachment]) -> None:
        if markers != (count := sum(each.modality == modality for each in attachments)):
            raise RequestError(
                f"The request has {count} {modality} inputs, but its prompt has {markers} markers for them. "
                f"This model's marker is {self.expander.placeholders[modality].marker}."
            )

    def _mm_data(self, attachments: Sequence[Attachment]) -> Iterator[MultiModalData]:
        counts, seen = Counter(each.modality for each in attachments), Counter[Modality]()
        for modality, source, low_detail, _ in attachments:
            with _naming(modality, seen[modality]):
                data = source if isinstance(source, bytes) else self.expander.save(modality, source)
            seen[modality] += 1
            beside_images = modality != "image" and "image" in counts
            among_few = counts[modality] <= self.expander.placeholders[modality].few
            yield MultiModalData(modality, data, low_detail, among_few, beside_images)

    def _expand(
        self,
        prompt: str | list[int],
        modality: Modality,
        group: list[ExpandedPlaceholder],
        attachments: Sequence[Attachment],
    ) -> str | list[int]:
        expansions = (each.text for each in group)
        if isinstance(prompt, str):
            return self._pattern(modality).sub(lambda _: next(expansions), prompt)
        spelling = self.expander.placeholders[modality]
        if prompt.count(self._id(spelling.placeholder)) == sum(each.text.count(spelling.placeholder) for each in group):
            return prompt
        marker = self._id(spelling.marker)
        self._check_markers(modality, prompt.count(marker), attachments)
        runs = (self._tokenizer.encode(next(expansions), False) if each == marker else [each] for each in prompt)
        return [token_id for run in runs for token_id in run]

    def _locate(
        self, token_ids: list[int], modality: Modality, group: list[ExpandedPlaceholder]
    ) -> Iterator[MultiModalItem]:
        placeholder = self.expander.placeholders[modality].placeholder
        wanted = self._id(placeholder)
        positions = np.array([index for index, token_id in enumerate(token_ids) if token_id == wanted], np.int32)
        ends = np.cumsum([each.text.count(placeholder) for each in group])
        if len(positions) != ends[-1]:
            raise RequestError(f"The prompt has {placeholder} {len(positions)} times, but its media fill {ends[-1]}.")
        for number, ((mm_data, _), own) in enumerate(zip(group, np.split(positions, ends[:-1]), strict=True)):
            if not len(own):
                raise RequestError(f"{modality.capitalize()} {number + 1} is too small to make a token.")
            key = hashlib.sha256(repr(replace(mm_data, data=b"")).encode())
            key.update(mm_data.data)
            yield MultiModalItem(key.digest(), modality, own.tobytes(), mm_data)

    def _id(self, token: str) -> int:
        return -1 if (token_id := self._tokenizer.token_id(token)) is None else token_id


@contextmanager
def _naming(modality: Modality, number: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{modality.capitalize()} {number + 1} cannot be used: {error}.", error.status) from None
