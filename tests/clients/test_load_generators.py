"""guidellm and SGLang's load generator, from their command lines. Both make up their prompts."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

pytestmark = pytest.mark.slow

REQUESTS, INPUTS, OUTPUTS = 8, 32, 12


@pytest.fixture
def run(server, installed_clients, tmp_path):
    """Returns what the server has counted meanwhile. A generator that is told no count reports the one it asked for."""

    def totals():
        counted = Counter()
        for family in text_string_to_metric_families(server.get("/metrics").text):
            for sample in family.samples:
                counted[sample.name] += sample.value
        return counted

    def run(module, options):
        before = totals()
        environment = os.environ | {"PYTHONPATH": str(installed_clients), "GUIDELLM__MAX_WORKER_PROCESSES": "1"}
        subprocess.run([sys.executable, "-m", module, *options.split()], cwd=tmp_path, env=environment, check=True)
        added = totals() - before
        return [added[f"sglang:{name}_total"] for name in ("num_requests", "prompt_tokens", "generation_tokens")]

    return run


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm_gets_all_that_it_asks_for(run, server, reference, tmp_path, route):
    counted = run(
        "guidellm",
        f"run --backend kind=openai_http,target={server.url},request_format={route} --profile kind=poisson,rate=4 "
        f"--constraint kind=max_requests,count={REQUESTS} "
        f"--data kind=synthetic_text,prompt_tokens={INPUTS},output_tokens={OUTPUTS}",
    )
    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_bytes())["benchmarks"]
    totals = {"successful": REQUESTS, "errored": 0, "incomplete": 0, "total": REQUESTS}
    assert benchmark["metrics"]["request_totals"] == totals

    inputs = []
    for request in benchmark["requests"]["successful"]:
        body = json.loads(request["request_args"])["body"]
        if not (text := body.get("prompt")):
            [message] = body.get("messages") or body["input"]
            chat = [{"role": "user", "content": message["content"][0]["text"]}]
            text = reference.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        inputs.append(len(reference.tokenizer.encode(text)))
        assert request["input_metrics"]["text_tokens"] == inputs[-1]
        assert request["output_metrics"]["text_tokens"] == OUTPUTS
        assert request["output"] and request["time_to_first_token_ms"] > 0
    assert counted == [REQUESTS, sum(inputs), REQUESTS * OUTPUTS]


@pytest.mark.parametrize("back_end", ["sglang --tokenize-prompt", "sglang", "sglang-oai", "sglang-oai-chat"])
def test_sglangs_generator_gets_all_that_it_asks_for(run, server, tmp_path, back_end):
    requests, inputs, outputs = run(
        "sglang.benchmark.server_traffic",
        f"--backend {back_end} --base-url {server.url} --num-prompts {REQUESTS} --request-rate 4 --warmup-requests 0 "
        f"--dataset-name random-ids --random-input-len {INPUTS} --random-output-len {OUTPUTS} --random-range-ratio 1 "
        "--output-details --output-file report.jsonl",
    )
    report = json.loads((tmp_path / "report.jsonl").read_bytes())
    assert report["errors"] == [""] * REQUESTS
    assert report["output_lens"] == [OUTPUTS] * REQUESTS
    assert (report["completed"], report["total_output_tokens"]) == (requests, outputs) == (REQUESTS, REQUESTS * OUTPUTS)
    assert all(report["generated_texts"]) and min(report["ttfts"]) > 0
    assert report["server_info"]["internal_states"]
    if "--tokenize-prompt" in back_end:  # random ids that are sent as text become other ids
        assert report["total_input_tokens"] == inputs == REQUESTS * INPUTS
