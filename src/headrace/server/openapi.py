"""/openapi.json. Each body is described by the class that checks it."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import AliasChoices
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from headrace.frontend.limits import MAX_KEYS
from headrace.frontend.protocol.fields import Fields
from headrace.server.agents.request import SHARED_WITH_CHAT, AgentRequest
from headrace.server.errors import json_response
from headrace.server.openai.chat import ChatCompletionRequest
from headrace.server.request_body import body_of

Json = dict[str, Any]

REFERENCE = "#/components/schemas/{model}"
UNSUPPORTED: Json = {"description": "Not supported, so it must ask for nothing.", "enum": [None, False, 0, "", [], {}]}
RESPONSES = {
    "200": {"description": "The reply. With `stream`, server-sent events."},
    "4XX": {"description": "The request was refused, and the reply's message says why."},
    "503": {
        "description": "The queue is full, or the engine is starting or gone.",
        "headers": {"Retry-After": {"description": "Seconds.", "schema": {"type": "integer"}}},
    },
}


class BodySchemas(GenerateJsonSchema):
    """Adds the rules that all `Fields` share."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, kind = super().model_schema(schema), schema["cls"]
        assert issubclass(kind, Fields)
        properties = described["properties"]
        for name in properties.keys() - described.get("required", ()):
            properties[name] = _or_null(properties[name])
        for name, field in kind.model_fields.items():
            if isinstance(field.validation_alias, AliasChoices):
                properties |= dict.fromkeys(map(str, field.validation_alias.choices), properties[name])
        properties |= dict.fromkeys(sorted(kind.unsupported), UNSUPPORTED)
        properties |= {name: UNSUPPORTED | {"enum": [None, *values]} for name, values in kind.accepts_only.items()}
        return described | {"maxProperties": MAX_KEYS}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def serve_spec(app: FastAPI, routers: Sequence[APIRouter]) -> None:
    """`routers` are those that `app` includes. The spec is made when it is first asked for, and off the loop."""
    describe = cache(partial(_describe_api, app, routers))
    app.add_api_route("/openapi.json", lambda: json_response(describe()), include_in_schema=False)


def _describe_api(app: FastAPI, routers: Sequence[APIRouter]) -> Json:
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    routes = [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
    bodies = {route.path: kind for route in routes if (kind := body_of(route.endpoint))}
    references, schemas = _describe_bodies(dict.fromkeys(bodies.values()))
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            operation["responses"] = RESPONSES
            if method != "get" and (kind := bodies.get(path)):
                required = any(field.is_required() for field in kind.model_fields.values())  # no body is taken as {}
                content = {"application/json": {"schema": references[kind]}}
                operation["requestBody"] = {"required": required, "content": content}
    components = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return spec | {"components": components, "security": [{}, {"key": []}]}


def query_of(kind: type[Fields]) -> Json:
    """The `openapi_extra` of a route that reads its query into `kind`."""
    properties = kind.model_json_schema()["properties"]
    return {"parameters": [{"name": name, "in": "query", "schema": schema} for name, schema in properties.items()]}


def _describe_bodies(kinds: Collection[type[Fields]]) -> tuple[dict[type[Fields], Json], Json]:
    """A reference to each, and all that is referred to."""
    found, root = models_json_schema(
        [(kind, "validation") for kind in kinds], ref_template=REFERENCE, schema_generator=BodySchemas
    )
    references, schemas = {kind: found[kind, "validation"] for kind in kinds}, root["$defs"]
    chat = schemas[ChatCompletionRequest.__name__]["properties"]
    for kind in kinds:
        if issubclass(kind, AgentRequest):
            own = schemas[kind.__name__]
            own["properties"] = {name: chat[name] for name in sorted(SHARED_WITH_CHAT)} | own["properties"]
    return references, schemas


def _or_null(schema: Json) -> Json:
    default = {"default": schema["default"]} if "default" in schema else {}
    rest = {keyword: value for keyword, value in schema.items() if keyword != "default"}
    if not rest:
        return schema
    branches = rest["anyOf"] if rest.keys() == {"anyOf"} else [rest]
    return {"anyOf": [*(each for each in branches if each != {"type": "null"}), {"type": "null"}], **default}
