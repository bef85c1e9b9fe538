"""Rewrites of a conversation, for a chat template that rejects it or drops a part of it.

Each keeps every text, call and result, and the order of the media, by which they are matched with their files. None
changes the entries that it is given.
"""

import json
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby

from headrace.frontend.chat.messages import STAND_IN, Entry, plain_text
from headrace.frontend.protocol.chat import REASONING_KEYS

Rewrite = Callable[[list[Entry]], list[Entry]]

INSTRUCTIONS = ("system", "developer")
BLANK = " "  # some templates refuse a message that is empty


def identify_calls(entries: list[Entry]) -> list[Entry]:
    """Each call gets an id, and each result that of its call."""
    return renumber_calls(entries, lambda call, index: call.get("id") or f"call{index:05}")


def name_results(entries: list[Entry]) -> list[Entry]:
    named, names = [], {}
    for entry in entries:
        for call in entry.get("tool_calls", ()):
            names[call.get("id")] = call["function"]["name"]
        if entry["role"] == "tool" and "name" not in entry and entry.get("tool_call_id") in names:
            named.append(entry | {"name": names[entry.get("tool_call_id")]})
        else:
            named.append(entry)
    return named


def renumber_calls(entries: list[Entry], new_id: Callable[[Entry, int], str]) -> list[Entry]:
    """`new_id` is given a call, and its index among all of them."""
    renumbered, count = [], 0
    awaited: dict[str | None, deque[str]] = {}  # the new ids of the latest calls, by those that they came with
    for entry in entries:
        if "tool_calls" in entry:
            calls = [call | {"id": new_id(call, index)} for index, call in enumerate(entry["tool_calls"], count)]
            count += len(calls)
            awaited = {}
            for old, new in zip(entry["tool_calls"], calls, strict=True):
                awaited.setdefault(old.get("id"), deque()).append(new["id"])
            renumbered.append(entry | {"tool_calls": calls})
        elif entry["role"] == "tool" and (call_id := _take_awaited(awaited, entry.get("tool_call_id"))):
            renumbered.append(entry | {"tool_call_id": call_id})
        else:
            renumbered.append(entry)
    return renumbered


def _take_awaited(awaited: dict[str | None, deque[str]], old_id: str | None) -> str | None:
    """Where either side has no id, results answer calls in order."""
    if old_id not in awaited:
        old_id = next(iter(awaited), None) if old_id is None else None
    if old_id not in awaited:
        return None
    new_id = awaited[old_id].popleft()
    if not awaited[old_id]:
        del awaited[old_id]
    return new_id


def developer_as_system(entries: list[Entry]) -> list[Entry]:
    return [entry | {"role": "system"} if entry["role"] == "developer" else entry for entry in entries]


def merge_first_instructions(entries: list[Entry]) -> list[Entry]:
    count = _count_first_instructions(entries)
    return [_merged(entries[:count]), *entries[count:]] if count else entries


def later_instructions_as_user(entries: list[Entry]) -> list[Entry]:
    """Moving them to the front would change the start of the prompt, and lose its cached prefix."""
    count = _count_first_instructions(entries)
    later = [entry | {"role": "user"} if entry["role"] in INSTRUCTIONS else entry for entry in entries[count:]]
    return entries[:count] + later


def first_instruction_as_user(entries: list[Entry]) -> list[Entry]:
    if entries[0]["role"] not in INSTRUCTIONS:
        return entries
    if len(entries) > 1 and entries[1]["role"] == "user":
        return [_merged(entries[:2]) | {"role": "user"}, *entries[2:]]
    return [entries[0] | {"role": "user"}, *entries[1:]]


def stray_results_as_user(entries: list[Entry]) -> list[Entry]:
    """Tool results that do not follow their call, as when a client has truncated its history."""
    restated: list[Entry] = []
    called: set[str | None] = set()
    for are_results, run in groupby(entries, key=lambda entry: entry["role"] == "tool"):
        group = list(run)
        if not are_results:
            called = {call.get("id") for call in group[-1].get("tool_calls", ())}
            restated += group
        elif called and (None in called or {result.get("tool_call_id") for result in group} <= called | {None}):
            restated += group
        else:
            [results] = tool_results_as_text(group)
            restated.append(results | {"content": f"From an earlier call:\n{results['content']}"})
    return restated


