"""Real checkpoints, and tiny ones as sentence-transformers saves them, against that library."""

import pytest
import torch
from torch.nn.functional import normalize

from tests.support.engines import open_engine
from tests.support.hub import (
    MINILM,
    MS_MARCO,
    XLM_ROBERTA,
    pinned,
)
from tests.support.pooling import TEXTS, save_pooling, vectors

pytestmark = pytest.mark.slow
SENTENCES = [*TEXTS, "", "Wie spät ist es? 今何時ですか 🙂", "A [SEP] and a <pad> inside.", "A long one. " * 300]


@pytest.fixture(scope="module", autouse=True)
def no_network():
    """These download their models, and need no server."""


@pytest.fixture(scope="module")
def library(installed_clients):
    import sentence_transformers

    return sentence_transformers


def encode(model, texts):
    with open_engine(model, chunked_prefill_size=None) as engine:
        return vectors(engine.encode(texts, truncate=True))


@pytest.mark.parametrize("name", [MINILM, XLM_ROBERTA])
def test_a_real_embedder_gives_its_vectors(library, name):
    expected = library.SentenceTransformer(pinned(name), device="cpu").encode(SENTENCES, convert_to_tensor=True)
    torch.testing.assert_close(encode(pinned(name), SENTENCES), normalize(expected), rtol=0, atol=1e-4)


def test_a_real_cross_encoder_gives_its_scores(library):
    name, pairs = pinned(MS_MARCO), [("What time is it?", text) for text in SENTENCES if text]
    expected = library.CrossEncoder(name, device="cpu").predict(pairs, convert_to_tensor=True)
    with open_engine(name, chunked_prefill_size=None) as engine:
        torch.testing.assert_close(vectors(engine.rerank(pairs, truncate=True)), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("mode", ["cls", "mean", "lasttoken"])
def test_what_it_saves_today_is_read_with_its_dense_module(library, tmp_path, mode):
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    save_pooling(tmp_path / "bert", "bert")
    modules = [Transformer(str(tmp_path / "bert"), max_seq_length=90), Pooling(72, pooling_mode=mode), Dense(72, 21)]
    model = library.SentenceTransformer(modules=modules, device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    expected = model.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(encode(tmp_path / "saved", TEXTS), expected, rtol=0, atol=1e-3)
