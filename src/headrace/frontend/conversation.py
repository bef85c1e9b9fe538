"""A chat as clients send it."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator
from pydantic_core import to_json

from headrace.frontend.attachments import Attachment
from headrace.frontend.fields import TILING_FIELDS, Fields, Many, Verbatim, or_string
from headrace.frontend.limits import MAX_GRAMMAR_LENGTH, MAX_MESSAGES, MAX_TOOL_COPIES, MAX_TOOLS
from headrace.frontend.parsing import Tool
from headrace.frontend.parsing.schema import alternatives

Detail = Literal["auto", "low", "high", "original"]


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Address(Fields):
    unsupported = TILING_FIELDS

    url: str
    detail: Detail = "auto"


Addressed = Annotated[Address, or_string(Address, lambda url: {"url": url})]


class ImagePart(Fields):
    unsupported = TILING_FIELDS

    type: Literal["image_url"]
    image_url: Addressed

    def attachment(self) -> Attachment:
        return Attachment("image", self.image_url.url, self.image_url.detail == "low")


class AudioUrlPart(Fields):
    type: Literal["audio_url"]
    audio_url: Addressed

    def attachment(self) -> Attachment:
        return Attachment("audio", self.audio_url.url)


class Audio(Fields):
    data: str  # base64 of a file, which says its format itself


class AudioPart(Fields):
    type: Literal["input_audio"]
    input_audio: Audio

    def attachment(self) -> Attachment:
        data = self.input_audio.data
        return Attachment("audio", data if data.startswith("data:") else f"data:;base64,{data}")


Part = Annotated[TextPart | ImagePart | AudioUrlPart | AudioPart, Field(discriminator="type")]


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    """Other keys are ignored: clients send replies back with additions of their own."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] = ""
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None


class Function(Fields):
    name: Annotated[str, Field(max_length=256, pattern=r"^[\w.-]+$")]  # what every format can spell
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    def copied_bytes(self) -> int:
        """Where each argument has a grammar of its own, one with a reference needs a copy of the whole schema."""
        if b'"$ref"' not in (source := to_json(self.parameters)):
            return 0
        arguments = next(alternatives(self.parameters, self.parameters), {}).get("properties")
        return len(source) * len(arguments) if isinstance(arguments, dict) else 0


class ToolSpec(Verbatim):
    """The template shows it as it came, with its keys in their order."""

    type: Literal["function"] = "function"
    function: Function


class Conversation(Fields):
    messages: Annotated[Many[Message], Field(max_length=MAX_MESSAGES)] = Field(default_factory=list)
    tools: Annotated[Many[ToolSpec], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolSpec = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    separate_reasoning: bool = True

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("tools has two functions of one name")
        if (size := sum(len(to_json(tool.given)) for tool in self.tools)) > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"tools has {size} bytes as JSON, and may have {MAX_GRAMMAR_LENGTH}")
        if (size := sum(tool.function.copied_bytes() for tool in self.tools)) > MAX_TOOL_COPIES:
            raise ValueError(f"tools with a $ref have {size} bytes times their arguments, over {MAX_TOOL_COPIES}")
        if self.demands_call and not self.callable_tools():
            raise ValueError("tool_choice demands a call, but tools does not have that function")
        if self.continue_final_message and self.messages and self.messages[-1].role != "assistant":
            raise ValueError("continue_final_message needs the last message to be the assistant's")
        return self

    @property
    def demands_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def attachments(self) -> list[Attachment]:
        parts = (part for message in self.messages if not isinstance(message.content, str) for part in message.content)
        return [part.attachment() for part in parts if not isinstance(part, TextPart)]

    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else [tool.given for tool in self.tools]

    def callable_tools(self) -> list[Tool]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, ToolSpec):
            functions = [function for function in functions if function.name == self.tool_choice.function.name]
        return [Tool(function.name, function.parameters, function.strict) for function in functions]

    def template_variables(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """The request's own kwargs come first, then its effort, then `defaults`."""
        variables = dict(defaults)
        if self.reasoning_effort is not None:
            thinks = self.reasoning_effort != "none"  # templates call this switch by one of two names
            variables |= {"enable_thinking": thinks, "thinking": thinks, "reasoning_effort": self.reasoning_effort}
            if not thinks:
                del variables["reasoning_effort"]
        return variables | self.chat_template_kwargs
