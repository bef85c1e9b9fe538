"""From a conversation to a prompt, and to the way that its reply is to be shaped and read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from headrace.contract.errors import RequestError
from headrace.contract.flags import Flags
from headrace.frontend.attachments import Attachment, Attachments, Prompt
from headrace.frontend.conversation import Conversation, ToolSpec
from headrace.frontend.history import STAND_INS, normalize, spell_out_tools
from headrace.frontend.parsing import ChatFormat, OutputParser
from headrace.frontend.template import ChatTemplate, check_variables
from headrace.frontend.tokenizer import Tokenizer


class ChatOutput(NamedTuple):
    new_parser: Callable[[], OutputParser]
    marker_ids: frozenset[int]
    tool_grammar: str | None  # for the whole output
    preamble: str | None  # what may come before the request's own grammar


class Chat:
    def __init__(
        self, flags: Flags, template: ChatTemplate | None, tokenizer: Tokenizer, attachments: Attachments | None,
        implied_bos: str | None, text_only: str,
    ) -> None:  # fmt: skip
        """If there is an `implied_bos`, a prompt that does not start with it gets the tokenizer's special tokens."""
        self._implied_bos = implied_bos
        self._attachments = attachments
        self._text_only = text_only  # the refusal of media, where there are no `attachments`
        self._template = template
        self._tokenizer = tokenizer
        self._defaults = flags.default_chat_template_kwargs
        self.format = ChatFormat(template, tokenizer, flags.reasoning_parser, flags.tool_call_parser)

    def render(self, conversation: Conversation) -> str:
        template = self._template
        if template is None:
            raise RequestError("This model has no chat template. Use /v1/completions, or start with --chat-template.")
        if not conversation.messages:
            raise RequestError("messages must hold at least one message.")
        entries = normalize(conversation.messages, template.source)
        tools = conversation.offered_tools()
        if self._attachments:
            self._attachments.check(conversation.attachments())
            entries, tools = _escaped([entries, tools], self._attachments.escape)
            if not template.takes_parts:
                notations = self._attachments.speller.notations
                inline = {ord(STAND_INS[modality]): each.inline or each.marker for modality, each in notations.items()}
                entries = [entry | {"content": entry["content"].translate(inline)} for entry in entries]
        elif conversation.attachments():
            raise RequestError(self._text_only)
        if not template.takes_tools:
            entries = spell_out_tools(entries, self.format.describe_tools(tools) if tools else "")
        render = template.render_unfinished if conversation.continue_final_message else template.render
        return render(entries, conversation.template_variables(self._defaults) | ({"tools": tools} if tools else {}))

    def try_defaults(self) -> None:
        """Raises if the template refuses a greeting with the default variables, and would take it without."""
        assert self._template is not None
        greeting = [{"role": "user", "content": "Hello"}]
        try:
            self._template.render(greeting, {})
        except RequestError:
            check_variables(self._defaults)
        else:
            self._template.render(greeting, self._defaults)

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

        tools = conversation.callable_tools()
        self.format.check_readable(tools, conversation.separate_reasoning)
        parallel = conversation.parallel_tool_calls and not isinstance(conversation.tool_choice, ToolSpec)
        # Beside a grammar for the content, the tools' grammar is the other thing that the model may write.
        required = conversation.demands_call or bool(constraints)
        return self.encode(prompt if token_ids is None else token_ids, conversation.attachments()), ChatOutput(
            partial(self.format.parser, prompt, tools, conversation.separate_reasoning, bool(constraints)),
            self.format.marker_ids,
            self.format.tool_grammar(prompt, tools, required, parallel) if tools else None,
            self.format.preamble(prompt) if constraints else None,
        )


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_escaped(key, escape): _escaped(each, escape) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value
