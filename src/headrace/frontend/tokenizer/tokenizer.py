"""A checkpoint's tokenizer.json, without transformers. Tokens decode to bytes, which need no context."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from headrace.config.hf_config import read_json
from headrace.errors import RequestError, StartupError
from headrace.frontend.tokenizer.special_tokens import SpecialTokens

LEAST_TOKEN_LIMIT = 1 << 18
CHARACTERS_PER_TOKEN = 16  # more than any real text has, on average
BATCH_CHARACTERS = 1 << 18
LEAST_PROMPT_TOKENS = 1024  # that are read of a prompt, however short the context
# In transformers 4, for which their checkpoints were made, these take add_bos_token and add_eos_token from the config.
BOS_EOS_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer", "GPTNeoXTokenizer")
SPACE = "\u2581"  # SentencePiece's
UNMATCH = "\ufdd0\ufdd0"  # two noncharacters; inside a special token's text, they make it ordinary text
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes each byte as a printable character: itself if it is one, or else the next unused from 256 on.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}


class Tokenizer:
    def __init__(self, folder: Path, config: dict[str, Any], generates: bool = True) -> None:
        """`config` is tokenizer_config.json. Only a model that `generates` needs its tokens as bytes."""
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise StartupError(
                f"{folder} has no tokenizer.json. Name a folder that has with --tokenizer-path, or work in token ids "
                "with --skip-tokenizer-init."
            )
        try:
            self._backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # tokenizers raises plain Exceptions
            raise StartupError(f"{path} cannot be read: {error}") from None
        self.context_length = 0  # the engine's, once that is known
        self._add_declared_tokens(config.get("added_tokens_decoder") or {}, path)
        self._backend.no_truncation()
        self._backend.no_padding()

        decoder = repr(self._backend.decoder)
        self._byte_level = "ByteLevel" in decoder
        if generates and not self._byte_level and SPACE not in decoder:
            raise StartupError(f"{path} has the decoder {decoder}. Byte-level BPE and SentencePiece are supported.")
        class_name = (config.get("tokenizer_class") or "").removesuffix("Fast")
        if not self._byte_level and class_name == "LlamaTokenizer":
            self._follow_llama_settings(config)
        if class_name in BOS_EOS_CLASSES:
            self._follow_bos_eos_settings(read_json(folder / "special_tokens_map.json") | config, generates)
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.added_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        bracketed = (token_id for text, token_id in self.added_tokens.items() if text[0] + text[-1] == "<>")
        self.tag_ids = self.special_ids.union(bracketed)  # markup, not text
        self._bytes: dict[int, bytes] = {}

    def allow_unmatching(self) -> None:
        """Special tokens are found before the text is normalised, so that step can take `UNMATCH` out again."""
        steps = [tokenizers.normalizers.Replace(UNMATCH, ""), self._backend.normalizer]
        self._backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])

    @property
    def most_tokens(self) -> int:
        """Of one text."""
        return max(LEAST_TOKEN_LIMIT, 2 * self.context_length)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Tokenising takes 300 bytes a token, so a huge text is refused on the evidence of its start."""
        most = self.most_tokens
        if len(text) > (longest := CHARACTERS_PER_TOKEN * most):
            raise RequestError(
                f"This model's maximum context length is {self.context_length} tokens, but the text has "
                f"{len(text)} characters. At most {longest} are read."
            )
        length = 2 * most
        while len(token_ids := self._encode_all([text[:length]], add_special_tokens)[0]) <= most:
            if length >= len(text):
                return token_ids
            length *= 2
        raise self._too_long(most)

    def fit(self, text: str, cut: bool) -> str:
        """Refuses a prompt whose start alone is far past the context, or returns that start if it may be `cut`.

        So a prompt costs time in proportion to the context. One that passes may still prove too long.
        """
        most = max(LEAST_PROMPT_TOKENS, 2 * self.context_length)
        length = 4 * most  # hardly any text that fits is longer, so hardly any is tokenised twice
        while length < len(text) and length <= CHARACTERS_PER_TOKEN * self.most_tokens:
            if len(self._encode_all([text[:length]], False)[0]) > most:
                if cut:
                    return text[:length]
                raise self._too_long(most)
            length *= 2
        return text

    def _too_long(self, most: int) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.context_length} tokens, but the text has over {most}."
        )

    def _encode_all(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)  # frees the GIL
        except (TypeError, ValueError):
            raise RequestError("The text is not valid Unicode: it holds a lone surrogate.") from None
        return [each.ids for each in encodings]

    def encode_each(self, texts: Sequence[str], cut: bool) -> Iterator[list[int]]:
        """With no special tokens, a few at a time. If they will be `cut`, only the start of a huge one is read."""
        waiting: list[str] = []
        characters = 0
        for text in texts:
            if self.context_length and not cut:
                self.fit(text, cut=False)
            if characters + len(text) > BATCH_CHARACTERS:
                yield from self._encode_all(waiting, False)
                waiting, characters = [], 0
            if len(text) > BATCH_CHARACTERS and not cut:
                yield self.encode(text, add_special_tokens=False)
            else:
                waiting.append(text[: max(BATCH_CHARACTERS, CHARACTERS_PER_TOKEN * self.context_length)])
                characters += len(text)
        yield from self._encode_all(waiting, False)

    def special_tokens_for(self, texts: int) -> SpecialTokens:
        """The special tokens around one text, or a pair."""
        probe = self._backend.encode("a", "a" if texts == 2 else None)
        specials: list[list[int]] = [[] for _ in range(texts + 1)]
        gap = 0
        for token_id, text in zip(probe.ids, probe.sequence_ids, strict=True):
            if text is None:
                specials[gap].append(token_id)
            else:
                gap = text + 1
        return SpecialTokens(specials, typed=texts == 2 and probe.type_ids[-1] == 1)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens))

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for an id that the model has but the tokenizer lacks."""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._to_bytes(self._backend.id_to_token(token_id) or "")
        return known

    def vocabulary(self) -> list[bytes]:
        """The bytes of each token. Tags, such as EOS and those around reasoning, are no text and have none."""
        return [
            b"" if each in self.tag_ids else self.token_bytes(each) for each in range(self._backend.get_vocab_size())
        ]

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _to_bytes(self, token: str) -> bytes:
        if self._byte_level:
            is_byte_level = all(character in BYTE_OF for character in token)  # an added token need not be
            return bytes(BYTE_OF[character] for character in token) if is_byte_level else token.encode()
        if byte := BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace(SPACE, " ").encode()

    def _add_declared_tokens(self, declared: dict[str, dict[str, Any]], path: Path) -> None:
        """The config may add tokens that the file lacks, and a fine-tuned model's EOS is often one of them."""
        for token_id, token in sorted(declared.items(), key=lambda entry: int(entry[0])):
            if self.token_id(token["content"]) is None:
                self._backend.add_tokens(
                    [tokenizers.AddedToken(**{key: token[key] for key in token.keys() - {"__type"}})]
                )
                if self.token_id(token["content"]) != int(token_id):
                    raise StartupError(f"{path} and its config disagree on the id of {token['content']}.")

    def _follow_bos_eos_settings(self, config: dict[str, Any], generates: bool) -> None:
        """Where the config is silent the file decides, since transformers 5 saves these settings only there."""
        in_file = self.special_tokens_for(1).specials
        bos, eos = self._added_ids(config, "bos", in_file[0]), self._added_ids(config, "eos", in_file[1])
        if generates and not in_file[1]:  # an EOS would end the text that the model is to continue
            eos = []
        if [bos, eos] == in_file:
            return
        specials = [
            {"id": name, "ids": ids, "tokens": [self._backend.id_to_token(each) for each in ids]}
            for name, ids in (("BOS", bos), ("EOS", eos))
        ]
        self._backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="BOS $A EOS", pair="BOS $A EOS BOS:1 $B:1 EOS:1", special_tokens=specials
        )

    def _added_ids(self, config: dict[str, Any], end: str, in_file: list[int]) -> list[int]:
        adds, token = config.get(f"add_{end}_token"), config.get(f"{end}_token")
        if adds is False:
            return []
        if not (adds and token):
            return in_file
        token_id = self.token_id(token["content"] if isinstance(token, dict) else token)
        return in_file if token_id is None else [token_id]

    def _follow_llama_settings(self, config: dict[str, Any]) -> None:
        """For this class transformers takes from the config where a leading space goes, whatever the file says."""
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        self._backend.normalizer = None
        self._backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, scheme, split=False)
