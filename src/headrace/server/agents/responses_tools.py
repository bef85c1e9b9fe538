"""The tools of /v1/responses. A model knows only functions in one flat list, so the other kinds become those."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from headrace.errors import RequestError
from headrace.frontend.limits import MAX_GRAMMAR_LENGTH, MAX_TOOLS, Allowance
from headrace.frontend.protocol.chat import ToolSpec
from headrace.frontend.protocol.fields import Fields, Many, Name, or_string
from headrace.frontend.schemas.patterns import is_regular
from headrace.server.agents.lark_regex import lark_to_regex
from headrace.server.agents.request import Tool, one_of

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool


class FunctionTool(Tool):
    unsupported = frozenset({"async"})

    parameters: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None

    def as_chat(self, name: str, note: str | None) -> dict[str, Any]:
        result = f"Its result follows this schema: {json.dumps(self.output_schema, ensure_ascii=False)}"
        return self.chat_tool(name, self.parameters, note, result if self.output_schema else None)


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Tool):
    """Takes free text instead of JSON."""

    unsupported = frozenset({"async"})

    format: InputFormat = Field(default_factory=InputFormat)

    def as_chat(self, name: str, note: str | None) -> dict[str, Any]:
        grammar = f"The {CUSTOM_INPUT} must follow this {self.format.syntax} grammar:\n{self.format.definition}"
        return self.chat_tool(name, _custom_parameters(), note, grammar if self.format.type == "grammar" else None)

    def pattern(self, size: Allowance) -> str:
        """Of the inputs that its grammar allows."""
        source = self.format.definition
        try:
            pattern = lark_to_regex(source, size) if self.format.syntax == "lark" else source
            if not is_regular(pattern):
                raise ValueError("a regex has a look-around, a back-reference or an anchor in its middle")
        except ValueError as error:
            cause = str(error).removesuffix(".")
            raise RequestError(f"The grammar of the tool {self.name} cannot be enforced: {cause}.") from None
        return f"^(?:{pattern})$"


def _custom_parameters(**keywords: str) -> dict[str, Any]:
    return {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string", **keywords}}, "required": [CUSTOM_INPUT]}


class Namespace(Fields):
    name: Name
    description: str | None = None
    tools: Many[Annotated[FunctionTool | CustomTool, one_of({"function": FunctionTool, "custom": CustomTool})]]


AnyTool = Annotated[
    FunctionTool | CustomTool | Namespace,
    one_of({"function": FunctionTool, "custom": CustomTool, "namespace": Namespace}),
]


class ToolName(Fields):
    name: str
    namespace: str | None = None

    def flat_name(self) -> str:
        """What the model calls it. Templates and parsers are safe only with the characters of an identifier."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class OfferedTool(NamedTuple):
    """A tool as the model is offered it."""

    tool: FunctionTool | CustomTool
    namespace: Namespace | None

    def identity(self) -> ToolName:
        return ToolName(name=self.tool.name, namespace=self.namespace.name if self.namespace else None)

    def as_chat(self) -> dict[str, Any]:
        return self.tool.as_chat(self.identity().flat_name(), self.namespace.description if self.namespace else None)


def flatten(tools: list[AnyTool]) -> list[OfferedTool]:
    offers = []
    for tool in tools:
        if isinstance(tool, Namespace):
            offers += [OfferedTool(member, tool) for member in tool.tools]
        else:
            offers.append(OfferedTool(tool, None))
    if len(offers) > MAX_TOOLS:
        raise RequestError(f"tools has {len(offers)} functions with those in namespaces, and may have {MAX_TOOLS}.")
    if sum(len(each.namespace.description or "") for each in offers if each.namespace) > MAX_GRAMMAR_LENGTH:
        raise RequestError(f"tools has over {MAX_GRAMMAR_LENGTH} bytes, as each repeats its namespace's description.")
    return offers


def enforce_grammars(offers: list[OfferedTool], tools: list[ToolSpec]) -> None:
    """Makes strict each function that stands for a tool with a grammar. The prompt still shows it as it was given."""
    size = Allowance(MAX_GRAMMAR_LENGTH, "characters of grammars, with their rules written out", "Simplify them")
    offered = {offer.identity().flat_name(): offer.tool for offer in offers}
    for function in (each.function for each in tools):
        tool = offered[function.name]
        if isinstance(tool, CustomTool) and tool.format.type == "grammar":
            function.parameters, function.strict = _custom_parameters(pattern=tool.pattern(size)), True


Mode = Literal["none", "auto", "required"]
NamedTool = Annotated[ToolName, one_of({"function": ToolName, "custom": ToolName})]


class AllowedTools(Fields):
    mode: Mode = "auto"
    tools: Many[NamedTool] | None = None  # None is all of them


Choice = Annotated[
    AllowedTools | ToolName, one_of({"function": ToolName, "custom": ToolName, "allowed_tools": AllowedTools})
]
ToolChoice = Annotated[Choice, or_string(Choice, lambda mode: {"type": "allowed_tools", "mode": mode}, Mode)]


def chat_tool_fields(offers: list[OfferedTool], choice: AllowedTools | ToolName) -> dict[str, Any]:
    tools = [offer.as_chat() for offer in offers]
    if isinstance(choice, ToolName):
        return {"tools": tools, "tool_choice": {"type": "function", "function": {"name": choice.flat_name()}}}
    if choice.tools is not None:
        allowed = {each.flat_name() for each in choice.tools}
        if unknown := allowed.difference(tool["function"]["name"] for tool in tools):
            raise RequestError(f"tool_choice allows {min(unknown)}, which is not in tools.")
        tools = [tool for tool in tools if tool["function"]["name"] in allowed]
    return {"tools": tools, "tool_choice": choice.mode}
