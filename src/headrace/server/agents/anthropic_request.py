"""Anthropic's /v1/messages request, translated to a chat completion."""

import json
import re
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.frontend.limits import MAX_MESSAGES, MAX_TOOLS
from headrace.frontend.protocol.fields import Count, Fields, Many, StopList, or_string
from headrace.server.agents import encrypted_content
from headrace.server.agents.request import AgentRequest, SchemaFormat, Tool, one_of, or_text
from headrace.server.agents.transcript import Image, Text, Transcript, joined
from headrace.server.openai.chat import ChatCompletionRequest

# Claude Code opens its system prompt with this line. It changes between requests, so no prefix would ever be cached.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")

TextBlock = Annotated[Text, one_of({"text": Text})]
Texts = Annotated[Many[TextBlock], or_text(Many[TextBlock], "text")]
Format = Annotated[SchemaFormat, one_of({"json_schema": SchemaFormat})]


class Base64Source(Fields):
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Fields):
    url: str


class Transformations(Fields):
    oversized_image: Literal["downsize"] = "downsize"  # as every processor does


class ImageBlock(Image):
    transformations: Transformations | None = None
    source: Annotated[Base64Source | UrlSource, one_of({"base64": Base64Source, "url": UrlSource})]

    def address(self) -> dict[str, str]:
        return {"url": self.source.url}


SHOWN: dict[str, type[Fields]] = {"text": Text, "image": ImageBlock}
Shown = Annotated[Text | Image, one_of(SHOWN)]


class ThinkingBlock(Fields):
    thinking: str = ""
    signature: str = ""


class ToolUse(Fields):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Fields):
    tool_use_id: str
    content: Annotated[Many[Shown], or_text(Many[Shown], "text")] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def parts(self) -> list[Text | Image]:
        """A tool message has no flag for a failure, so the text says it."""
        if not (self.is_error or self.status == "failed"):
            return self.content
        texts = [part for part in self.content if isinstance(part, Text)]
        return [Text(text=f"Error: {joined(texts)}"), *(part for part in self.content if isinstance(part, Image))]


UserBlock = Annotated[Text | Image | ToolResult, one_of(SHOWN | {"tool_result": ToolResult})]
AssistantBlock = Annotated[
    Text | ThinkingBlock | ToolUse,
    one_of({"text": Text, "thinking": ThinkingBlock, "redacted_thinking": ThinkingBlock, "tool_use": ToolUse}),
]


class OutputConfig(Fields):
    unsupported = frozenset({"task_budget"})

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class UserMessage(Fields):
    content: Annotated[Many[UserBlock], or_text(Many[UserBlock], "text")]

    def add_to(self, transcript: Transcript) -> None:
        for block in self.content:
            if isinstance(block, ToolResult):
                transcript.answer(block.tool_use_id, block.parts())
            else:
                transcript.say("user", [block])


class AssistantMessage(Fields):
    content: Annotated[Many[AssistantBlock], or_text(Many[AssistantBlock], "text")]

    def add_to(self, transcript: Transcript) -> None:
        for block in self.content:
            if isinstance(block, ThinkingBlock):
                transcript.think(block.thinking or encrypted_content.unpack(block.signature))
            elif isinstance(block, ToolUse):
                transcript.call(block.id, block.name, block.input)
            elif block.text:
                transcript.say("assistant", [block])


class SystemMessage(Fields):
    content: Texts = Field(default_factory=list)
    clear_at: Literal["never"] = "never"
    output_config: OutputConfig = Field(default_factory=OutputConfig)  # its effort holds from here on

    def add_to(self, transcript: Transcript) -> None:
        transcript.instruct(joined(self.content))


Message = Annotated[
    UserMessage | AssistantMessage | SystemMessage,
    one_of({"user": UserMessage, "assistant": AssistantMessage, "system": SystemMessage}, key="role"),
]


class ClientTool(Tool):
    input_schema: dict[str, Any]
    input_examples: Many[dict[str, Any]] = Field(default_factory=list)

    def as_chat(self) -> dict[str, Any]:
        examples = (f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples)
        return self.chat_tool(self.name, self.input_schema, *examples)


AnyTool = Annotated[ClientTool, one_of({"custom": ClientTool}, default="custom")]


class ToolChoice(Fields):
    type: Literal["auto", "any", "none"] = "auto"
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str:
        return "required" if self.type == "any" else self.type


class NamedChoice(Fields):
    name: str
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name}}


Choice = Annotated[
    ToolChoice | NamedChoice, one_of({"auto": ToolChoice, "any": ToolChoice, "none": ToolChoice, "tool": NamedChoice})
]


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str = "summarized"


class KeepAll(Fields):
    type: Literal["all"]


class KeepThinking(Fields):
    """The one edit that changes nothing. Claude Code sends it with every request."""

    keep: Annotated[KeepAll, or_string(KeepAll, lambda which: {"type": which}, Literal["all"])]


class ContextManagement(Fields):
    edits: Many[Annotated[KeepThinking, one_of({"clear_thinking_20251015": KeepThinking})]] = Field(
        default_factory=list
    )


class CountTokensRequest(AgentRequest):
    id_prefix = "msg_"
    own_names = MappingProxyType({
        "response_format": "output_config.format",
        "json_schema": "output_config.format",
        "continue_final_message": "A final assistant message",
    })  # fmt: skip
    unsupported = frozenset({"container", "mcp_servers", "compaction", "thread", "resumption", "fallbacks"})

    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Texts = Field(default_factory=list)
    tools: Annotated[Many[AnyTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Choice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None  # the older name of output_config.format
    context_management: ContextManagement | None = None

    def as_chat(self) -> ChatCompletionRequest:
        chat = super().as_chat()
        chat.switch_thinking_off_by_default()  # callers who did not ask for it read the text from the first block
        return chat

    def chat_fields(self) -> dict[str, Any]:
        transcript = Transcript()
        transcript.instruct(BILLING_LINE.sub("", joined(self.system)))
        for message in self.messages:
            message.add_to(transcript)
        messages = transcript.messages()
        last = messages[-1] if messages else {}
        is_prefill = last.get("role") == "assistant" and "tool_calls" not in last
        output_format = self.output_config.format or self.output_format
        return {
            "messages": messages,
            "continue_final_message": is_prefill,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": False if self.tool_choice.disable_parallel_tool_use else None,
            "response_format": output_format and output_format.response_format(),
            "reasoning_effort": self._effort(),
        }

    def _effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        configs = [
            self.output_config,
            *(each.output_config for each in self.messages if isinstance(each, SystemMessage)),
        ]
        if effort := next((each.effort for each in reversed(configs) if each.effort), None):
            return effort
        if {"reasoning_effort", "reasoning"} & (self.model_extra or {}).keys():  # chat's fields
            return None
        return "medium" if self.thinking else None


class MessagesRequest(CountTokensRequest):
    max_tokens: Count
    stop_sequences: StopList | None = None

    def chat_fields(self) -> dict[str, Any]:
        fields = super().chat_fields() | {"max_completion_tokens": self.max_tokens, "stop": self.stop_sequences}
        if self.thinking and self.thinking.type != "disabled" and self.thinking.budget_tokens is not None:
            fields["max_thinking_tokens"] = self.thinking.budget_tokens
        return fields
