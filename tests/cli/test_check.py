"""`headrace check`: correct models are within bounds, and wrong outputs fail."""

from functools import partial

import pytest
import torch

from headrace.cli.main import main
from headrace.models import LanguageModel, PoolingModel
from tests.support.engines import DEVICES
from tests.support.pooling import save_modules, save_pooling
from tests.support.rotation import rotate
from tests.support.tiny import random_model, save_tiny

CLASSIFIER = "AutoModelForSequenceClassification"
OVERRIDE = "--json-model-override-args"


def check(folder, dtype, *more, device="cpu"):
    main(["check", str(folder), "--dtype", dtype, "--device", device, "--max-total-tokens", "2048", *more])


@rotate()
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_a_correct_model_is_within_bounds(tmp_path, capsys, model_type, dtype, device):
    save_tiny(tmp_path, model_type)
    check(tmp_path, dtype, device=device)
    printed = capsys.readouterr().out
    assert f"Headrace in {dtype}" in printed and "Within bounds" in printed
    assert ("transformers in bfloat16" if dtype == "bfloat16" else "100.0%") in printed


def test_a_model_with_no_tokenizer_gets_random_ids(tmp_path, capsys):
    random_model().save_pretrained(tmp_path)
    check(tmp_path, "float32")
    assert "Within bounds" in capsys.readouterr().out


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1.001), ("bfloat16", 1.05)])
def test_wrong_logits_fail_the_command(tiny_llama, monkeypatch, capsys, dtype, error):
    logits = LanguageModel.logits
    monkeypatch.setattr(LanguageModel, "logits", lambda model, hidden: logits(model, hidden).mul_(error))
    with pytest.raises(SystemExit, match="1"):
        check(tiny_llama, dtype)
    assert "Outside bounds" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--load-format=dummy"], "Random weights"),
        ([OVERRIDE, '{"intermediate_size": 10000000000}'], "GiB of the host's memory"),
        ([OVERRIDE, '{"intermediate_size": 10000000000}', "--is-embedding"], "GiB of the host's memory"),
        ([OVERRIDE, '{"auto_map": {"AutoModel": "own.Model"}}', "--is-embedding"], "--trust-remote-code"),
    ],
)
def test_what_cannot_be_compared_is_refused(tiny_llama, flags, message):
    with pytest.raises(SystemExit, match=message):
        check(tiny_llama, "float32", *flags)


def save_embedder(folder):
    save_pooling(folder, "bert", max_position_embeddings=90)
    save_modules(folder, {"pooling_mode": "weightedmean"}, torch.nn.Linear(72, 21), normalizes=True)


POOLING = {
    "embeddings of 64 inputs": save_embedder,
    "scores of 64 pairs": partial(
        save_pooling, model_type="bert", auto_class=CLASSIFIER, num_labels=1, max_position_embeddings=90
    ),
    "scores of 64 inputs": lambda folder: random_model("qwen2", CLASSIFIER, num_labels=3).save_pretrained(folder),
}


@rotate()
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("subject", POOLING)
def test_a_correct_pooling_model_is_within_bounds(tmp_path, capsys, subject, dtype, device):
    POOLING[subject](tmp_path)
    check(tmp_path, dtype, device=device)
    printed = capsys.readouterr().out
    assert subject in printed and "Within bounds" in printed


@pytest.mark.parametrize("subject", POOLING)
def test_wrong_vectors_fail_the_command(tmp_path, monkeypatch, capsys, subject):
    POOLING[subject](tmp_path)
    pool = PoolingModel.pool
    monkeypatch.setattr(PoolingModel, "pool", lambda *arguments: pool(*arguments).add_(0.01))
    with pytest.raises(SystemExit, match="1"):
        check(tmp_path, "float32")
    assert "Outside bounds" in capsys.readouterr().out
