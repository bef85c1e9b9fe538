"""OpenAI's /v1/responses request, translated to a chat completion."""

from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from headrace.errors import RequestError
from headrace.frontend.limits import MAX_MESSAGES, MAX_TOOLS
from headrace.frontend.protocol.chat import Detail
from headrace.frontend.protocol.fields import Count, Fields, Many, TopLogprobs, Verbatim, or_string
from headrace.server.agents.encrypted_content import unpack
from headrace.server.agents.request import AgentRequest, SchemaFormat, one_of, or_text
from headrace.server.agents.responses_tools import (
    CUSTOM_INPUT,
    AllowedTools,
    AnyTool,
    ToolChoice,
    ToolName,
    chat_tool_fields,
    enforce_grammars,
    flatten,
)
from headrace.server.agents.transcript import Image, Text, Transcript, joined
from headrace.server.openai.chat import ChatCompletionRequest


class Refusal(Text):
    text: str = Field(alias="refusal")


class InputImage(Image):
    unsupported = frozenset({"file_id"})

    image_url: str
    detail: Detail = "auto"

    def address(self) -> dict[str, str]:
        return {"url": self.image_url, "detail": self.detail}


Part = Annotated[
    Text | Image, one_of({"input_text": Text, "output_text": Text, "refusal": Refusal, "input_image": InputImage})
]
Parts = Annotated[Many[Part], or_text(Many[Part], "input_text")]


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def add_to(self, transcript: Transcript) -> None:
        texts = [part for part in self.content if isinstance(part, Text)]
        if self.role not in ("system", "developer"):
            transcript.say(self.role, self.content)
        elif len(texts) == len(self.content):
            transcript.instruct(joined(texts))
        else:
            raise RequestError(f"input: a {self.role} message cannot hold an image.")


class ReasoningItem(Fields):
    content: Many[Text] = Field(default_factory=list)
    encrypted_content: str = ""
    summary: Many[Text] = Field(default_factory=list)

    def add_to(self, transcript: Transcript) -> None:
        transcript.think(joined(self.content) or unpack(self.encrypted_content) or joined(self.summary))


class FunctionCall(ToolName):
    call_id: str
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.call(self.call_id, self.flat_name(), self.arguments)


class CustomCall(ToolName):
    call_id: str
    input: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.call(self.call_id, self.flat_name(), {CUSTOM_INPUT: self.input})


class CallOutput(Fields):
    call_id: str | None = None
    output: Parts

    def add_to(self, transcript: Transcript) -> None:
        transcript.answer(self.call_id, self.output)


ITEMS: dict[str, type[Fields]] = {
    "message": Message,
    "reasoning": ReasoningItem,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
}
Item = Annotated[Message | ReasoningItem | FunctionCall | CustomCall | CallOutput, one_of(ITEMS, default="message")]
Items = Annotated[Many[Item], Field(max_length=MAX_MESSAGES)]
Input = Annotated[Items, or_string(Items, lambda text: [{"role": "user", "content": text}])]


class PlainFormat(Fields):
    type: str

    def response_format(self) -> dict[str, Any]:
        return {"type": self.type}


Format = Annotated[
    PlainFormat | SchemaFormat, one_of({"text": PlainFormat, "json_object": PlainFormat, "json_schema": SchemaFormat})
]


class TextOptions(Fields):
    format: Format | None = None


class ReasoningOptions(Fields):
    unsupported = frozenset({"experimental"})

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"  # whose reasoning the model sees again
    mode: Literal["standard"] = "standard"


class ImageOptions(Fields):
    context_compression: Literal["auto", "disabled"] = "auto"


class CacheOptions(Fields):
    unsupported = frozenset({"prewarm"})


class ResponsesRequest(AgentRequest, Verbatim):
    id_prefix = "resp_"
    own_names = MappingProxyType({"response_format": "text.format", "json_schema": "text.format"})
    unsupported = frozenset({"context_management", "previous_input_messages", "enable_response_messages"})

    input: Input = Field(default_factory=list)
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: Annotated[Many[AnyTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = Field(default_factory=AllowedTools)
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    image: ImageOptions | None = None
    include: Many[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    truncation: Literal["disabled"] = "disabled"
    prompt_cache_options: CacheOptions | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    @field_validator("previous_response_id", "conversation", "prompt", "background")
    @classmethod
    def _refuse_state(cls, value: Any) -> Any:
        if value:
            raise ValueError("this server stores nothing. Send the whole conversation in input, and wait for the reply")
        return value

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    def as_chat(self) -> ChatCompletionRequest:
        chat = super().as_chat()
        enforce_grammars(flatten(self.tools), chat.tools)
        return chat

    def chat_fields(self) -> dict[str, Any]:
        if self.wants_logprobs and self.tools:  # a token can lie across the edge between the text and a call
            raise RequestError("Logprobs (top_logprobs, include) cannot go with tools here. Use /v1/chat/completions.")
        transcript = Transcript()
        transcript.instruct(self.instructions)
        for item in self.input:
            item.add_to(transcript)
        if self.reasoning.context == "current_turn":
            transcript.forget_past_reasoning()
        if not (messages := transcript.messages()):
            raise RequestError("input must hold at least one message.")
        return {
            "messages": messages,
            "max_completion_tokens": self.max_output_tokens,
            **chat_tool_fields(flatten(self.tools), self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format and self.text.format.response_format(),
            "reasoning_effort": self.reasoning.effort,
            "thinking": {"keep": "all"} if self.reasoning.context == "all_turns" else None,
            "logprobs": self.wants_logprobs,
            "top_logprobs": self.top_logprobs,
        }
