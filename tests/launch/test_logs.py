"""JSON logs and request logging."""

import json
import logging
import socket

import pytest

from tests.support.engines import greedy, open_engine, wait_until
from tests.support.servers import command, serve_as_users_do

PROMPT = "a private matter\n[00:00:00] a forged line"


def test_with_json_logs_every_line_of_both_processes_is_an_object(tiny_llama, tmp_path):
    arguments = command("serve", tiny_llama, "--log-requests", log_format="json", decode_log_interval=10)
    with serve_as_users_do(arguments, log := tmp_path / "log") as (_, server):
        reply = server.ask("/generate", text=PROMPT, sampling_params=greedy(35), rid="mine")
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(b"not HTTP\r\n\r\n")
            wait_until(lambda: "Invalid HTTP" in log.read_text())
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert all(entry.keys() >= {"time", "level", "logger", "message"} for entry in entries)
    received, finished = (entry for entry in entries if entry.get("rid") == "mine")
    assert received["prompt"] == f"<s>{PROMPT}" and received["sampling_params"]["max_new_tokens"] == 35
    assert finished["completion_tokens"] == len(reply["output_ids"]) and finished["finish_reason"] == "length"
    assert [entry["running"] for entry in entries if "tokens_per_second" in entry] == [1, 1, 1]


@pytest.mark.parametrize(
    ("flags", "lines", "shown"),
    [({}, 0, False), ({"log_requests": True, "log_requests_level": 1}, 2, False), ({"log_requests": True}, 2, True)],
)
def test_a_prompt_is_logged_only_on_request(tiny_llama, caplog, flags, lines, shown):
    with open_engine(tiny_llama, **flags) as engine:
        caplog.clear()
        caplog.set_level(logging.DEBUG, "headrace")
        engine.generate(PROMPT, greedy(50))
        engine.generate(PROMPT, greedy(1), no_logs=True)
    assert len(caplog.text.splitlines()) == lines and ("private" in caplog.text) == shown
