"""Clients that others wrote, unchanged, against one live server. `make test-clients` installs them and runs these.

They are imported by fixtures, so that `make test` can collect this folder without them.
"""

import sys
from pathlib import Path

import pytest

from tests.clients.reference import Reference
from tests.support.hub import (
    SMOLLM,
    SMOLLM_BY_NAME,
    pinned,
)
from tests.support.servers import serve_as_users_do

NO_NETWORK = {
    "HF_DATASETS_OFFLINE": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "no_proxy": "*",
}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    arguments = [sys.executable, "-m", "headrace", "serve", *SMOLLM_BY_NAME, "--dtype", "float32", "--device", "cpu"]
    pinned(SMOLLM)  # while the network may still be used
    with serve_as_users_do([*arguments, "--enable-metrics"], log) as (_, client):
        yield client
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="session")
def reference():
    return Reference(pinned(SMOLLM))


@pytest.fixture(scope="module", autouse=True)
def no_network(server):
    """Takes `server` so that it starts first: on a new machine it has the model to download."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in NO_NETWORK.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def installed_clients():
    """Their folder, which is last on the path, so that it replaces none of the project's own packages."""
    folder = Path(sys.prefix) / "clients"
    assert folder.is_dir(), f"There are no clients in {folder}. Run `make test-clients`."
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(folder)])
        yield folder
