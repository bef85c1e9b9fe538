"""The chat request schema: messages, tools and reasoning options, as clients send them."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, Field, PrivateAttr, field_validator, model_validator
from pydantic_core import to_json

from headrace.frontend.limits import MAX_GRAMMAR_LENGTH, MAX_MESSAGES, MAX_TOOLS
from headrace.frontend.multimodal.placeholders import Attachment
from headrace.frontend.parsers import Tool
from headrace.frontend.protocol.fields import TILING_FIELDS, Count, Fields, Many, Verbatim, or_string

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each is some client's and some template's name for it

Detail = Literal["auto", "low", "high", "original", "default"]
Effort = Annotated[str | int | float, AfterValidator(lambda effort: "none" if effort == "off" else effort)]


class TextPart(Fields):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class ThinkingPart(Fields):
    type: Literal["thinking", "reasoning", "redacted_thinking"]
    thinking: str | Many[TextPart] = Field("", validation_alias=AliasChoices("thinking", "text"))

    @property
    def text(self) -> str:
        return self.thinking if isinstance(self.thinking, str) else "\n".join(part.text for part in self.thinking)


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


MediaPart = ImagePart | AudioUrlPart | AudioPart
TypedPart = Annotated[TextPart | ThinkingPart | MediaPart, Field(discriminator="type")]
Part = Annotated[TypedPart, or_string(TypedPart, lambda text: {"type": "text", "text": text})]


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Function(Fields):
    name: Annotated[str, Field(max_length=256, pattern=r"^[\w.-]+$")]  # valid in every tool-call format
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False


class ToolSpec(Verbatim):
    """The template shows it as it came, with its keys in their order."""

    type: Literal["function"] = "function"
    function: Function


class Message(Fields):
    """Other keys are ignored: clients send replies back with additions of their own."""

    unsupported = frozenset({"audio"})

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Many[Part] = ""
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices(*REASONING_KEYS))
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    function_call: CalledFunction | None = None  # OpenAI's older form of a call, whose result has the role `function`
    tool_call_id: str | None = None
    tools: Annotated[Many[ToolSpec], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    prefix: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))  # asks to continue this message

    @field_validator("reasoning_content", mode="before")
    @classmethod
    def _only_text(cls, raw: Any) -> Any:
        """Under these names some clients keep records of their own."""
        return None if isinstance(raw, dict) else raw

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.function_call and not self.tool_calls:
            self.tool_calls = [ToolCall(function=self.function_call)]
        if self.role == "function":
            self.role = "tool"
        if self.role != "assistant" and (self.tool_calls or self._thinking_parts()):
            raise ValueError("only the assistant's messages can have tool_calls or a thinking part")
        if self.tools and self.role not in ("system", "developer"):
            raise ValueError("only a system or developer message can have tools")
        return self

    def shown_parts(self) -> list[TextPart | MediaPart]:
        parts = [_text_part(self.content)] if isinstance(self.content, str) else self.content
        shown = [part for part in parts if not isinstance(part, ThinkingPart)]
        if not self.refusal:
            return shown
        return [*shown, _text_part(self.refusal)] if self.content else [_text_part(self.refusal)]

    def past_reasoning(self) -> str | None:
        """A client may send it both ways, so the parts count only where the field is empty."""
        return self.reasoning_content or "\n".join(self._thinking_parts()) or self.reasoning_content

    def _thinking_parts(self) -> list[str]:
        parts = [] if isinstance(self.content, str) else self.content
        return [part.text for part in parts if isinstance(part, ThinkingPart) and part.text]


def _text_part(text: str) -> TextPart:
    return TextPart.model_construct(type="text", text=text)


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[ToolSpec]


class AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Thinking(Fields):
    """As Anthropic's, DeepSeek's, Moonshot's and Z.ai's APIs take it."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    effort: Effort | None = None
    budget_tokens: Count | None = None
    display: Literal["summarized"] = "summarized"  # reasoning is always sent
    clear_thinking: bool | None = None
    keep: Literal["all"] | None = None

    def template_variables(self) -> dict[str, bool]:
        """Whether the reasoning of past turns is shown, under both of the names that templates have for that."""
        if self.clear_thinking is None and self.keep is None:
            return {}
        return {"clear_thinking": bool(self.clear_thinking), "preserve_thinking": not self.clear_thinking}