def merge_neighbours(entries: list[Entry]) -> list[Entry]:
    """Messages of the user, or of the assistant, that follow each other become one."""
    merged: list[Entry] = []
    for role, run in groupby(entries, key=lambda entry: entry["role"]):
        group = list(run)
        merged += [_merged(group)] if role in ("user", "assistant") else group
    return merged


def one_call_per_message(entries: list[Entry]) -> list[Entry]:
    """Each result follows a message that has only its call. The first such message keeps the text and the reasoning."""
    split: list[Entry] = []
    pending: dict[str, Entry] = {}  # the calls of the latest message that are yet to be written
    said: Entry = {}

    def write(call_ids: Sequence[str]) -> None:
        nonlocal said
        for call_id in call_ids:
            split.append(said | {"tool_calls": [pending.pop(call_id)]})
            said = {"role": "assistant", "content": ""}

    if all(len(entry.get("tool_calls", ())) < 2 for entry in entries):
        return entries
    for entry in _with_distinct_ids(entries):
        if entry["role"] != "tool":
            write(list(pending))  # these got no result
        elif entry.get("tool_call_id") in pending:
            write([entry["tool_call_id"]])
        if "tool_calls" in entry:
            said, pending = entry, {call["id"]: call for call in entry["tool_calls"]}
        else:
            split.append(entry)
    write(list(pending))
    return split


def _with_distinct_ids(entries: list[Entry]) -> list[Entry]:
    seen: set[str] = set()

    def distinct(call: Entry, index: int) -> str:
        call_id: str = call.get("id") or f"call{index:05}"
        if call_id in seen:
            call_id = f"{call_id}{index}"
        seen.add(call_id)
        return call_id

    return renumber_calls(entries, distinct)


def text_of_past_calls_into_answer(entries: list[Entry]) -> list[Entry]:
    """In a turn that is over, what the assistant said beside its calls opens its answer."""
    past = _start_of_last_turn(entries)
    moved: list[Entry] = []
    texts: list[Entry] = []
    for entry in entries[:past]:
        if _has_text_and_calls(entry):
            texts.append({"role": "assistant", "content": entry["content"]})
            moved.append(entry | {"content": ""})
        elif texts and entry["role"] == "assistant" and "tool_calls" not in entry:
            moved.append(_merged([*texts, entry]))
            texts = []
        elif texts and entry["role"] == "user":
            moved += [_merged(texts), entry]
            texts = []
        else:
            moved.append(entry)
    return moved + entries[past:]


def reasoning_beside_calls_into_text(entries: list[Entry]) -> list[Entry]:
    """For a template with one place for what comes before a call."""
    joined = []
    for entry in entries:
        if _has_text_and_calls(entry) and entry.get("reasoning_content"):
            rest = {key: value for key, value in entry.items() if key not in REASONING_KEYS}
            joined.append(rest | {"content": f"{plain_text(entry['reasoning_content'])}\n\n{entry['content']}"})
        else:
            joined.append(entry)
    return joined


def text_before_calls(entries: list[Entry]) -> list[Entry]:
    """In the turn that goes on, what the assistant said beside a call is a message of its own."""
    past = _start_of_last_turn(entries)
    split = entries[:past]
    for entry in entries[past:]:
        if _has_text_and_calls(entry):
            split += [{"role": "assistant", "content": entry["content"]}, entry | {"content": ""}]
        else:
            split.append(entry)
    return split


def fill_empty_messages(entries: list[Entry]) -> list[Entry]:
    """An assistant message is empty if, for example, it was cut off during its reasoning."""
    return [entry if entry["content"] or "tool_calls" in entry else entry | {"content": BLANK} for entry in entries]


