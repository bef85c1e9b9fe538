import pytest

from headrace.launch.cli import main
from headrace.models import LanguageModel
from tests.support.engines import DEVICES
from tests.support.tiny import random_model, save_tiny


def check(folder, dtype, *more, device="cpu"):
    main(["check", str(folder), "--dtype", dtype, "--device", device, "--max-total-tokens", "2048", *more])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_a_sound_model_is_within_bounds(tmp_path, capsys, model_type, dtype, device):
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
    ("flag", "message"), [("--is-embedding", "models that generate"), ("--load-format=dummy", "Random weights")]
)
def test_what_cannot_be_compared_is_refused(tiny_llama, flag, message):
    with pytest.raises(SystemExit, match=message):
        check(tiny_llama, "float32", flag)
