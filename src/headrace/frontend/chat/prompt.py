"""Builds a chat request's prompt, and picks the output parser and tool grammar for its response."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from headrace.config.server_args import Flags
from headrace.errors import RequestError
from headrace.frontend.chat.messages import STAND_IN, STAND_INS, Entry, normalize
from headrace.frontend.chat.renderer import Renderer
from headrace.frontend.chat.rewrites import add_instruction, tool_calls_as_text, tool_results_as_text
from headrace.frontend.chat.template import GREETING, ChatTemplate, check_variables
from headrace.frontend.chat.template_files import TemplateSources
from headrace.frontend.chat.thinking import ThinkingVariables
from headrace.frontend.multimodal.placeholders import Attachment, Attachments, Prompt
from headrace.frontend.parsers import ChatFormat, Content, OutputParser, Reasoning
from headrace.frontend.protocol.chat import REASONING_KEYS, Conversation, ToolSpec
from headrace.frontend.protocol.fields import SamplingFields
from headrace.frontend.tokenizer.tokenizer import Tokenizer


class ChatOutput(NamedTuple):
    new_parser: Callable[[], OutputParser]
    marker_ids: frozenset[int]
    tool_grammar: str | None  # for the whole output
    preamble: str | None  # what may come before the request's own grammar
    stops: tuple[str, ...] = ()  # the template's own
    stop_token_ids: tuple[int, ...] = ()
    stops_reasoning: bool = False  # thinking is to be off, and the template has no switch for that

    def update_sampling(self, fields: SamplingFields) -> SamplingFields:
        """The template's stops stand for the model's EOS, so `ignore_eos` passes over them too."""
        if self.stops_reasoning:
            fields = fields.model_copy(update={"max_thinking_tokens": 0})
        if fields.ignore_eos or not (self.stops or self.stop_token_ids):
            return fields
        token_ids = [*fields.stop_token_ids, *self.stop_token_ids]
        return fields.model_copy(update={"stop": [*fields.stop, *self.stops], "stop_token_ids": token_ids})


class Prompter(NamedTuple):
    """What follows from one template."""

    template: ChatTemplate
    renderer: Renderer
    thinking: ThinkingVariables
    format: ChatFormat


class Chat:
    def __init__(
        self, flags: Flags, sources: TemplateSources, special_tokens: Mapping[str, str], tokenizer: Tokenizer,
        attachments: Attachments | None, implied_bos: str | None, text_only: str,
    ) -> None:  # fmt: skip
        """If there is an `implied_bos`, a prompt that does not start with it gets the tokenizer's special tokens."""
        self._implied_bos = implied_bos
        self._attachments = attachments
        self._text_only = text_only  # the refusal of media, where there are no `attachments`
        self._tokenizer = tokenizer
        self._defaults = flags.default_chat_template_kwargs
        self._truncates = flags.allow_auto_truncate
        self._stops = sources.stops

        def open_format(template: ChatTemplate | None) -> ChatFormat:
            return ChatFormat(template, tokenizer, flags.reasoning_parser, flags.tool_call_parser)

        def open_prompter(source: str) -> Prompter:
            template = ChatTemplate(source, special_tokens)
            return Prompter(template, Renderer(template), ThinkingVariables(template), open_format(template))

        self._default = open_prompter(sources.default) if sources.default is not None else None
        self._tool_use = open_prompter(sources.tool_use) if sources.tool_use else self._default
        self.format = self._tool_use.format if self._tool_use else open_format(None)

    def render(self, conversation: Conversation) -> str:
        if (prompter := self._prompter(conversation)) is None:
            raise RequestError("This model has no chat template. Use /v1/completions, or start with --chat-template.")
        if not conversation.messages:
            raise RequestError("messages must hold at least one message.")
        template, renderer, thinking, chat_format = prompter
        entries = normalize(conversation.messages)
        tools = conversation.offered_tools()
        if self._attachments:
            self._attachments.check(conversation.attachments())
            entries, tools = _escaped([entries, tools], self._attachments.escape)
            if not template.takes_parts:
                placeholders = self._attachments.expander.placeholders
                inline = {
                    ord(STAND_INS[modality]): each.inline or each.marker for modality, each in placeholders.items()
                }
                entries = [entry | {"content": entry["content"].translate(inline)} for entry in entries]
        elif conversation.attachments():
            raise RequestError(self._text_only)
        if not template.takes_tools:
            entries = tool_results_as_text(tool_calls_as_text(entries))
            if tools:
                entries = add_instruction(entries, chat_format.describe_tools(tools))
        variables = thinking.over(self._defaults, conversation) | conversation.template_variables()
        if tools:
            variables["tools"] = tools
        render = renderer.render_unfinished if conversation.continue_final_message else renderer.render
        try:
            return render(entries, variables)
        except RequestError:
            separated = [_with_reasoning_apart(entry, chat_format) for entry in entries]
            if separated == entries:
                raise
            return render(separated, variables)

    def try_defaults(self) -> None:
        """Raises if the template refuses a greeting with the default variables, and would take it without."""
        check_variables(self._defaults)
        if self._default and self._default.template.probe(GREETING, {"tools": None}):
            self._default.template.render(GREETING, self._defaults)

    def drops_messages(self) -> bool:
        """The template renders a greeting, and leaves its text out."""
        if self._default is None:
            return False
        try:
            prompt = self._default.template.render(GREETING, self._defaults)
        except RequestError:  # it may want a particular history, and says so to each request
            return False
        return prompt == self._default.template.probe([{"role": "user", "content": "Goodbye"}], self._defaults)

    def encode(self, prompt: str | list[int], attachments: Sequence[Attachment]) -> Prompt:
        """`prompt` is a rendered conversation."""
        adds = bool(self._implied_bos and isinstance(prompt, str) and not prompt.startswith(self._implied_bos))
        if attachments:
            if self._attachments is None:
                raise RequestError(self._text_only)
            return self._attachments.bind(prompt, attachments, add_special_tokens=adds)
        return Prompt(self._tokenizer.encode(prompt, add_special_tokens=adds) if isinstance(prompt, str) else prompt)

    def prepare(
        self, conversation: Conversation, token_ids: list[int] | None, constraints: Sequence[str]
    ) -> tuple[Prompt, ChatOutput]:
        """`token_ids` bypass the template. `constraints` names the request's own grammar, if it has one."""
        if token_ids is None:
            prompt = self.render(conversation)
        elif len(token_ids) > (most := self._tokenizer.most_tokens):
            limit = self._tokenizer.context_length
            raise RequestError(f"This model's maximum context length is {limit} tokens, but input_ids has over {most}.")
        else:
            prompt = self._tokenizer.decode([token_id for token_id in token_ids if 0 <= token_id < 2**31])
        if constraints and conversation.demands_call:
            raise RequestError(f"tool_choice demands a call, so the reply cannot follow {constraints[0]} too.")

        if conversation.continue_final_message and (constraints or conversation.demands_call):
            raise RequestError(
                "continue_final_message cannot go with a grammar, which would start afresh in mid-reply."
            )

        chat_format = prompter.format if (prompter := self._prompter(conversation)) else self.format
        tools = conversation.callable_tools()
        chat_format.check_readable(tools, conversation.separate_reasoning)
        parallel = conversation.parallel_tool_calls and not isinstance(conversation.tool_choice, ToolSpec)
        # Beside a grammar for the content, the tools' grammar is the other thing that the model may write.
        required = conversation.demands_call or bool(constraints)
        attachments = conversation.attachments()
        fitted = self._tokenizer.fit(prompt, self._truncates and not attachments) if token_ids is None else token_ids
        stops_reasoning = False
        if prompter and chat_format.reasoning_parser and conversation.thinks is False:
            stops_reasoning = not prompter.thinking.can_turn_off
        added = self._tokenizer.added_tokens  # such a stop is sought as a token, since its text may be skipped
        return self.encode(fitted, attachments), ChatOutput(
            partial(chat_format.parser, prompt, tools, conversation.separate_reasoning, bool(constraints)),
            chat_format.marker_ids,
            chat_format.tool_grammar(prompt, tools, required, parallel) if tools else None,
            chat_format.preamble(prompt) if constraints else None,
            tuple(stop for stop in self._stops if stop not in added),
            tuple(added[stop] for stop in self._stops if stop in added),
            stops_reasoning,
        )

    def _prompter(self, conversation: Conversation) -> Prompter | None:
        return self._tool_use if conversation.offered_tools() else self._default


def _with_reasoning_apart(entry: Entry, chat_format: ChatFormat) -> Entry:
    """Without `separate_reasoning`, a reply has its reasoning's tags in its content. Some templates refuse those."""
    if entry["role"] != "assistant" or STAND_IN.search(entry["content"]):
        return entry
    parser = chat_format.parser(prompt="", tools=())
    events = parser.push(entry["content"]) + parser.finish()
    content = "".join(event.text for event in events if isinstance(event, Content))
    reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
    return entry | {"content": content} | (dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else {})


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_escaped(key, escape): _escaped(each, escape) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value
