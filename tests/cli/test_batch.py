"""`headrace batch`. The expected answers are those of the same requests, sent to a server one at a time."""

import json
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

import psutil
import pytest

from headrace.cli.main import main
from headrace.launch.args.resolve import option
from tests.cli.terminal import dead_url, mock_server
from tests.support.engines import SMALL, wait_until
from tests.support.pooling import save_pooling
from tests.support.servers import HEADRACE, has_ended, run_to_end, running, serve_in_process, strict_json

SOME_FAILED = 3
ENGINE_FLAGS = [word for name, value in SMALL.items() for word in (option(name), str(value))]
ROWS_WITHOUT_SETTINGS = (  # as the first release wrote them
    b'{"id":"batch_req_eb8c5b3f416eb2c69a6e578a95b8fcf0","custom_id":null,"response":null,"error":{"code":"invalid'
    b'_request","message":"Line 2: Expected `object`, got `array`. A request has custom_id, method (POST), url and'
    b' body.","line":2}}\n'
    b'{"id":"batch_req_b29cb7b80441112bbd580addd4fef5a8","custom_id":"a","response":{"status_code":200,"request_id'
    b'":"batch_req_b29cb7b80441112bbd580addd4fef5a8","body":{"choices":[{"text":"a and"}]}},"error":null}\n'
)


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serve_in_process(tiny_llama) as client:
        yield client


class Files:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.arguments = ["batch", str(self.input), "-o", str(self.output)]

    def write(self, lines):
        self.input.write_bytes(
            b"".join((each if isinstance(each, bytes) else json_line(each)) + b"\n" for each in lines)
        )

    def run(self, url, *arguments):
        """The exit status, or the one line that it has left with."""
        try:
            return main([*self.arguments, "--url", url, *arguments]) or 0
        except SystemExit as outcome:
            return outcome.code

    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def rows(self):
        return list(map(strict_json, self.output.read_text().splitlines()))

    def answers(self):
        rows = self.rows()
        names = [row["custom_id"] for row in rows if row["custom_id"] is not None]
        assert len(set(names)) == len(names) and len({row["id"] for row in rows}) == len(rows)
        return {row["custom_id"]: essence(row["response"]["body"]) for row in rows if row["error"] is None}


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def json_line(line):
    return json.dumps(line, ensure_ascii=False).encode()


def request(name, url="/v1/completions", **body):
    if url == "/v1/completions":
        body = {"prompt": f"{name} and", "max_tokens": 6, "seed": 1, "ignore_eos": True} | body
    return {"custom_id": str(name), "method": "POST", "url": url, "body": body}


def essence(body):
    """What is left without ids, times and counts of cached tokens."""
    if "output" in body:
        return [item["content"] for item in body["output"]]
    return body.get("choices") or body["data"]


def alone(server, lines):
    return {line["custom_id"]: essence(server.ask(line["url"], **line["body"])) for line in lines}


def echo(body):
    return 200, {"choices": [{"text": body["prompt"]}]}


def echoes(lines):
    return {line["custom_id"]: essence(echo(line["body"])[1]) for line in lines}