class Reasoning(Fields):
    """As OpenRouter takes it."""

    unsupported = frozenset({"exclude"})

    enabled: bool | None = Field(None, validation_alias=AliasChoices("enabled", "enable"))
    effort: Effort | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    max_tokens: Count | None = None


class Conversation(Fields):
    messages: Annotated[Many[Message], Field(max_length=MAX_MESSAGES)] = Field(default_factory=list)
    tools: Annotated[Many[ToolSpec], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolSpec | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking: bool | Thinking | None = None
    reasoning: bool | Reasoning | None = None
    separate_reasoning: bool = True
    _thinks_unasked: bool = PrivateAttr(True)

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        self.tools = [*self.tools, *(tool for message in self.messages for tool in message.tools)]
        if len(self.tools) > MAX_TOOLS:
            raise ValueError(f"tools has {len(self.tools)} functions with those of messages, and may have {MAX_TOOLS}")
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("tools has two functions of one name")
        if (size := sum(len(to_json(tool.given)) for tool in self.tools)) > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"tools has {size} bytes as JSON, and may have {MAX_GRAMMAR_LENGTH}")
        if isinstance(self.tool_choice, AllowedChoice):
            allowed = {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
            if unknown := allowed.difference(names):
                raise ValueError(f"tool_choice allows {min(unknown)}, which is not in tools")
            self.tools = [tool for tool in self.tools if tool.function.name in allowed]
            self.tool_choice = self.tool_choice.allowed_tools.mode
        if self.demands_call and not self.callable_tools():
            raise ValueError("tool_choice demands a call, but tools does not have that function")
        return self

    @model_validator(mode="after")
    def _check_continuation(self) -> Self:
        if not self.messages:
            return self
        last = self.messages[-1]
        if last.prefix:
            self.continue_final_message = True
        if self.continue_final_message and (last.role != "assistant" or last.tool_calls):
            raise ValueError("continue_final_message needs the last message to be the assistant's, with no calls")
        return self

    @property
    def demands_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def attachments(self) -> list[Attachment]:
        parts = (part for message in self.messages if not isinstance(message.content, str) for part in message.content)
        return [part.attachment() for part in parts if isinstance(part, MediaPart)]

    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else [tool.given for tool in self.tools]

    def callable_tools(self) -> list[Tool]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, ToolSpec):
            functions = [function for function in functions if function.name == self.tool_choice.function.name]
        return [Tool(function.name, function.parameters, function.strict) for function in functions]

    @property
    def thinks(self) -> bool | None:
        """None if the request does not say. A switch comes before an effort."""
        thinking, reasoning = self._thinking_options(), self._reasoning_options()
        by_type = thinking.type and thinking.type != "disabled"
        for switch in (self.enable_thinking, self.thinking, by_type, self.reasoning, reasoning.enabled):
            if isinstance(switch, bool):
                return switch
        if self.effort is not None:
            return self.effort != "none"
        configured = isinstance(self.thinking, Thinking) and not thinking.template_variables()
        return True if configured or reasoning.max_tokens else None

    @property
    def thinking_switch(self) -> bool | None:
        """What a template's switch is set to. None leaves it alone."""
        return self.thinks if self._thinks_unasked else bool(self.thinks)

    def switch_thinking_off_by_default(self) -> None:
        """Unlike a request for no thinking, this leaves a model that has no switch to reason."""
        self._thinks_unasked = False

    @property
    def effort(self) -> str | float | None:
        efforts = (self._thinking_options().effort, self._reasoning_options().effort, self.reasoning_effort)
        return next((each for each in efforts if each is not None), None)

    @property
    def thinking_budget(self) -> int | None:
        budgets = (self._thinking_options().budget_tokens, self._reasoning_options().max_tokens)
        return next((each for each in budgets if each is not None and self.thinks is not False), None)

    def template_variables(self) -> dict[str, Any]:
        """Those that mean the same to every template."""
        unprompted = {} if self.add_generation_prompt else {"add_generation_prompt": False}
        return unprompted | self._thinking_options().template_variables() | self.chat_template_kwargs

    def _thinking_options(self) -> Thinking:
        return self.thinking if isinstance(self.thinking, Thinking) else Thinking.model_construct()

    def _reasoning_options(self) -> Reasoning:
        return self.reasoning if isinstance(self.reasoning, Reasoning) else Reasoning.model_construct()
