"""Runs each file in examples/ as its reader would, and checks what it prints."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from headrace import Engine
from tests.clients.reference import Reference
from tests.launch.cluster.hosts import lone_host
from tests.support.hub import (
    SMOLLM,
    pinned,
)
from tests.support.servers import command, serve_as_users_do

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_as_users_do(command("serve", pinned(SMOLLM)), tmp_path_factory.mktemp("server") / "log") as (_, client):
        yield client


def run(name, *arguments, host=None, **environment):
    line = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    if host:
        return host.run(*line).splitlines()
    environment = os.environ | environment | {"no_proxy": "127.0.0.1"}
    return subprocess.check_output(line, env=environment, text=True, timeout=300).splitlines()


def test_every_example_is_run_here():
    names = re.findall(r'run\("(\w+)"', Path(__file__).read_text())
    assert set(names) == {path.stem for path in EXAMPLES.glob("*.py")}


@pytest.mark.slow
def test_the_offline_batch_answers_in_order_and_streams():
    assert run("offline_batch", pinned(SMOLLM)) == [
        "The capital of France is Paris (2 tokens)",
        "Water is made of hydrogen and oxygen (2 tokens)",
        "The largest planet in the solar system is Jupiter (2 tokens)",
        "Streamed: one, two, three, four, five, six,",
    ]


@pytest.mark.slow
def test_the_logits_processor_holds_each_request_to_its_own_limit():
    replies = dict(line.split(": ", 1) for line in run("logits_processor", pinned(SMOLLM)))
    uses = {name: len(re.findall(r" no\b", text)) for name, text in replies.items()}
    assert uses == {"no limit": 8, "limit 3": 3, "limit 1": 1}


@pytest.mark.slow
def test_scoring_prints_the_log_likelihoods_of_transformers_and_the_right_labels():
    *sentences, banana, tiger = run("scoring", pinned(SMOLLM))
    reference = Reference(pinned(SMOLLM))
    assert len(sentences) == 2
    for line in sentences:
        sentence, printed = line.split(" log-likelihood=")
        first, space, rest = sentence.partition(" ")
        # The example runs in the checkpoint's bfloat16, and the reference in float32.
        assert float(printed) == pytest.approx(sum(reference.logprobs(first, space + rest)), rel=0.02)
    assert re.fullmatch(r"Banana: animal=0\.0\d+ fruit=(0\.9\d+|1\.000)", banana)
    assert re.fullmatch(r"Tiger: animal=(0\.9\d+|1\.000) fruit=0\.0\d+", tiger)


@pytest.mark.slow
def test_the_policy_gradient_loop_raises_its_reward_on_the_trainers_own_logprobs():
    rounds = [dict(field.split("=") for field in line.split()) for line in run("policy_gradient")]
    assert [each["version"] for each in rounds] == ["default", *map(str, range(1, 30))]
    assert float(rounds[0]["reward"]) < 0.2 and float(rounds[-1]["reward"]) > 0.7
    assert max(float(each["gap"]) for each in rounds) < 1e-3


@pytest.mark.slow
def test_structured_output_follows_the_schema_and_the_pattern(server):
    printed = run("openai_structured_output", OPENAI_BASE_URL=server.openai_url)
    assert printed == ["Person(age=34, city='Lima')", "Year: 1969"]


@pytest.mark.slow
def test_the_tool_loop_calls_the_function_and_answers_with_its_result(server):
    call, *answer = run("openai_tools", OPENAI_BASE_URL=server.openai_url)
    assert call == "Call: get_temperature {'city': 'Cairo'}"
    assert answer[0].startswith("Answer:") and "31 degrees" in " ".join(answer)


@pytest.mark.slow
def test_the_anthropic_client_counts_streams_and_uses_the_tool(server):
    count, answer, use = run("anthropic_messages", ANTHROPIC_BASE_URL=str(server.base_url))
    expected = Reference(pinned(SMOLLM)).chat([{"role": "user", "content": "What is the capital of France?"}])
    assert (count, answer) == (f"Prompt tokens: {expected.prompt_tokens}", f"Answer: {expected.text}")
    assert use == "Tool use: get_temperature {'city': 'Oslo'}"


@pytest.mark.slow
def test_ray_data_completes_each_row_as_a_plain_engine_does(tiny_llama, tmp_path):
    pytest.importorskip("ray.data", reason="needs Ray Data, which `make test-all` installs")
    with lone_host(tmp_path) as host:
        printed = run("ray_data_batch", tiny_llama, host=host)
    countries = ["Egypt", "France", "Italy", "Japan", "Kenya", "Norway", "Peru", "Spain"]
    prompts = [f"The capital of {country} is" for country in countries]
    with Engine(model_path=tiny_llama) as engine:
        replies = engine.generate(prompts, {"temperature": 0, "max_new_tokens": 8, "stop": "."})
    assert len({reply["text"] for reply in replies}) > 1
    assert sorted(printed) == [f"{prompt}: {reply['text']!r}" for prompt, reply in zip(prompts, replies, strict=True)]
