"""Tokenises and truncates the inputs of a pooling model: texts, pairs, token ids and images."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, Self

from pydantic import ConfigDict, model_validator

from headrace.config.pooling import Pooling
from headrace.contract.multimodal import MultiModalItem
from headrace.errors import RequestError
from headrace.frontend.multimodal.checks import check_not_truncated
from headrace.frontend.multimodal.placeholders import Attachment, Prompt
from headrace.frontend.protocol.chat import Conversation
from headrace.frontend.protocol.fields import Fields
from headrace.frontend.tokenizer.special_tokens import SpecialTokens
from headrace.frontend.tokenizer.tokenizer import Tokenizer
from headrace.frontend.tokenizer_bundle import TokenizerBundle

PROBE = "HEADRACE_TEXT"


class Marked(NamedTuple):
    prompt: str | list[int]  # with a marker for each attachment
    attachments: Sequence[Attachment]


class Item(Fields):
    """What the chat template, if there is one, makes a user's message of."""

    model_config = ConfigDict(extra="forbid")
    unsupported = frozenset({"video"})

    text: str = ""
    image: str | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("give text, image or both")
        return self

    def untemplated(self) -> str | Marked:
        return self.text if self.image is None else Marked(self.text, [Attachment("image", self.image)])

    def conversation(self, text: str) -> Conversation:
        parts = [] if self.image is None else [{"type": "image_url", "image_url": self.image}]
        message = {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
        return Conversation.model_validate({"messages": [message]})


Input = str | list[int] | tuple[str, str] | Marked | Item


class Encoded(NamedTuple):
    token_ids: list[int]
    num_type1_tokens: int = 0  # this many trailing tokens have token type 1
    media: tuple[MultiModalItem, ...] = ()


class InputEncoder:
    def __init__(self, bundle: TokenizerBundle, pooling: Pooling, name: str, limit: int | None) -> None:
        """`name` is what the caller calls the inputs. If there is a `limit`, they are cut to so many tokens."""
        self._bundle = bundle
        self._pooling = pooling
        self._name = name
        self._limit = limit

    def __call__(self, inputs: Sequence[Input]) -> Iterator[Encoded]:
        """Lazily, so that the first input that is too long ends the work."""
        encode_by_type: dict[type, Callable[[Any], Iterator[Encoded]]] = {
            list: self._token_ids, str: self._texts, tuple: self._pairs, Marked: self._marked, Item: self._items,
        }  # fmt: skip
        for kind, run in groupby(inputs, type):
            for each in encode_by_type[kind](list(run)):
                yield each if each.media else self._up_to_pooled_token(each)

    def _token_ids(self, inputs: list[list[int]]) -> Iterator[Encoded]:
        """The last id is what pooling reads, or a closing special token."""
        return (self._truncate(Prompt(each), closing=1) for each in inputs)

    def _texts(self, texts: list[str]) -> Iterator[Encoded]:
        specials, reward = self._special_tokens(1), [self._pooling.reward_token_id]
        for each in self._tokenizer.encode_each([*map(self._preprocess, texts)], bool(self._limit)):
            yield Encoded(*specials.around((each[:-1] if each[-1:] == reward else each,), self._limit))

    def _pairs(self, pairs: list[tuple[str, str]]) -> Iterator[Encoded]:
        specials, cut = self._special_tokens(2), bool(self._limit)
        for query, own in groupby(pairs, key=itemgetter(0)):
            [first] = self._tokenizer.encode_each([query], cut)
            for second in self._tokenizer.encode_each([document for _, document in own], cut):
                yield Encoded(*specials.around((first, second), self._limit))

    def _marked(self, inputs: list[Marked]) -> Iterator[Encoded]:
        for (prompt, _), attachments in zip(inputs, self._bundle.fetch([own for _, own in inputs]), strict=True):
            if self._pooling.projection:
                yield self._image_only(prompt, attachments)
            elif isinstance(prompt, str):
                token_ids, media = self._bundle.bind(self._preprocess(prompt), attachments)
                yield self._truncate(Prompt(self._closed(token_ids), media), len(self._closing))
            else:
                yield self._truncate(self._bundle.bind(prompt, attachments), closing=1)

    def _items(self, items: list[Item]) -> Iterator[Encoded]:
        if (chat := self._bundle.templated) is None or self._pooling.projection:
            yield from self([each.untemplated() for each in items])
            return
        after_text = chat.render(Item(text=PROBE).conversation(PROBE)).rpartition(PROBE)[2]
        closing = len(self._closed(self._tokenizer.encode(after_text, add_special_tokens=False)))
        conversations = [item.conversation(self._preprocess(item.text)) for item in items]
        fetched = self._bundle.fetch([each.attachments() for each in conversations])
        for conversation, attachments in zip(conversations, fetched, strict=True):
            token_ids, media = chat.encode(chat.render(conversation), attachments)
            yield self._truncate(Prompt(self._closed(token_ids), media), closing)

    def _image_only(self, prompt: str | list[int], attachments: Sequence[Attachment]) -> Encoded:
        """In a dual encoder such as CLIP, an image is a prompt of its one placeholder."""
        if (expander := self._bundle.open_processor()) is None:
            raise RequestError(self._bundle.text_only)
        if prompt or len(attachments) > 1:
            raise RequestError("This model embeds a text or one image, never more in one input. Send each as its own.")
        placeholder = self._tokenizer.encode(expander.placeholders["image"].placeholder, add_special_tokens=False)
        token_ids, media = self._bundle.bind(placeholder, attachments)
        return Encoded(token_ids, media=media)

    def _truncate(self, prompt: Prompt, closing: int) -> Encoded:
        """Keeps the start, which must hold every multimodal item, and the `closing` last tokens."""
        token_ids, media = prompt
        if self._limit is None or len(token_ids) <= self._limit:
            return Encoded(token_ids, media=media)
        start = max(0, self._limit - closing)
        check_not_truncated(media, start, self._limit)
        return Encoded(token_ids[:start] + token_ids[len(token_ids) - closing :], media=media)

    def _up_to_pooled_token(self, encoded: Encoded) -> Encoded:
        """A causal model's vector does not depend on what follows the token that it is read from."""
        pooling, token_ids = self._pooling, encoded.token_ids
        if token_ids and pooling.read_token is not None:
            wanted = max(token_ids) if pooling.read_token == "highest" else pooling.read_token
            if wanted not in token_ids:
                raise RequestError(f"{self._name} lacks the token {wanted}, at which this model's vector is read.")
            return Encoded(token_ids[: token_ids.index(wanted) + 1])
        if pooling.classifies and pooling.mode == "lasttoken":
            return Encoded(_unpadded(token_ids, self._bundle.config.get("pad_token_id")))
        return encoded

    def _preprocess(self, text: str) -> str:
        text = self._pooling.prefix + text
        return text.lower() if self._pooling.lower_case else text

    def _closed(self, token_ids: list[int]) -> list[int]:
        """With those closing special tokens that neither the tokenizer nor a template has written."""
        return token_ids + [each for each in self._closing if each not in token_ids[-len(self._closing) :]]

    @cached_property
    def _closing(self) -> list[int]:
        return self._special_tokens(1).specials[-1]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._bundle.tokenizer(self._name)

    def _special_tokens(self, texts: int) -> SpecialTokens:
        pooling = self._pooling
        if pooling.reward_token_id is not None:  # the chat template has written the others
            return SpecialTokens([*([] for _ in range(texts)), [pooling.reward_token_id]], typed=False)
        specials = self._tokenizer.special_tokens_for(texts)
        if pooling.eos_token:
            if (eos := self._tokenizer.token_id(pooling.eos_token)) is None:
                raise RequestError(f"add_eos_token is set, but the tokenizer has no {pooling.eos_token}.", 500)
            specials = specials.closed_by(eos)
        return specials._replace(typed=specials.typed and pooling.has_types)


def _unpadded(token_ids: list[int], padding_id: int | None) -> list[int]:
    """transformers reads the last token that is not padding, and many models pad with their EOS."""
    end = len(token_ids)
    while end > 1 and token_ids[end - 1] == padding_id:
        end -= 1
    return token_ids[:end]
