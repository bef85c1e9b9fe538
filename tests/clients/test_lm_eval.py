"""lm-eval's command line, once over the server and once over its own transformers back end."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.hub import (
    SMOLLM,
    pinned,
)

pytestmark = pytest.mark.slow

TASKS = Path(__file__).with_name("tasks")
ITEMS = len((TASKS / "items.jsonl").read_text(encoding="utf-8").splitlines())


class Evaluation(NamedTuple):
    scores: dict  # by task and metric
    replies: dict  # by task: one for each request, in the order of the items


@pytest.fixture(scope="module")
def evaluate(installed_clients, tmp_path_factory):
    def evaluate(back_end, model_args, *options):
        output = tmp_path_factory.mktemp(back_end)
        arguments = [sys.executable, "-m", "lm_eval", "run", "--model", back_end, "--model_args", model_args, *options]
        arguments += ["--tasks", "choices,endings", "--include_path", TASKS, "--output_path", output, "--log_samples"]
        environment = {"PYTHONPATH": str(installed_clients), "HF_DATASETS_CACHE": str(output / "datasets")}
        subprocess.run(arguments, cwd=TASKS, env=os.environ | environment, check=True)

        [results] = output.rglob("results_*.json")
        scores, replies = json.loads(results.read_bytes())["results"], {}
        for task in scores:
            [log] = output.rglob(f"samples_{task}_*.jsonl")
            samples = sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])
            replies[task] = [reply for sample in samples for [reply] in sample["resps"]]
        return Evaluation(scores, replies)

    return evaluate


@pytest.fixture(scope="module")
def served(evaluate, server):
    model_args = f"model={SMOLLM},tokenizer={pinned(SMOLLM)},base_url={server.openai_url}/completions,max_retries=1"
    return evaluate("local-completions", model_args, "--batch_size", "4")


@pytest.fixture(scope="module")
def local(evaluate):
    return evaluate("hf", f"pretrained={pinned(SMOLLM)},dtype=float32", "--device", "cpu")


def test_every_choice_has_the_log_likelihood_and_greedy_flag_of_the_hf_back_end(served, local):
    ours, our_flags = zip(*served.replies["choices"], strict=True)
    theirs, their_flags = zip(*local.replies["choices"], strict=True)
    assert len(ours) == 3 * ITEMS
    assert list(map(float, ours)) == pytest.approx(list(map(float, theirs)), abs=1e-3)
    assert our_flags == their_flags and len(set(our_flags)) == 2


def test_generate_until_writes_the_text_of_the_hf_back_end(served, local):
    assert len(served.replies["endings"]) == ITEMS
    assert served.replies["endings"] == local.replies["endings"]


def test_the_scores_equal_those_of_the_hf_back_end(served, local):
    assert served.scores == local.scores
    # Were every answer right, or every answer wrong, equal scores would say little.
    assert 0 < served.scores["choices"]["acc,none"] < 1
    assert 0 < served.scores["endings"]["exact_match,none"] < 1