def test_each_route_that_generates_gives_a_row_in_openais_format(server, files):
    lines = [
        request("text", n=2, logprobs=2),
        request("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "é"}], max_tokens=9, seed=3),
        request("response", "/v1/responses", input="one", max_output_tokens=16, temperature=0),
    ]
    files.write(lines)
    assert files.run(server.openai_url) == 0
    assert files.answers() == alone(server, lines)
    for row in files.rows():
        assert list(row) == ["id", "custom_id", "response", "settings", "error"]
        assert row["id"].startswith("batch_req_")
        body = row["response"]["body"]
        assert row["response"] == {"status_code": 200, "request_id": body["id"], "body": body}


def test_an_embedder_answers_behind_its_key(tmp_path, files, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    save_pooling(tmp_path / "bert", "bert")
    files.write(lines := [request(text, "/v1/embeddings", input=[text, "two"]) for text in ("one", "界")])
    with serve_in_process(tmp_path / "bert", api_key="right", chunked_prefill_size=None) as server:
        assert "needs a key" in files.run(server.url)
        assert "refused the API key" in files.run(server.url, "--api-key", "wrong")
        assert files.rows() == [] and files.run(server.url, "--api-key", "right") == 0
        assert files.answers() == alone(server, lines)


def test_a_bad_line_gets_an_error_row_with_its_number_and_harms_no_other(server, files, capsys):
    bad = [
        (b'{"custom_id": "cut", "body": {', None, "invalid_json_line", "truncated"),
        (b"[]", None, "invalid_request", "Expected `object`"),
        (b"[]", None, "invalid_request", "Expected `object`"),
        (b"[" * 100_000, None, "invalid_json_line", "recursion"),
        (json_line(request("bytes")).replace(b"and", b"caf\xe9"), "bytes", "invalid_encoding", "UTF-8"),
        (json_line(request("cafe")).replace(b"cafe", b"caf\xe9"), None, "invalid_encoding", "UTF-8"),
        (request("good 0", prompt="another"), None, "duplicate_custom_id", "Line 1 has the custom_id 'good 0'"),
        (request("good 0"), None, "duplicate_custom_id", "Line 1 has"),
        (request(0) | {"custom_id": 7}, None, "invalid_request", "$.custom_id"),
        (request("get") | {"method": "GET"}, "get", "invalid_request", "$.method"),
        (request("extra") | {"bdy": {}}, "extra", "invalid_request", "bdy"),
        (request("list") | {"body": []}, "list", "invalid_request", "body must be an object"),
        (request("flush", "/flush_cache"), "flush", "invalid_url", "/v1/chat/completions"),
        (request("stream", stream=True), "stream", "invalid_request", "stream"),
        (request("cold", temperature=-1), "cold", "http_400", "temperature"),
        (request("long", prompt="x" * 2000), "long", "http_400", "context length"),
    ]
    good = [request(f"good {index}") for index in range(len(bad))]
    files.write(line for first, (second, *_) in zip(good, bad, strict=True) for line in (first, b" ", second))
    assert files.run(server.url) == SOME_FAILED
    assert files.answers() == alone(server, good)
    errors = {row["error"]["line"]: row for row in files.rows() if row["error"]}
    assert sorted(errors) == list(range(3, 3 * len(bad) + 1, 3))
    for (number, row), (_, name, code, words) in zip(sorted(errors.items()), bad, strict=True):
        assert (row["custom_id"], row["error"]["code"]) == (name, code)
        assert row["error"]["message"].startswith(f"Line {number}: ") and words in row["error"]["message"]
        assert (row["response"] and row["response"]["status_code"]) == (400 if code == "http_400" else None)
    assert "16 answered, 16 failed" in capsys.readouterr().err

    before = files.output.read_bytes()
    with dead_url() as url:  # nothing is left to ask
        assert files.run(url) == SOME_FAILED and files.output.read_bytes() == before


@pytest.mark.parametrize(
    ("encoding", "between"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-8", "\n\n \t\n"), ("utf-8", "\n\ufeff")],
)
def test_how_the_input_was_saved_changes_nothing_even_between_two_runs(files, encoding, between):
    lines = [request(name) for name in ("é😀", "a\u2028b", "c\x85d\u2029", "\ufffd")]
    with mock_server(echo) as url:
        files.write(lines[:2])
        assert files.run(url) == 0
        files.input.write_bytes(between.join(json_line(line).decode() for line in lines).encode(encoding))
        assert files.run(url) == 0 and files.answers() == echoes(lines)


@pytest.mark.slow
def test_a_killed_batch_takes_its_engine_along_and_resumes_with_no_line_lost_or_repeated(server, tiny_llama, files):
    files.write(lines := [request(index, max_tokens=1 + index % 40) for index in range(80)])
    arguments = [*HEADRACE, *files.arguments, "--model", str(tiny_llama), *ENGINE_FLAGS]
    with running([*arguments, "--concurrency", "1"]) as first:
        wait_until(lambda: files.count() >= 5 or first.poll() is not None, seconds=300)
        [engine] = psutil.Process(first.pid).children()
        first.kill()
    wait_until(lambda: has_ended(engine))
    kept = files.output.read_bytes().rpartition(b"\n")[0]
    assert first.returncode == -signal.SIGKILL and 5 <= files.count() < len(lines)

    second = run_to_end(arguments)
    assert second.returncode == 0 and second.stdout == "" and "Resuming" in second.stderr, second.stderr
    assert files.output.read_bytes().startswith(kept) and files.answers() == alone(server, lines)


def test_wherever_the_output_was_cut_only_the_missing_lines_are_sent(files):
    files.write(lines := [request("界"), request("é")])
    asked = []
    with mock_server(lambda body: asked.append(body) or echo(body)) as url:
        files.run(url, "--concurrency", "1")
        whole = files.output.read_bytes()
        first = whole.index(b"\n")
        for cut in (1, 9, whole.index("界".encode()) + 1, first - 1, first, first + 1, first + 30, len(whole) - 2):
            files.output.write_bytes(whole[:cut])
            asked.clear()
            assert files.run(url, "--concurrency", "1") == 0 and files.output.read_bytes() == whole
            assert asked == [line["body"] for line in lines[cut >= first :]]


def test_a_changed_input_is_refused_but_one_that_is_reordered_or_longer_goes_on(files):
    first, second, third = map(request, "abc")
    with mock_server(echo) as url:
        files.write([first, second])
        files.run(url, "--concurrency", "1")
        before = files.output.read_bytes()
        for changed in ([first, request("b", max_tokens=7), third], [first, third]):
            files.write(changed)
            assert f"Line 2 of {files.output} (custom_id 'b')" in files.run(url)
            assert files.output.read_bytes() == before
        files.write([third, second, first])
        assert files.run(url) == 0 and files.answers() == echoes([first, second, third])


def test_rows_of_another_model_are_refused_also_when_none_is_missing(files):
    files.write(lines := [request("a")])
    with mock_server(echo) as url, mock_server(echo, lambda: "other") as other:
        files.run(url)
        before = files.output.read_bytes()
        for asked in (lines, [*lines, request("b")]):
            files.write(asked)
            assert "from the model stand-in, and not other" in files.run(other) and files.output.read_bytes() == before
        assert files.run(url) == 0 and files.count() == 2


def test_a_server_that_comes_back_with_another_model_stops_the_batch(files):
    files.write([request("a"), request("b")])
    names = ["first"]

    def answer(body):
        if body["prompt"] == "b and" and len(names) == 1:
            return names.append("second")
        return echo(body)

    with mock_server(answer, lambda: names[-1]) as url:
        assert "began with the model first, and not second" in files.run(url, "--concurrency", "1")
    assert list(files.answers()) == ["a"]


def test_a_model_that_is_loaded_here_is_known_by_its_files_and_flags(server, tiny_llama, files, tmp_path):
    def run(folder, *arguments):
        """Nothing is missing, so nothing is loaded."""
        try:
            return main([*files.arguments, "--model", str(folder), *arguments]) or 0
        except SystemExit as outcome:
            return outcome.code

    files.write([request("a")])
    assert run(tiny_llama, *ENGINE_FLAGS) == 0
    before, moved = files.output.read_bytes(), shutil.copytree(tiny_llama, tmp_path / "moved")
    (template := tmp_path / "template.jinja").write_text("{{ messages }}")
    assert run(moved, "--context-length", "99", "--speculative-algorithm", "NGRAM") == 0 and files.run(server.url) == 0
    for arguments in (
        ["--dtype", "bfloat16"],
        ["--quantization", "int8"],
        ["--preferred-sampling-params", '{"top_k": 1}'],
        ["--json-model-override-args", '{"rms_norm_eps": 1}'],
    ):
        assert f"are from {arguments[0]}" in run(moved, *arguments)
    assert "chat template" in run(moved, "--chat-template", str(template))
    weights = moved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    assert f"the model {tiny_llama}, and not {moved}" in run(moved) and files.output.read_bytes() == before


def test_new_weights_on_the_server_stop_a_batch_and_its_resumption(tiny_llama, files, forward_hook):
    files.write(request(index) for index in range(9))
    with serve_in_process(tiny_llama, allow_admin_without_key=True) as server, ThreadPoolExecutor() as threads:
        forward_hook.delay = 0.05
        outcome = threads.submit(files.run, server.url, "--concurrency", "1")
        wait_until(files.count)
        server.ask("/update_weight_version", new_version="2", abort_all_requests=False)
        assert "--weight-version 'default', and not '2'" in outcome.result()
        assert "--weight-version 'default', and not '2'" in files.run(server.url)
    assert {row["response"]["body"]["metadata"]["weight_version"] for row in files.rows()} == {"default"}


def test_an_output_whose_rows_record_no_settings_resumes(files, capsys):
    files.write(lines := [request("a"), b"[]", request("b")])
    files.output.write_bytes(ROWS_WITHOUT_SETTINGS)
    asked = []
    with mock_server(lambda body: asked.append(body) or echo(body)) as url:
        assert files.run(url) == SOME_FAILED and asked == [lines[2]["body"]]
    assert files.output.read_bytes().startswith(ROWS_WITHOUT_SETTINGS) and files.answers() == echoes(lines[::2])
    assert "record no model" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b'{"a": 1}\n{"id":"batch_req_',
        b"\x89PNG\r\n\xff",
        b'{"id":"batch_req_1\n\n',
        json_line(request("a")),
    ],
)
def test_an_output_that_is_some_other_file_is_left_as_it_is(files, content):
    files.write([request("a")])
    files.output.write_bytes(content)
    with dead_url() as url:
        assert "line 1 is not a row of a batch" in files.run(url) and files.output.read_bytes() == content


def test_what_cannot_work_ends_in_one_line(files, tmp_path):
    with dead_url() as url:
        assert "Cannot read" in files.run(url) and not files.output.exists()
        files.write([b""])
        assert "has no requests" in files.run(url)
        files.write([request("a")])
        (tmp_path / "link").hardlink_to(files.input)
        (tmp_path / "config").write_text("concurrency: 4")
        for words, arguments in [
            ("the input itself", ["-o", str(files.input)]),
            ("the input itself", ["-o", str(tmp_path / "link")]),
            ("not a regular file", ["-o", str(tmp_path)]),
            ("Cannot write", ["-o", str(tmp_path / "missing/out")]),
            ("--concurrency is 0", ["--concurrency", "0"]),
            ("--retry-seconds is nan", ["--retry-seconds", "nan"]),
            ("sets concurrency", ["--config", str(tmp_path / "config")]),
            ("--dtype cannot be given with --url", ["--dtype", "float32"]),
            ("A model cannot be given with --url", ["--model", "any"]),
            (f"Cannot reach {url}", []),
        ]:
            [line] = files.run(url, *arguments).splitlines()
            assert words in line
    assert files.input.read_bytes() == json_line(request("a")) + b"\n" and files.rows() == []


def test_a_second_run_on_one_output_is_refused_and_ctrl_c_says_how_to_go_on(files):
    files.write(lines := [request("a"), request("b")])
    released = threading.Event()
    with mock_server(lambda body: (body["prompt"] == "a and" or released.wait()) and echo(body)) as url:
        arguments = [*HEADRACE, *files.arguments, "--url", url]
        with running(arguments, fork=False, stderr=subprocess.PIPE, text=True) as first:
            wait_until(files.count, seconds=120)
            assert "Another batch is writing" in files.run(url)
            first.send_signal(signal.SIGINT)
            _, log = first.communicate(timeout=60)
            assert log.endswith("Stopped at 1 of 2. The same command resumes from there.\n")
        released.set()
        assert first.returncode == 130 and files.run(url) == 0 and files.answers() == echoes(lines)


def test_a_servers_transient_error_is_never_a_lines_answer(files):
    errors = [None, (503, {"error": "full"}), (429, {}), (502, "<html>"), (200, '{"choices": [')]
    files.write(lines := [request(index, seed=index) for index in range(len(errors))])
    tries = Counter()

    def answer(body):
        tries[body["seed"]] += 1
        return errors[body["seed"]] if tries[body["seed"]] < 3 else echo(body)

    with mock_server(answer) as url:
        assert files.run(url) == 0 and files.answers() == echoes(lines)
    assert set(tries.values()) == {3}


def test_a_line_that_is_never_answered_holds_up_no_other_and_is_left_for_the_next_run(files):
    files.write(lines := list(map(request, range(8))))
    with mock_server(lambda body: (503, {"error": "No room."}) if body["prompt"] == "1 and" else echo(body)) as url:
        outcome = files.run(url, "--retry-seconds", "0.2", "--concurrency", "2")
    assert "Line 2 got no answer" in outcome and "No room." in outcome
    assert len(files.rows()) == 7
    with mock_server(echo) as url:
        assert files.run(url) == 0 and files.answers() == echoes(lines)


def test_a_request_that_an_operator_aborts_is_sent_again(server, files, forward_hook):
    lines = [
        request("text", max_tokens=40),
        request("agent", "/v1/responses", input="x", max_output_tokens=40, top_k=1),
    ]
    files.write(lines)
    forward_hook.delay = 0.1

    def abort():
        wait_until(lambda: server.load()["running"] == 2)
        server.post("/abort_request", json={"abort_all": True})
        forward_hook.delay = 0

    threading.Thread(target=abort).start()
    assert files.run(server.url) == 0 and files.answers() == alone(server, lines)


def test_by_default_the_engine_is_full_and_as_many_again_wait(server, files, forward_hook):
    max_running = SMALL["max_running_requests"]
    files.write(request(index, max_tokens=60) for index in range(2 * max_running + 5))
    forward_hook.delay = 0.2
    with ThreadPoolExecutor() as threads:
        outcome = threads.submit(files.run, server.url)
        try:
            wait_until(lambda: itemgetter("running", "waiting")(server.load()) == (max_running, max_running))
        finally:
            forward_hook.delay = 0
    assert outcome.result() == 0


def test_so_many_requests_are_in_flight_as_asked_and_no_more(files):
    files.write(map(request, range(12)))
    together, inside, most = threading.Barrier(4, timeout=60), set(), []

    def answer(body):
        inside.add(body["prompt"])
        together.wait()
        time.sleep(0.05)
        most.append(len(inside))
        inside.remove(body["prompt"])
        return echo(body)

    with mock_server(answer) as url:
        assert files.run(url, "--concurrency", "4") == 0 and max(most) == 4


@pytest.mark.slow
def test_an_engine_that_dies_ends_the_batch_in_one_line_with_no_error_row(tiny_llama, files):
    files.write(request(index, max_tokens=200) for index in range(500))
    arguments = [*HEADRACE, *files.arguments, "--model", str(tiny_llama), *ENGINE_FLAGS]
    with running(arguments, fork=False, stderr=subprocess.PIPE, text=True) as process:
        wait_until(files.count, seconds=300)
        psutil.Process(process.pid).children()[0].kill()
        _, log = process.communicate(timeout=60)
    assert process.returncode == 1 and "was killed" in log.splitlines()[-1] and "Traceback" not in log
    assert 0 < len(files.answers()) == len(files.rows()) < 500


@pytest.mark.slow
def test_memory_does_not_grow_with_the_input(files):
    def peak(count):
        files.write(request(index, prompt="x" * 50_000) for index in range(count))
        files.output.unlink(missing_ok=True)
        arguments = [*HEADRACE, *files.arguments, "--concurrency", "4", "--url"]
        with mock_server(echo) as url, running([*arguments, url], fork=False) as started:
            process, most = psutil.Process(started.pid), 0
            while not has_ended(process):
                most = max(most, process.memory_info().rss)
                time.sleep(0.02)
        assert files.count() == count
        return most

    assert peak(2000) < peak(200) + (15 << 20)  # the input grows by 90 MB
