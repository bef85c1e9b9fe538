"""The incremental detokenizer, against a one-shot decode."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaTokenizer

from headrace.config.hf_config import read_json
from headrace.frontend.tokenizer.detokenizer import Detokenizer
from headrace.frontend.tokenizer.tokenizer import Tokenizer
from tests.frontend.examples import examples
from tests.support.tiny import BOS, END_OF_TURN, EOS, VOCAB, edit_json


def load(folder):
    return Tokenizer(folder, read_json(folder / "tokenizer_config.json")), AutoTokenizer.from_pretrained(folder)


def stream(tokenizer, token_ids, skip_special_tokens=False):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


@pytest.fixture(scope="module")
def byte_level(tiny_llama):
    return load(tiny_llama)


@pytest.fixture(scope="module", params=[{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str)
def sentencepiece(request, tmp_path_factory):
    """Saved as Llama 2's is: with a normaliser that transformers replaces when it loads the file."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "▁ab"]
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b")]
    folder = tmp_path_factory.mktemp("sentencepiece")
    LlamaTokenizer({piece: index for index, piece in enumerate(pieces)}, merges, add_bos_token=True).save_pretrained(
        folder
    )
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    edit_json(folder / "tokenizer.json", pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": spaces})
    edit_json(folder / "tokenizer_config.json", **request.param)
    return load(folder)


@examples(100)
@given(st.lists(st.integers(0, VOCAB - 1), max_size=30), st.booleans())
def test_any_ids_streamed_equal_a_one_shot_decode(byte_level, token_ids, skip):
    ours, theirs = byte_level
    assert "".join(stream(ours, token_ids, skip)) == theirs.decode(token_ids, skip_special_tokens=skip)


@examples(100)
@given(st.lists(st.sampled_from(["a", "b", " ", "界", "🙂", "\n", "<s>", "</s>"]), max_size=12).map("".join))
def test_sentencepiece_ids_and_continuations_equal_transformers(sentencepiece, text):
    ours, theirs = sentencepiece
    token_ids = theirs.encode(text)
    assert ours.encode(text) == token_ids
    prompt = theirs.encode("b")  # a continuation keeps the space that it begins with
    assert theirs.decode(prompt) + "".join(stream(ours, token_ids)) == theirs.decode(prompt + token_ids)


def test_bytes_that_can_never_be_a_character_are_not_held_back(byte_level):
    assert stream(byte_level[0], [0x80] * 500) == ["\ufffd"] * 500 + [""]


@examples(100)
@given(
    st.lists(
        st.sampled_from([*"a\u00e9界🙂\ufffd".encode(), 0xC0, 0xED, 0xA0, 0xF4, 0x90, 0xFF, BOS, EOS]), max_size=20
    )
)
def test_broken_characters_equal_a_one_shot_decode_and_come_at_most_three_bytes_late(byte_level, token_ids):
    ours, theirs = byte_level
    pieces = stream(ours, token_ids, skip_special_tokens=True)
    assert "".join(pieces) == theirs.decode(token_ids, skip_special_tokens=True)
    for count in range(len(token_ids)):
        data = bytes(token_id for token_id in token_ids[:count] if token_id < 256)
        assert len("".join(pieces[:count])) >= len(data[:-3].decode(errors="replace"))


@examples(50)
@given(st.lists(st.text(max_size=4) | st.sampled_from(["<s>", "</s>", "<|end|>"]), max_size=8))
def test_any_text_comes_back_with_only_the_special_tokens_that_a_parser_needs(byte_level, parts):
    ours, theirs = byte_level
    detokenizer = Detokenizer(ours, skip_special_tokens=True, markers=frozenset({END_OF_TURN}))
    text = "".join(parts)
    assert "".join(map(detokenizer.push, theirs.encode(text))) == re.sub("</?s>", "", text)
    assert detokenizer.flush() == ""
