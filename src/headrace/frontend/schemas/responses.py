"""The schema of a response: a grammar enforces what it can, and a validator checks the finished reply for the rest."""

import asyncio
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import NamedTuple

from pydantic_core import from_json

from headrace.errors import RequestError
from headrace.frontend.schemas.translation import NO_VALUE, enforceable
from headrace.processes.sandbox import OutOfTimeError, SandboxPool, TooLargeError

DEADLINE_SECONDS = 2.0
THREADS = 8  # a call uses one at a time
CACHED_SCHEMAS = 16


class ReplyCheck(NamedTuple):
    schemas: "ResponseSchemas"
    source: str

    async def __call__(self, reply: str | None) -> None:
        """Raises a `RequestError` if the reply is invalid. With None it tries the schema alone."""
        await self.schemas.check(self.source, reply)


class ResponseSchema(NamedTuple):
    grammar: str  # a schema that llguidance compiles
    check: ReplyCheck | None  # None if the grammar leaves nothing out


class ResponseSchemas:
    """Safe to call from any thread. No process or thread starts until a reply needs a check."""

    def __init__(self) -> None:
        self._sandboxes = SandboxPool("headrace.frontend.schemas")
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="headrace-schema")
        self._translate = lru_cache(CACHED_SCHEMAS)(_translate)
        self.close = weakref.finalize(self, self._sandboxes.close)

    def read(self, source: str, strict: bool) -> ResponseSchema:
        grammar, is_whole = self._translate(source, strict)
        return ResponseSchema(grammar, None if is_whole else ReplyCheck(self, source))

    async def check(self, source: str, reply: str | None) -> None:
        failure = "json_schema cannot be used" if reply is None else "The reply could not be checked against its schema"
        ask = partial(self._sandboxes.ask, (source, reply), DEADLINE_SECONDS)
        try:
            fault = await asyncio.get_running_loop().run_in_executor(self._threads, ask)
        except OutOfTimeError:
            raise RequestError(f"{failure}: validating took over {DEADLINE_SECONDS:g} seconds.") from None
        except TooLargeError:
            raise RequestError(f"{failure}: it is too large or too deeply nested to validate.") from None
        except RequestError as error:
            raise RequestError(f"{failure}: {error}", error.status) from None
        if fault is not None and reply is None:
            raise RequestError(f"{failure}: {fault}")
        if fault is not None:
            raise RequestError(f"The model's reply breaks a rule of its schema that no grammar enforces: {fault}")


def _translate(source: str, strict: bool) -> tuple[str, bool]:
    try:
        schema = from_json(source, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise RequestError(f"json_schema cannot be used: it is not JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise RequestError("json_schema cannot be used: a schema must be an object or a boolean.")
    plain, left_out = enforceable(schema, strict)
    if plain == NO_VALUE:
        raise RequestError("json_schema cannot be used: it is unsatisfiable, since no value follows all of its rules.")
    return json.dumps(plain), not left_out
