"""`headrace chat`, through a pty and through pipes."""

import json
import os
import re
import select
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest

from headrace.cli.main import main
from tests.cli.terminal import dead_url, mock_server
from tests.server.agents.support import requests_made, serve_for_agents
from tests.support.engines import wait_until
from tests.support.servers import HEADRACE, command, has_ended, running
from tests.support.vision import data_uri, file_of, picture

PROMPT = ">>> "
CTRL_C, CTRL_D = "\x03", "\x04"
KEY = "secret"


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    with serve_for_agents(tiny_llama, tmp_path_factory.mktemp("chat"), api_key=KEY) as client:
        yield client


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self._descriptor = descriptor
        self._unread = b""

    def press(self, keys):
        os.write(self._descriptor, keys.encode())

    def until(self, text):
        """What was shown before it."""
        deadline = time.monotonic() + 300
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], max(0, deadline - time.monotonic()))[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode().replace("\r\n", "\n")

    def enter(self, line):
        """What was shown between the line and the next prompt."""
        self.press(line + "\r")
        return re.sub(r"\x1b\[\?2004[hl]\r?", "", self.until(PROMPT)).partition("\n")[2]


@contextmanager
def terminal(arguments):
    ours, theirs = os.openpty()
    environment = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    with running(arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment, is_terminal=True) as process:
        os.close(theirs)
        try:
            screen = Terminal(process, ours)
            screen.until(PROMPT)
            yield screen
        finally:
            os.close(ours)


def chat_with(server, *arguments):
    return [*HEADRACE, "chat", "--url", server.url, "--api-key", KEY, *arguments]


def piped(arguments, text):
    return subprocess.run(arguments, input=text, capture_output=True, timeout=300)


def prompt_for(server, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return server.ask("/tokenize", messages=messages)["tokens"]


def events(*deltas, finish_reason="stop"):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish_reason}]
    return 200, "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)


def test_a_conversation_is_remembered_until_it_is_cleared(server, script):
    system = ("system", "Be brief.")
    with terminal(chat_with(server, "--system", system[1])) as screen, requests_made() as requests:
        script.say("Hello.")
        shown = screen.enter("Hi é")
        first = prompt_for(server, system, ("user", "Hi é"))
        assert shown.startswith("Hello.\n") and f"{len(first)} tokens in, 7 out" in shown
        assert screen.enter("") == "" and "/image" in screen.enter("/nonsense")
        screen.enter("/usr/bin is what?")
        assert "context length is 1024" in (refusal := screen.enter("x" * 1100)) and "/clear" in refusal
        screen.enter("/clear")
        screen.enter("\x1b[200~two\rlines\x1b[201~")  # as a terminal pastes
        screen.press("/exit\r")
        assert screen.process.wait(60) == 0
    second = prompt_for(server, system, ("user", "Hi é"), ("assistant", "Hello."), ("user", "/usr/bin is what?"))
    last = prompt_for(server, system, ("user", "two\nlines"))
    assert [requests[index].prompt for index in (0, 1, -1)] == [first, second, last] and len(requests) == 4


def test_reasoning_is_dim_ctrl_c_stops_only_the_reply_and_ctrl_d_leaves(server, script, forward_hook):
    with terminal(chat_with(server)) as screen:
        script.say("<think>hm</think>Yes.")
        thought, answer, _ = screen.enter("Well?").split("\n", 2)
        assert re.fullmatch(r"(\x1b\[2m[hm]+\x1b\[0m)+", thought) and answer == "Yes."

        script.say("z" * 900)
        forward_hook.delay, before = 0.1, forward_hook.steps
        screen.press("Go on\r")
        screen.until("zz")
        screen.press(CTRL_C)
        assert "Traceback" not in screen.until(PROMPT)
        wait_until(lambda: server.load()["running"] == 0)
        assert forward_hook.steps - before < 900

        forward_hook.delay = 0
        script.say("Fine.")
        with requests_made() as requests:
            assert screen.enter("Enough").startswith("Fine.\n")
        assert re.search(r"Go on.*assistant: z+<\|end.*Enough", detokenized(server, requests[0].prompt), re.DOTALL)
        screen.press(CTRL_D)
        assert screen.process.wait(60) == 0


def detokenized(server, tokens):
    return server.ask("/detokenize", tokens=tokens, skip_special_tokens=False)["text"]


def test_neither_a_reply_nor_an_error_can_drive_the_terminal():
    hostile = "\x1b]0;title\x07\x9b2J\r\x08[red]a[/b] :smile:\tb"
    harmless = r"\x1b]0;title\x07\x9b2J\x08[red]a[/b] :smile:"
    replies = [events({"reasoning_content": hostile}, {"content": hostile}), (400, {"error": {"message": hostile}})]
    with mock_server(lambda _: replies.pop(0)) as url, terminal([*HEADRACE, "chat", "--url", url]) as screen:
        shown = screen.enter("one") + screen.enter("two")
    plain = re.sub(r"\x1b\[(0|2|31)m", "", shown)
    assert plain.replace(" ", "").count(harmless.replace(" ", "")) == 3
    assert f"\n{harmless}\tb\n" in plain and re.sub("[\n\t]", "", plain).isprintable()


