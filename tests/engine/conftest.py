import pytest

from tests.support.engines import DEVICES, open_engine


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def engine(tiny_llama, device):
    with open_engine(tiny_llama, device=device) as engine:
        yield engine
