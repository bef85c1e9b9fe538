from tests.engine.conftest import device, results_arrive_late  # noqa: F401
