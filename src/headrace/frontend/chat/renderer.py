"""Renders a conversation so that all of it reaches the prompt, whatever the chat template accepts.

Nothing here reads a template's source. What it accepts is found by rendering.
"""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from headrace.errors import RequestError
from headrace.frontend.chat import rewrites
from headrace.frontend.chat.messages import STAND_IN, Entry
from headrace.frontend.chat.plain_tools import plain_tools
from headrace.frontend.chat.template import GREETING, PROBE_TOOL, ChatTemplate, check_variables
from headrace.frontend.limits import MAX_MESSAGES

CONTINUATION = "HEADRACE_CONTINUES_HERE "
# Digits, which no filter of a template changes. Matches may overlap, since the text before one may end in digits too.
LABEL = re.compile(r"(?=(7301\d{7}))")
LABELLED_LENGTH = 1024  # so much of a text stays before its label, for a template that reads it
NUMBERED_ID = re.compile(r"functions\..+:\d+")  # Kimi K2's form
SHORT_ID_LENGTH = 9  # Mistral's templates refuse any other

Variables = Mapping[str, Any]


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._shows_media = cache(self._probe_for_media)

    def render(self, entries: list[Entry], variables: Variables) -> str:
        """As transformers does, if the template takes the history whole. Otherwise after the rewrites that it needs."""
        check_variables(variables)
        if any(entry["role"] == "developer" for entry in entries) and not self._knows_developer:
            entries = rewrites.developer_as_system(entries)
        entries = rewrites.media_into_user_messages(entries, self._shows_media)
        try:
            return self._render_whole(entries, variables)
        except RequestError as error:
            refusal = error
        tools = variables.get("tools")
        if (plain := plain_tools(tools)) != tools and not self._template.probe(GREETING, variables):
            return self.render(entries, {**variables, "tools": plain})
        return self._render_rewritten(entries, variables, refusal)

    def render_unfinished(self, entries: list[Entry], variables: Variables) -> str:
        """Ends where the last message's content does, so that the model goes on with it."""
        marked = entries[-1] | {"content": entries[-1]["content"] + CONTINUATION}
        prompt = self.render([*entries[:-1], marked], {**variables, "add_generation_prompt": False})
        before, mark, after = prompt.rpartition(CONTINUATION.strip())
        if not mark:
            raise RequestError("continue_final_message cannot be used: the template leaves that message out.")
        return before if after.startswith(" ") else before.rstrip()  # as the template would trim it

    def _render_rewritten(self, entries: list[Entry], variables: Variables, refusal: RequestError) -> str:
        """Adds rewrites until the template takes the history, and then leaves out each that it can do without."""
        chosen: list[rewrites.Rewrite] = []
        rewritten = entries
        for rewrite in rewrites.REWRITES:
            before, rewritten = rewritten, rewrite(rewritten)
            if rewritten == before:
                continue
            if len(rewritten) > MAX_MESSAGES:
                raise RequestError(f"In the form that the template takes, the chat has over {MAX_MESSAGES} messages.")
            chosen.append(rewrite)
            try:
                prompt = self._render_whole(rewritten, variables)
                break
            except RequestError as error:
                refusal = error
        else:
            raise refusal
        for index in reversed(range(len(chosen) - 1)):
            fewer = chosen[:index] + chosen[index + 1 :]
            rewritten = entries
            for rewrite in fewer:
                rewritten = rewrite(rewritten)
            try:
                prompt, chosen = self._render_whole(rewritten, variables), fewer
            except RequestError:
                continue
        return prompt

    def _render_whole(self, entries: list[Entry], variables: Variables) -> str:
        """A template may escape or trim a text, so it is first given each with a label, and those are sought."""
        labelled, labels = _labelled(entries)
        tools = {"tools": [PROBE_TOOL]} if variables.get("tools") and self._template.takes_tools else {}
        probe = self._template.render(self._with_calls_as_taken(labelled), {**variables, **tools})
        if lost := labels.keys() - LABEL.findall(probe):
            raise RequestError(f"The chat template leaves {labels[min(lost)]} out of the prompt.")
        if tools and PROBE_TOOL["function"]["name"] not in probe:
            raise RequestError("The chat template leaves the tools out of the prompt.")
        return self._template.render(self._with_calls_as_taken(entries), variables)

    def _with_calls_as_taken(self, entries: list[Entry]) -> list[Entry]:
        if not any("tool_calls" in entry or "tool_call_id" in entry for entry in entries):
            return entries
        if self._numbers_calls:
            entries = rewrites.renumber_calls(entries, _numbered_id)
        if self._needs_short_ids:
            entries = [*map(_with_short_ids, entries)]
        if self._needs_arguments_as_text:
            entries = [*map(_with_arguments_as_text, entries)]
        return entries

    @cached_property
    def _knows_developer(self) -> bool:
        """It treats that role otherwise than one that does not exist, which many templates print as it comes."""
        known = self._template.probe([{"role": "developer", "content": "Rules"}, *GREETING])
        unknown = self._template.probe([{"role": "stranger", "content": "Rules"}, *GREETING])
        return "Rules" in known and known.lower() != unknown.lower().replace("stranger", "developer")

    @cached_property
    def _needs_short_ids(self) -> bool:
        return not self._probe_call("a" * 24, {}) and bool(self._probe_call("a" * SHORT_ID_LENGTH, {}))

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        call_id = "a" * SHORT_ID_LENGTH
        return not self._probe_call(call_id, {}) and bool(self._probe_call(call_id, "{}"))

    @cached_property
    def _numbers_calls(self) -> bool:
        """It writes a call's id, and the function's name only as a part of such an id, or not at all."""
        prompt = self._probe_call("probe_id", {})
        return "probe_id" in prompt and "probe_name" not in prompt.replace("functions.probe_name:0", "")

    def _probe_call(self, call_id: str, arguments: Any) -> str:
        return self._template.probe(_call_and_result(call_id, arguments, "Done"))

    def _probe_for_media(self, role: str, stand_in: str) -> bool:
        def prompt(content: str) -> str:
            if role == "tool":
                return self._template.probe(_call_and_result("a" * SHORT_ID_LENGTH, {}, content))
            entry = {"role": role, "content": content}
            return self._template.probe([*GREETING, entry, *GREETING] if role == "assistant" else [entry, *GREETING])

        plain, shown = prompt("Look"), prompt("Look" + stand_in)
        if "Look" not in plain:  # the role will be rewritten, with its media
            return True
        prints_the_list = shown.count("type") > plain.count("type")
        return len("".join(shown.split())) > len("".join(plain.split())) and not prints_the_list


