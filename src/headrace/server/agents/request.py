"""The base of Responses and Messages requests. Each validates its own fields, then becomes a chat completion."""

import re
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Union

from pydantic import BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler, PlainValidator
from pydantic_core import CoreSchema

from headrace.errors import RequestError
from headrace.frontend.protocol.fields import Fields, Many, or_string, parse
from headrace.server.openai.chat import ChatCompletionRequest

# These ask for a part of a chat completion's reply, which has no place in the other two.
REPLY_FIELDS = frozenset(
    name
    for name in ChatCompletionRequest.model_fields
    if name.startswith("return_") or name in ("logprobs", "top_logprobs")
)
# These mean what they mean in a chat completion, so they are handed over as they came and are checked there.
SHARED_WITH_CHAT = (
    frozenset(ChatCompletionRequest.model_fields) - REPLY_FIELDS - {"messages", "input_ids", "include_reasoning"}
)


class AgentRequest(Fields):
    model_config = ConfigDict(extra="allow")
    unsupported = ChatCompletionRequest.unsupported | REPLY_FIELDS | {"messages", "input_ids"}
    accepts_only = MappingProxyType({**ChatCompletionRequest.accepts_only, "include_reasoning": (True,)})
    id_prefix: ClassVar[str]
    own_names: ClassVar[Mapping[str, str]]  # what this protocol calls the fields that the layers below name

    n: Literal[1] = 1

    @abstractmethod
    def chat_fields(self) -> dict[str, Any]:
        """The fields that need translating, under chat's names. None leaves one unset."""

    def as_chat(self) -> ChatCompletionRequest:
        shared = self.model_extra or {}
        translated = {name: value for name, value in self.chat_fields().items() if value is not None}
        for name in shared.keys() & translated.keys():
            if shared[name] != translated[name]:
                raise RequestError(f"{name} is a field of chat completions, and this request says otherwise elsewhere.")
        chat = parse(ChatCompletionRequest, shared | translated)
        if "rid" not in chat.model_fields_set:
            chat.rid = self.id_prefix + uuid.uuid4().hex
        return chat

    @contextmanager
    def renaming_fields_in_errors(self) -> Iterator[None]:
        """Errors from the block name the fields that the caller wrote, and not those that they were turned into."""
        try:
            yield
        except RequestError as error:
            names = rf"\b({'|'.join(map(re.escape, self.own_names))})\b"
            # Only the first is the field's name. The rest of the message may quote the caller's own text.
            message = re.sub(names, lambda found: self.own_names[found[0]], str(error), count=1)
            raise RequestError(message, error.status) from None


class Tag(NamedTuple):
    """How a branch of `one_of` is described."""

    key: str
    value: str
    required: bool

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        tag = {"enum": [self.value] if self.required else [self.value, None]}
        return {"allOf": [handler(schema)], "properties": {self.key: tag}, "required": [self.key] * self.required}


def one_of(kinds: Mapping[str, type[Fields]], default: str | None = None, key: str = "type") -> PlainValidator:
    """A tagged union. Unlike pydantic's own, it allows a default tag and keeps the tag out of an error's path."""

    def validate(raw: Any) -> Fields:
        if not isinstance(raw, dict):
            raise ValueError("Input should be an object")
        kind = raw.get(key) or default
        if kind is None:
            raise ValueError(f"{key} is missing")
        if not isinstance(kind, str) or kind not in kinds:
            raise ValueError(f"the {key} {kind!a:.60} is not supported. This server takes {', '.join(kinds)}")
        return kinds[kind].model_validate(raw)

    branches = tuple(Annotated[kind, Tag(key, tag, tag != default)] for tag, kind in kinds.items())
    return PlainValidator(validate, json_schema_input_type=Union[branches])  # noqa: UP007


def or_text(kind: Any, part_type: str) -> BeforeValidator:
    """Lets a string stand for a list of one text part."""
    return or_string(kind, lambda text: [{"type": part_type, "text": text}])


class Tool(Fields):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    strict: bool = False
    allowed_callers: Many[Literal["direct"]] = Field(default_factory=list)  # the others are hosted interpreters

    def chat_tool(self, name: str, parameters: dict[str, Any] | None, *notes: str | None) -> dict[str, Any]:
        """A template shows the model nothing but a description and a schema, so `notes` join the description."""
        function: dict[str, Any] = {
            "name": name,
            "description": "\n\n".join(filter(None, (self.description, *notes))),
            "parameters": parameters or {"type": "object", "properties": {}},  # some templates fail without them
        }
        return {"type": "function", "function": function | {"strict": True} if self.strict else function}


class SchemaFormat(Fields):
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = False

    def response_format(self) -> dict[str, Any]:
        return {"type": "json_schema", "json_schema": {"schema": self.json_schema, "strict": self.strict}}