def alternate_roles(entries: list[Entry]) -> list[Entry]:
    """Blank messages make the user speak first, and the two take turns. A turn of calls ends with an answer."""
    filled: list[Entry] = []
    users_turn = True
    for entry in entries:
        if entry["role"] == "user" and not users_turn:
            filled.append({"role": "assistant", "content": BLANK})
        elif entry["role"] == "assistant" and users_turn:
            # Mistral's templates repeat the tools before each message that equals the user's last, so none may.
            filled.append({"role": "user", "content": BLANK, "index": len(filled)})
        if entry["role"] in ("user", "assistant"):
            users_turn = entry["role"] == "assistant" and "tool_calls" not in entry
        filled.append(entry)
    if all(entry["role"] in INSTRUCTIONS for entry in entries):
        filled.append({"role": "user", "content": BLANK})
    return filled


def tool_calls_as_text(entries: list[Entry]) -> list[Entry]:
    """Tool calls become text in the Hermes format."""
    rewritten = []
    for entry in entries:
        calls = (plain_text(json.dumps(call["function"], ensure_ascii=False)) for call in entry.get("tool_calls", ()))
        texts = [entry["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        rest = {key: value for key, value in entry.items() if key != "tool_calls"}
        rewritten.append(rest | {"content": "\n".join(filter(None, texts))})
    return rewritten


def tool_results_as_text(entries: list[Entry]) -> list[Entry]:
    """Consecutive tool results become one user message in the Hermes format."""
    rewritten: list[Entry] = []
    for are_results, run in groupby(entries, key=lambda entry: entry["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{entry['content']}\n</tool_response>" for entry in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten


def add_instruction(entries: list[Entry], text: str) -> list[Entry]:
    instruction = {"role": "system", "content": plain_text(text)}
    if entries[0]["role"] in INSTRUCTIONS:
        return [_merged([entries[0], instruction]), *entries[1:]]
    return [instruction, *entries]


def media_into_user_messages(entries: list[Entry], shows_media: Callable[[str, str], bool]) -> list[Entry]:
    """The media of a role for which the template shows none follow in a message of the user's.

    `shows_media` is given a role and a stand-in.
    """
    moved: list[Entry] = []
    for role, run in groupby(entries, key=lambda entry: entry["role"]):
        group = list(run)
        media = "".join(found for entry in group for found in STAND_IN.findall(entry["content"]))
        if media and role != "user" and not shows_media(role, media[0]):
            moved += [entry | {"content": STAND_IN.sub("", entry["content"])} for entry in group]
            moved.append({"role": "user", "content": media})
        else:
            moved += group
    return moved


def _merged(entries: Sequence[Entry]) -> Entry:
    """With the role of the first."""
    if len(entries) == 1:
        return entries[0]
    merged = entries[0] | {"content": "\n\n".join(entry["content"] for entry in entries if entry["content"])}
    if reasoning := "\n\n".join(filter(None, (entry.get("reasoning_content") for entry in entries))):
        merged |= dict.fromkeys(REASONING_KEYS, reasoning)
    if calls := [call for entry in entries for call in entry.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _has_text_and_calls(entry: Entry) -> bool:
    """A text with media must stay where it is."""
    return "tool_calls" in entry and bool(entry["content"].strip()) and not STAND_IN.search(entry["content"])


def _count_first_instructions(entries: Sequence[Entry]) -> int:
    return next((index for index, entry in enumerate(entries) if entry["role"] not in INSTRUCTIONS), len(entries))


def _start_of_last_turn(entries: Sequence[Entry]) -> int:
    """Just after the user's last message."""
    return max((index + 1 for index, entry in enumerate(entries) if entry["role"] == "user"), default=0)


# In the order in which they apply, which is also from the mildest to the most drastic.
REWRITES: tuple[Rewrite, ...] = (
    identify_calls,
    merge_first_instructions,
    developer_as_system,
    later_instructions_as_user,
    stray_results_as_user,
    merge_neighbours,
    one_call_per_message,
    text_of_past_calls_into_answer,
    reasoning_beside_calls_into_text,
    text_before_calls,
    first_instruction_as_user,
    fill_empty_messages,
    alternate_roles,
    name_results,
    tool_calls_as_text,
    tool_results_as_text,
    merge_neighbours,
    alternate_roles,
)