def _labelled(entries: Sequence[Entry]) -> tuple[list[Entry], dict[str, str]]:
    """The same history with a label after each text and for each call's arguments, and what each label stands for."""
    labels: dict[str, str] = {}

    def label(what: str) -> str:
        text = f"7301{len(labels):07}"
        labels[text] = what
        return text

    labelled = []
    for entry in entries:
        copy = dict(entry)
        if STAND_IN.sub("", entry["content"]).strip():
            copy["content"] = entry["content"][:LABELLED_LENGTH] + label(f"a message of the role {entry['role']}")
        if "tool_calls" in entry:
            copy["tool_calls"] = [_with_arguments(call, {"a": label("a call")}) for call in entry["tool_calls"]]
        labelled.append(copy)
    return labelled, labels


def _call_and_result(call_id: str, arguments: Any, result: str) -> list[Entry]:
    call = {"id": call_id, "type": "function", "function": {"name": "probe_name", "arguments": arguments}}
    return [
        *GREETING,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result, "tool_call_id": call_id},
    ]


def _numbered_id(call: Entry, index: int) -> str:
    given: str = call.get("id", "")
    return given if NUMBERED_ID.fullmatch(given) else f"functions.{call['function']['name']}:{index}"


def _with_short_ids(entry: Entry) -> Entry:
    def shortened(holder: Entry, key: str) -> Entry:
        return holder | {key: holder[key][-SHORT_ID_LENGTH:].rjust(SHORT_ID_LENGTH, "0")} if key in holder else holder

    if "tool_calls" in entry:
        return entry | {"tool_calls": [shortened(call, "id") for call in entry["tool_calls"]]}
    return shortened(entry, "tool_call_id")


def _with_arguments_as_text(entry: Entry) -> Entry:
    if "tool_calls" not in entry:
        return entry
    calls = entry["tool_calls"]
    texts = (json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls)
    return entry | {"tool_calls": [*map(_with_arguments, calls, texts)]}


def _with_arguments(call: Entry, arguments: Any) -> Entry:
    return call | {"function": call["function"] | {"arguments": arguments}}
