"""The server and OpenAI client fixtures of the route tests."""

import pytest
from openai import OpenAI

from tests.support.servers import serve_in_process


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serve_in_process(tiny_llama, served_model_name="org/tiny") as client:
        yield client


@pytest.fixture(scope="module")
def openai(server):
    with OpenAI(base_url=server.openai_url, api_key="none", max_retries=0) as client:
        yield client
