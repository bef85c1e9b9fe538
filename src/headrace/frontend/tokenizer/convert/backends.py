"""SentencePiece and tiktoken vocabularies as the tokenizers library's BPE."""

import base64
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from headrace.errors import StartupError
from headrace.frontend.tokenizer.tokenizer import BYTE_OF, SPACE

Added = Mapping[int, Mapping[str, Any]]  # as in added_tokens_decoder
PROBE = "The 12 people said: it's naïve.\nprint(x[0]) 你好世界"


def read_ranks(path: Path) -> dict[int, bytes]:
    """Each line of the file is a token's bytes in base64, then its rank."""
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line)
        ranks = {int(rank): base64.b64decode(token, validate=True) for token, rank in lines}
        return {rank: ranks[rank] for rank in range(len(ranks))}
    except (ValueError, KeyError):
        raise StartupError(f"{path.name} is damaged, or is no file of tiktoken ranks") from None


def from_ranks(ranks: Mapping[int, bytes], pattern: str, added: Added) -> Tokenizer:
    """A token's rank is also its id."""
    character = {byte: token_text for token_text, byte in BYTE_OF.items()}
    tokens = {rank: "".join(map(character.__getitem__, ranks[rank])) for rank in sorted(ranks)}
    if not BYTE_OF.keys() <= set(tokens.values()):
        raise StartupError("it lacks a token for some byte")
    try:
        words = Regex(pattern)
    except Exception as error:  # tokenizers raises plain Exceptions
        raise StartupError(f"its pattern for words is not valid ({error})") from None
    # tiktoken takes a whole word that is in the vocabulary without merging.
    backend = _bpe(tokens, _merges(list(tokens.values())), added, ignore_merges=True)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(words, "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def from_sentencepiece(path: Path, added: Added, appended: Iterable[str] = ()) -> Tokenizer:
    """An added token replaces the piece that has its id. `appended` are special tokens that follow the last piece."""
    model, processor = _read_sentencepiece(path)
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise StartupError(f"{path.name} is not of the BPE kind, as its publisher's is")
    pieces, kinds = model.pieces, model.SentencePiece
    tokens = {index: each.piece for index, each in enumerate(pieces)}
    special = {index: each.piece for index, each in enumerate(pieces) if each.type in (kinds.CONTROL, kinds.UNKNOWN)}
    special |= dict(enumerate(appended, len(pieces)))
    added = {index: {"content": token, "special": True} for index, token in special.items()} | dict(added)
    kept = [each for index, each in enumerate(pieces) if index not in added]
    mergeable = sorted((each for each in kept if each.type == kinds.NORMAL), key=lambda each: -each.score)
    whole = sorted((each.piece for each in kept if each.type == kinds.USER_DEFINED), key=len, reverse=True)

    options = {"unk_token": added[processor.unk_id()]["content"], "byte_fallback": model.trainer_spec.byte_fallback}
    merges = _merges([each.piece for each in mergeable])
    backend = _bpe(tokens, merges, added, fuse_unk=True, ignore_merges=bool(whole), **options)
    backend.normalizer = _normalizer(model.normalizer_spec)
    if whole:  # as added tokens, these would each be followed by a prefix space
        escaped = ("".join(f"\\x{{{ord(character):x}}}" for character in token) for token in whole)
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(escaped)), "isolated")
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * model.normalizer_spec.add_dummy_prefix)
    if backend.encode(PROBE).ids != processor.encode(PROBE):
        raise StartupError(
            f"{path.name} has settings that are not supported: the ids would differ from sentencepiece's"
        )
    return backend


def _read_sentencepiece(path: Path) -> tuple[Any, Any]:
    try:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
    except ImportError:
        raise StartupError("a package is missing (pip install sentencepiece protobuf)") from None
    try:
        processor = SentencePieceProcessor(model_file=str(path))
    except (RuntimeError, OSError, ValueError):
        raise StartupError(f"{path.name} is damaged, or is no SentencePiece model") from None
    return sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes()), processor


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])


def _merges(tokens: list[str]) -> list[tuple[str, str]]:
    """Both formats rank a merge by its result alone, so every way to join two tokens into a third is one."""
    known = set(tokens)
    halves = ((token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    return [(left, right) for left, right in halves if left in known and right in known]


def _bpe(tokens: dict[int, str], merges: list[tuple[str, str]], added: Added, **options: Any) -> Tokenizer:
    """Added tokens go into the vocabulary too: only so can their ids be chosen."""
    gaps = (index for index in range(max([*tokens, *added])) if index not in tokens and index not in added)
    added = {index: {"content": f"<|reserved_token_{index}|>"} for index in gaps} | dict(added)
    token_texts = tokens | {index: token["content"] for index, token in added.items()}
    vocabulary = {token_text: index for index, token_text in token_texts.items()}
    if len(vocabulary) != len(token_texts):
        twice = next(token_text for index, token_text in token_texts.items() if vocabulary[token_text] != index)
        raise StartupError(f"{twice!r} has two ids")
    backend = Tokenizer(models.BPE(vocabulary, merges, **options))
    flags = ("special", "lstrip", "rstrip", "single_word")
    backend.add_tokens(
        [
            AddedToken(token["content"], normalized=False, **{flag: bool(token.get(flag)) for flag in flags})
            for _, token in sorted(added.items())
        ]
    )
    return backend