def test_an_image_goes_with_the_next_message_only_and_a_failed_message_is_forgotten(tmp_path):
    (tmp_path / "a cat.png").write_bytes(file_of(image := picture(9, 9)))
    replies = [
        (400, {"error": "No images."}),
        events({"content": "A cat."}),
        events({"content": "Y"}, finish_reason=None),
    ]
    bodies = []
    with (
        mock_server(lambda body: bodies.append(body) or replies.pop(0)) as url,
        terminal([*HEADRACE, "chat", "--url", url, "--image", str(tmp_path / "a cat.png")]) as screen,
    ):
        assert "No images." in screen.enter("First")
        assert "No such file" in screen.enter("/image missing.png")
        screen.enter(f"/image '{tmp_path}/a cat.png'")
        screen.enter("What?")
        assert "before it was complete" in screen.enter("Sure?")
    part = {"type": "image_url", "image_url": {"url": data_uri(image)}}
    assert bodies[0]["messages"][0]["content"][0] == part
    assert bodies[2]["messages"] == [
        {"role": "user", "content": [part, {"type": "text", "text": "What?"}]},
        {"role": "assistant", "content": "A cat."},
        {"role": "user", "content": "Sure?"},
    ]


def test_piped_text_is_one_message_and_only_its_answer_is_output(server, script):
    script.say("<think>hm</think>界\tYes.")
    sampling = ["--temperature", "0.5", "--top-k", "7", "--top-p", "0.9", "--min-p", "0.1", "--seed", "4"]
    with requests_made() as requests:
        finished = piped(chat_with(server, *sampling), "/exit\r\n\r\né\r\n".encode("utf-16"))
    assert (finished.returncode, finished.stdout.decode()) == (0, "界\tYes.\n") and finished.stderr.startswith(b"hm\n")
    [request] = requests
    assert request.prompt == prompt_for(server, ("user", "/exit\n\né"))
    fields = request.sampling
    assert (fields.temperature, fields.top_k, fields.top_p, fields.min_p, fields.sampling_seed) == (0.5, 7, 0.9, 0.1, 4)


def test_a_reply_that_the_server_aborts_is_an_error_for_a_script():
    with mock_server(lambda body: events({"content": "Hal"}, finish_reason="abort")) as url:
        finished = piped([*HEADRACE, "chat", "--url", url], b"Hi")
    assert (finished.returncode, finished.stdout) == (1, b"Hal\n") and b"aborted" in finished.stderr


def test_a_model_of_its_own_answers_as_a_server_does_and_leaves_no_process(server, tiny_llama):
    expected = server.ask(
        "/v1/chat/completions", input_ids=server.ask("/tokenize", prompt="user: Hi<|end|>assistant: ")["tokens"],
        messages=[{"role": "user", "content": "Hi"}], max_tokens=30, seed=5,
    )["choices"][0]["message"]["content"]  # fmt: skip
    with terminal(command("chat", tiny_llama, "--seed", "5", "--max-tokens", "30")) as screen:
        [engine] = psutil.Process(screen.process.pid).children()
        shown = screen.enter("Hi").rpartition("\n\x1b[2m")[0]
        screen.press(CTRL_D)
        assert screen.process.wait(60) == 0 and has_ended(engine)
    restored = re.sub(r"\\x([01789][0-9a-f])", lambda escape: chr(int(escape[1], 16)), shown)
    assert restored == expected.replace("\r", "").removesuffix("\n")


def test_what_cannot_work_ends_in_one_line(server, tiny_llama, tmp_path, monkeypatch):
    right = ["--url", server.url, "--api-key", KEY]
    with dead_url() as url:
        for words, arguments, text in [
            (f"Cannot reach {url}", ["--url", url.removeprefix("http://")], "Hi"),
            ("refused the API key", ["--url", server.url, "--api-key", "wrong"], "Hi"),
            ("/wrong/v1/models answered 404", ["--url", f"{server.url}/wrong", "--api-key", KEY], "Hi"),
            ("--url must be like", ["--url", "http://[oops"], "Hi"),
            ("context length is 1024", right, "x" * 1100),
            ("missing", [*right, "--adapter", "missing"], "Hi"),
            ("The input is empty", right, "\n"),
            ("temperature", [str(tiny_llama), "--temperature", "-1"], "Hi"),
            ("--port is for `headrace serve`", [str(tiny_llama), "--port", "1"], "Hi"),
            ("Name a model", [], "Hi"),
        ]:
            (tmp_path / "message").write_text(text)
            with (tmp_path / "message").open() as file, pytest.raises(SystemExit) as ending:
                monkeypatch.setattr("sys.stdin", file)
                main(["chat", *arguments])
            [line] = ending.value.code.splitlines()
            assert words in line
