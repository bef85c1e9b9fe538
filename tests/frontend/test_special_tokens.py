"""Special tokens and truncation of texts and pairs, against the tokenizers library."""

from itertools import product

import pytest

from headrace.frontend.tokenizer.tokenizer import Tokenizer
from tests.support.pooling import save_pooling


@pytest.mark.parametrize("limit", [None, 10, 11])
def test_texts_and_pairs_get_special_tokens_and_are_cut_as_the_tokenizers_library_does(tmp_path, limit):
    _, theirs = save_pooling(tmp_path, "bert")
    ours, texts = Tokenizer(tmp_path, {}), ["abcdefghijklm"[:length] for length in (1, 3, 4, 5, 9, 13)]
    for given in [*product(texts), *product(texts, texts)]:
        expected = theirs(*given, truncation=bool(limit), max_length=limit, return_token_type_ids=True)
        framed = ours.special_tokens_for(len(given)).around(tuple(ours.encode_each(given, cut=True)), limit)
        assert framed == (expected["input_ids"], sum(expected["token_type_ids"]))


def test_texts_are_tokenised_only_as_they_are_asked_for(tmp_path):
    save_pooling(tmp_path, "bert")
    encoded = Tokenizer(tmp_path, {}).encode_each(["a" * 200_000, "b" * 200_000, "\ud800"], cut=False)
    assert next(encoded) == [ord("a")] * 200_000
