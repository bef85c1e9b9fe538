"""What `headrace chat` and `headrace batch` talk to: the server at --url, or else a private one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from headrace.client.endpoint import Endpoint
from headrace.config.options import option
from headrace.errors import StartupError


@contextmanager
def open_endpoint(url: str | None, values: dict[str, Any]) -> Iterator[Endpoint]:
    """`values` are the engine's flags, as far as they were given."""
    if url is not None:
        yield Endpoint.of(url, values.get("api_key"))
        return
    from headrace.cli.terminal.private_server import private_server  # slow to import

    with private_server(values) as endpoint:
        yield endpoint


def check_target(url: str | None, values: dict[str, Any]) -> None:
    if url is None and "model_path" not in values:
        raise StartupError("Name a model to run, or give the --url of a server that is running.")
    if url is not None and (unused := values.keys() - {"api_key"}):
        named = "A model" if "model_path" in unused else option(min(unused))
        raise StartupError(f"{named} cannot be given with --url, since that server runs with flags of its own.")
