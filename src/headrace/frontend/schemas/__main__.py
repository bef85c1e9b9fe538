"""The sandbox process of `responses`, which validates outputs against their JSON Schema."""

import json
from functools import lru_cache
from typing import Any

import jsonschema_rs

from headrace.processes.child import ParentProcess
from headrace.processes.sandbox import serve

MEMORY_BYTES = 1 << 30
QUOTED = 300  # characters of a message, which may hold the whole reply
DRAFTS = (jsonschema_rs.Draft202012Validator, jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator)


@lru_cache(16)
def _validator(source: str) -> jsonschema_rs.Validator:
    """Many schemas name no draft, or one whose rules they break. They are read by the latest draft that they fit."""
    schema = _without_nulls(json.loads(source))
    errors = []
    for build in (jsonschema_rs.validator_for, *DRAFTS):
        try:
            return build(schema, validate_formats=False, offline=True)  # offline, it reads no URL and no file
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            errors.append(error)
            schema.pop("$schema", None)
    raise errors[0]


def _without_nulls(node: Any) -> Any:
    """Clients write null for the keywords that they leave unset."""
    if isinstance(node, list):
        return [_without_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    given = {key: value for key, value in node.items() if value is not None or key == "const"}
    return {key: value if key in ("const", "enum") else _without_nulls(value) for key, value in given.items()}


def _fault(question: tuple[str, str | None]) -> str | None:
    source, reply = question
    try:
        validator = _validator(source)
        if reply is not None:
            validator.validate(json.JSONDecoder().raw_decode(reply.lstrip())[0])  # a kept stop token may follow
    except jsonschema_rs.ValidationError as error:
        return f"at {'/'.join(map(str, ['#', *error.instance_path]))[:QUOTED]}, {_shortened(error.message)}"
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        return _shortened(str(error))
    return None


def _shortened(message: str) -> str:
    """The rule that was broken stands at its end."""
    return message if len(message) <= QUOTED else f"{message[: QUOTED // 2]}…{message[-QUOTED // 2 :]}"


if __name__ == "__main__":
    serve(ParentProcess(), _fault, tuple[str, str | None], MEMORY_BYTES)
