"""Installs the project as users do: with plain pip, no lock, and outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest
from openai import OpenAI
from packaging.requirements import Requirement
from PIL import Image
from pydantic import BaseModel

from tests.multimodal.families import CASES
from tests.support.engines import wait_until
from tests.support.hub import DISTILGPT2, SMOLLM, SMOLLM_BY_NAME, pinned
from tests.support.servers import serve_as_users_do
from tests.support.vision import data_uri

pytestmark = [pytest.mark.install, pytest.mark.timeout(2400)]

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEWEST_PYTHON = "3.15"  # that torch has wheels for
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Capital(BaseModel):
    city: str


class Environment:
    def __init__(self, folder, python):
        self.folder = folder
        subprocess.run([python, "-m", "venv", folder], check=True)

    def run(self, program, *arguments, **options):
        line = [self.folder / "bin" / program, *map(str, arguments)]
        return subprocess.run(line, check=True, text=True, stdout=subprocess.PIPE, **options).stdout

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", "--no-compile", *requirements)
        self.run("pip", "check")
        print(self.run("pip", "freeze"))

    @contextmanager
    def start(self, command, *arguments, **options):
        log = self.folder / f"{command}.log"
        line = [self.folder / "bin/headrace", command, *map(str, arguments)]
        with serve_as_users_do(line, log, **options) as (process, client):
            yield client
            process.terminate()
            process.wait(60)
        assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def new_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, default in (("HF_HOME", "huggingface"), ("PIP_CACHE_DIR", "pip")):  # downloads are kept
        monkeypatch.setenv(name, os.environ.get(name, str(Path.home() / ".cache" / default)))
    for name in ("PYTHONPATH", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    yield lambda python=sys.executable: Environment(tmp_path / "venv", python)
    shutil.rmtree(tmp_path)  # torch's CUDA packages take 5 GB


def lowest(requirements):
    return [re.sub(r">=([\w.]+),.*", r"==\1", each) for each in requirements]


def check_text(environment):
    """Between them, these calls use every dependency."""
    config = Path("flags.yaml")
    config.write_text("device: cpu\nenable-metrics: true\n")
    with environment.start("serve", *SMOLLM_BY_NAME, "--config", config) as server:
        assert server.get("/server_info").json()["kernels"] == "cpu"
        chat = OpenAI(base_url=server.openai_url, api_key="none", max_retries=0).chat.completions
        request = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "max_tokens": 40}
        answer = chat.create(**request).choices[0].message.content
        assert "capital of France is Paris" in answer
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chat.create(**request, stream=True)) == answer
        assert "Paris" in chat.parse(**request, response_format=Capital).choices[0].message.parsed.city
        stopped = chat.create(**request, extra_body={"stop_regex": "P[a-z]+s"})
        assert stopped.choices[0].message.content == answer.partition("Paris")[0]
        tool = {"type": "function", "function": {"name": "capital", "parameters": Capital.model_json_schema()}}
        [call] = chat.create(**request, tools=[tool], tool_choice="required").choices[0].message.tool_calls
        assert json.loads(call.function.arguments).keys() == {"city"}

        refusal = server.post("/v1/chat/completions", json=request | {"temperature": -1})
        assert refusal.status_code == 400 and "temperature" in refusal.text
        assert server.get("/health", headers={"X-Long": "x" * 200_000}).status_code == 431
        assert "sglang:generation_tokens_total" in server.get("/metrics").text
        assert "/v1/chat/completions" in server.get("/openapi.json").json()["paths"]
        assert "<html" in server.get("/").text
        greedy_chat = ("headrace", "chat", "--url", server.url, "--temperature", 0)
        assert "Paris" in environment.run(*greedy_chat, input=QUESTION[0]["content"])
        with environment.start("route", server.url, ready="Routing at") as router:
            wait_until(lambda: all(router.health()))
            assert router.ask("/v1/chat/completions", **request)["choices"][0]["message"]["content"] == answer


def check_images(environment):
    (folder := Path("vision")).mkdir()
    CASES["smolvlm"](folder)
    with environment.start("serve", folder, "--device", "cpu") as server:
        image = {"type": "image_url", "image_url": data_uri(Image.new("RGB", (64, 48), "red"))}
        text = {"type": "text", "text": "Hello"}
        with_image, without = (
            server.ask("/v1/chat/completions", messages=[{"role": "user", "content": content}], max_tokens=1)["usage"]
            for content in ([image, text], [text])
        )
    assert with_image["prompt_tokens"] >= without["prompt_tokens"] + 9  # a tile's


def check_older_tokenizer(environment):
    folder = shutil.copytree(pinned(DISTILGPT2), "older", ignore=shutil.ignore_patterns("tokenizer.json"))
    with environment.start("serve", folder, "--device", "cpu") as server:
        assert server.ask("/tokenize", prompt="Hello world")["tokens"] == [15496, 995]


def check_plot(environment):
    sweep = ["--workload", "C1", "--sweep", 1, "--seconds", 1, "--plot", "sweep.png"]
    environment.run("headrace", "bench", pinned(SMOLLM), "--device", "cpu", *sweep)
    assert Path("sweep.png").read_bytes().startswith(b"\x89PNG")


def test_every_dependency_is_bounded_at_both_ends():
    extras = [each for name, listed in PROJECT["optional-dependencies"].items() if name != "test" for each in listed]
    for requirement in map(Requirement, PROJECT["dependencies"] + extras):
        assert {each.operator for each in requirement.specifier} == {">=", "<"}, requirement


def test_the_wheel_serves_alone_and_takes_images_with_pillow_and_transformers(wheel, new_environment):
    environment = new_environment()
    environment.install(wheel)
    check_text(environment)
    environment.install("pillow", "transformers")
    check_images(environment)


@pytest.mark.slow
def test_the_lowest_versions_serve(wheel, new_environment):
    environment = new_environment()
    environment.install(wheel, *lowest(PROJECT["dependencies"]))
    check_text(environment)
    for extra in ("bench", "media", "older-tokenizers"):  # transformers raises some of the others
        environment.install(f"{wheel}[{extra}]", *lowest(PROJECT["optional-dependencies"][extra]))
    check_images(environment)
    check_older_tokenizer(environment)
    check_plot(environment)


@pytest.mark.slow
def test_the_git_url_serves_on_the_newest_python(new_environment, tmp_path):
    python = shutil.which(f"python{NEWEST_PYTHON}")
    if python is None:
        assert shutil.which("micromamba"), f"This needs python{NEWEST_PYTHON} on the PATH, or micromamba to install it."
        create = ["micromamba", "create", "-qy", "-p", tmp_path / "python", "-c", "conda-forge"]
        subprocess.run([*create, f"python={NEWEST_PYTHON}"], check=True)
        python = tmp_path / "python/bin/python"
    environment = new_environment(python)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    environment.install(f"headrace[bench,media,older-tokenizers] @ git+{ROOT.as_uri()}@{head}")
    check_text(environment)
    check_images(environment)
    check_older_tokenizer(environment)
    check_plot(environment)
