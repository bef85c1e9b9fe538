"""A chat as clients send it."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from headrace.frontend.attachments import Attachment
from headrace.frontend.fields import TILING_FIELDS, Fields, Many
from headrace.frontend.parsing import Tool

MAX_TOOLS = 1024


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Address(Fields):
    unsupported = TILING_FIELDS

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


Addressed = Annotated[Address, BeforeValidator(lambda raw: {"url": raw} if isinstance(raw, str) else raw)]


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


class ToolSpec(Fields):
    type: Literal["function"] = "function"
    function: Function
    given: dict[str, Any]  # for the template: the order of its keys shows in the prompt

    @model_validator(mode="before")
    @classmethod
    def _keep_as_given(cls, raw: Any) -> Any:
        return raw | {"given": raw} if isinstance(raw, dict) else raw


class Conversation(Fields):
    messages: Many[Message] = Field(default_factory=list)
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
