"""/start_profile and /stop_profile."""

import gzip
import json

import pytest
import torch

from headrace import RequestError
from tests.support.engines import greedy, open_engine, wait_until
from tests.support.servers import serve_in_process

BODY = {"input_ids": [1, 2, 3], "sampling_params": greedy(8)}


def events_in(folder):
    (path,) = folder.iterdir()
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def forward_passes(folder):
    return sum("model_runner.py" in event["name"] and event["name"].endswith("forward") for event in events_in(folder))


def test_a_profile_covers_the_steps_between_its_start_and_its_stop(tiny_llama, tmp_path, device):
    with serve_in_process(tiny_llama, allow_admin_without_key=True, device=device) as server:
        expected = server.ask("/generate", **BODY)["output_ids"]
        assert "No profile" in server.post("/stop_profile").text
        start = {"output_dir": str(tmp_path / "new"), "profile_prefix": "mine"}
        assert server.post("/start_profile", json=start).text == "Start profiling.\n"
        assert server.post("/start_profile", json=start).status_code == 400
        assert server.ask("/generate", **BODY)["output_ids"] == expected
        assert server.get("/stop_profile").status_code == 200
        assert forward_passes(tmp_path / "new") == 8
        assert any(event.get("cat") == "kernel" for event in events_in(tmp_path / "new")) == (device == "cuda")

        for bad in ({"profile_prefix": "../up"}, {"output_dir": __file__}, {"activities": ["RPD"]}, {"num_steps": 0}):
            assert server.post("/start_profile", json=bad).status_code == 400
        assert server.post("/start_profile", json={"profile_by_stage": True}).status_code == 400


def test_a_profile_of_so_many_steps_stops_by_itself(tiny_llama, tmp_path):
    with open_engine(tiny_llama) as engine:
        engine.start_profile(output_dir=str(tmp_path), start_step=3, num_steps=2)
        engine.generate(**BODY)
        wait_until(lambda: any(tmp_path.iterdir()))
        assert forward_passes(tmp_path) == 2
        engine.stop_profile()  # no error, since another replica may have had no steps to count
        with torch.profiler.profile(), pytest.raises(RequestError, match="Another profiler"):
            engine.start_profile(output_dir=str(tmp_path))
