"""Each modality needs only its own packages, and whoever lacks one is told the command that installs it."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from headrace import RequestError, StartupError
from headrace.frontend.multimodal.packages import NEEDED
from headrace.frontend.multimodal.placeholders import Attachment
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.tokenizer_bundle import open_tokenizer_bundle
from tests.multimodal.families import CASES
from tests.support.engines import SMALL
from tests.support.vision import picture

# A module that is None in sys.modules can be neither found nor imported.
WITHOUT = """
import sys
sys.modules.update(dict.fromkeys({absent}))
import numpy as np
import headrace

media = {{"image": np.zeros((30, 30, 3), np.uint8), "audio": np.zeros(4000, np.float32)}}
with headrace.Engine(model_path={folder!r}, **{flags}) as engine:
    for modality, item in media.items():
        try:
            engine.generate(f"<|{{modality}}_1|>", {{"max_new_tokens": 1}}, **{{f"{{modality}}_data": item}})
            print(modality, "is served")
        except headrace.RequestError as error:
            print(error.status, error)
"""


def text_of(folder, **flags):
    return open_tokenizer_bundle(resolve_flags({"model_path": str(folder), **flags}), trusted=True)


def test_the_versions_are_those_of_the_extra():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    named = {package.requirement for packages in NEEDED.values() for package in packages}
    assert named == set(project["optional-dependencies"]["media"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("absent", "served", "command"),
    [(["soundfile", "soxr"], "image", "pip install 'soundfile>="), (["PIL"], "audio", "pip install 'pillow>=")],
)
def test_a_model_with_both_modalities_serves_the_one_whose_packages_are_there(tmp_path, absent, served, command):
    CASES["phi4mm"](tmp_path)
    script = WITHOUT.format(absent=absent, folder=str(tmp_path), flags=SMALL)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    refusal, answer = sorted(run.stdout.splitlines())
    assert answer == f"{served} is served"
    assert refusal.startswith("400") and command in refusal and command in run.stderr


def test_a_model_of_images_asks_for_nothing_that_audio_needs(tiny_qwen, monkeypatch, caplog):
    for module in ("soundfile", "soxr"):
        monkeypatch.setitem(sys.modules, module, None)
    assert text_of(tiny_qwen[0]).bind("<|image_pad|>", [Attachment("image", picture(30, 30))]).media
    assert "pip install" not in caplog.text


@pytest.mark.parametrize(
    ("name", "stand_in", "told"),
    [
        (
            "find_spec",
            lambda module: module != "PIL" or None,
            "not installed.*`pip install 'pillow>=\\S*'`",
        ),
        (
            "version",
            lambda name: "5.9.0.dev0" if name == "transformers" else "12.0",
            "transformers 5.9.0.dev0 is too old. .*`pip install 'transformers>=\\S*'`",
        ),
    ],
    ids=["absent", "too old"],
)
def test_the_operator_and_the_caller_are_told_what_to_install(tiny_qwen, monkeypatch, caplog, name, stand_in, told):
    monkeypatch.setattr(f"headrace.frontend.multimodal.packages.{name}", stand_in)
    with pytest.raises(RequestError, match=told) as refusal:
        text_of(tiny_qwen[0]).bind("<|image_pad|>", [Attachment("image", b"")])
    assert str(refusal.value).partition(": ")[2] in caplog.text
    with pytest.raises(StartupError, match=told):
        text_of(tiny_qwen[0], enable_multimodal=True)
