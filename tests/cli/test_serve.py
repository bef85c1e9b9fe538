"""`headrace serve`, as a user starts it: two processes and a real socket."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from openai import OpenAI

from tests.server.routes import body_for, whole
from tests.support.engines import wait_until
from tests.support.hub import SMOLLM, SMOLLM_BY_NAME
from tests.support.servers import command, has_ended, run_to_end, serve_as_users_do

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_real_model_answers_the_openai_client_and_then_sits_idle(tmp_path):
    arguments = [sys.executable, "-m", "headrace.launch_server", "--model-path", *SMOLLM_BY_NAME, "--device", "cpu"]
    with serve_as_users_do(arguments, tmp_path / "log") as (process, server):
        client = OpenAI(base_url=server.openai_url, api_key="none")
        request = {
            "model": SMOLLM,
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "temperature": 0,
        }
        answer = client.chat.completions.create(**request).choices[0].message.content
        chunks = client.chat.completions.create(**request, stream=True)
        assert "Paris" in answer and "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
        assert server.get("/server_info").json()["kernels"] == "cpu"

        front = psutil.Process(process.pid)
        [engine] = front.children()
        assert not any("torch" in mapping.path for mapping in front.memory_maps())
        listening = [
            each.laddr for member in (front, engine) for each in member.net_connections() if each.status == "LISTEN"
        ]
        assert listening == [("127.0.0.1", server.port)]
        time.sleep(0.5)
        before = [sum(member.cpu_times()[:2]) for member in (front, engine)]
        time.sleep(2)
        assert [sum(member.cpu_times()[:2]) for member in (front, engine)] == pytest.approx(before, abs=0.025)


def test_sigterm_lets_a_stream_finish_and_leaves_no_process(tiny_llama, tmp_path):
    with serve_as_users_do(command("serve", tiny_llama), tmp_path / "log") as (process, server):
        [engine] = psutil.Process(process.pid).children()
        body = body_for("/v1/completions", max_tokens=1000, ignore_eos=True, stream=True)
        with server.stream("POST", "/v1/completions", json=body) as response:
            process.terminate()
            engine.terminate()  # a service manager signals the whole group
            assert b'"finish_reason":"length"' in response.read()
        assert process.wait(30) == 0 and has_ended(engine)
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_second_ctrl_c_ends_running_requests_with_an_error(tiny_llama, tmp_path):
    arguments = command("serve", tiny_llama, max_running_requests=1)
    with serve_as_users_do(arguments, tmp_path / "log") as (process, server):
        body = body_for("/v1/completions", max_tokens=1000, n=128, ignore_eos=True, stream=True)
        with server.stream("POST", "/v1/completions", json=body) as response:
            process.send_signal(signal.SIGINT)
            wait_until(lambda: "Finishing 1 requests" in (tmp_path / "log").read_text())
            process.send_signal(signal.SIGINT)
            assert b"shutting down" in response.read()
        process.wait(30)
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_logits_processor_from_the_command_line_is_found_and_the_current_folder_is_not_imported(tiny_llama, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('a checkpoint may hold such a file')")
    _, _, _, *rest = command("serve", tiny_llama, "--logits-processors", "mine=tests.engine.processors:Checksum")
    script = Path(sys.executable).with_name("headrace")
    if not script.exists():
        pytest.skip("the package is not installed")
    with serve_as_users_do(["env", "-C", tmp_path, f"PYTHONPATH={ROOT}", script, *rest], tmp_path / "log") as (
        _,
        server,
    ):
        assert set(whole(server, "/v1/completions", custom_logit_processor="mine")[0]) <= set("ab")


@pytest.mark.parametrize("victim", ["front end", "engine"])
def test_neither_process_outlives_the_other(tiny_llama, tmp_path, victim):
    with serve_as_users_do(command("serve", tiny_llama), tmp_path / "log") as (process, _):
        [engine] = psutil.Process(process.pid).children()
        (engine if victim == "engine" else process).kill()
        wait_until(lambda: has_ended(engine))
        assert process.wait(30) != 0
    assert ("was killed" in (tmp_path / "log").read_text()) == (victim == "engine")


def test_a_start_that_cannot_succeed_ends_in_one_line(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        failures = {
            "There is no folder": command("serve", "/no/such/model", port=0),
            "Cannot listen": command("serve", tiny_llama, port=taken.getsockname()[1]),
            "more than the model's 1024": command("serve", tiny_llama, port=0, context_length=2000),
        }
        for message, arguments in failures.items():
            finished = run_to_end(arguments)
            [line] = finished.stderr.splitlines()
            assert finished.returncode == 1 and message in line


@pytest.mark.slow
def test_it_serves_when_installed_from_a_wheel(tiny_llama, tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, ROOT], check=True)
    isolated = ["env", f"PYTHONPATH={site}", f"XDG_CACHE_HOME={tmp_path}"]
    location = subprocess.check_output([*isolated, sys.executable, "-c", "import headrace; print(headrace.__file__)"])
    assert location.decode().startswith(str(site))
    with serve_as_users_do([*isolated, *command("serve", tiny_llama)], tmp_path / "log") as (_, server):
        assert whole(server, "/v1/chat/completions", regex="fine")[0] == "fine"
        assert server.get("/server_info").json()["kernels"] == "cpu"
