"""Parses a response of any route, whole or streamed, into the parts that must not depend on the server's load."""

import json
from dataclasses import dataclass, field

from tests.soak.questions import AGENT_ROUTES, CHAT, COMPLETE, GENERATE, MESSAGE, RESPOND
from tests.support.servers import strict_json


@dataclass
class Choice:
    text: str = ""
    token_ids: list = field(default_factory=list)
    logprobs: dict = field(default_factory=dict)  # lists, by name
    calls: list = field(default_factory=list)  # a name and its arguments, joined
    finish: str | None = None
    matched: int | str | None = None
    tokens: int | None = None  # from a route that gives no ids


def read_answer(path, content, stream):
    """The choices, in order."""
    if stream:
        *frames, rest = content.split(b"\n\n")
        assert not rest and (path in AGENT_ROUTES or frames.pop() == b"data: [DONE]")
        replies = [strict_json(frame.partition(b"data: ")[2]) for frame in frames]
    else:
        replies = strict_json(content)
        replies = replies if isinstance(replies, list) else [replies]
    assert not any(reply.get("error") for reply in replies), replies
    return READERS[path](replies, stream)


def read_native(replies, stream):
    if stream:  # each event is all that there is so far
        latest = {event.get("index", 0): event for event in replies}
        replies = [latest[index] for index in range(len(latest))]
    choices = []
    for reply in replies:
        logprobs = {name: value for name, value in reply["meta_info"].items() if name.endswith("_logprobs")}
        finish = reply["meta_info"]["finish_reason"]
        choices.append(Choice(reply["text"], reply["output_ids"], logprobs, [], finish["type"], finish.get("matched")))
    return choices


def read_completions(replies, stream):
    choices = {}
    for part in (part for reply in replies for part in reply["choices"]):
        choice = choices.setdefault(part["index"], Choice())
        assert choice.finish is None, "a choice went on after its end"
        message = part.get("message") or part.get("delta") or {"content": part["text"]}
        choice.text += message["content"] or ""
        choice.token_ids += part.get("token_ids", []) + part.get("response_token_ids", [])
        for name, values in (part["logprobs"] or {}).items():
            choice.logprobs.setdefault(name, []).extend(values)
        for call in message.get("tool_calls") or ():
            if name := call["function"].get("name"):
                choice.calls.append(name)
            choice.calls[-1] += call["function"]["arguments"]
        choice.finish, choice.matched = part["finish_reason"], part["matched_stop"]
    return [choices[index] for index in range(len(choices))]


def read_response(replies, stream):
    response = replies[-1]["response"] if stream else replies[0]
    parts = [part for item in response["output"] for part in item.get("content", ())]
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    text = "".join(part["text"] for part in parts)
    if stream:
        assert "".join(event.get("delta", "") for event in replies) == text + "".join(c["arguments"] for c in calls)
    logprobs = {"content": [entry for part in parts for entry in part["logprobs"]]}
    named = [call["name"] + call["arguments"] for call in calls]
    return [Choice(text, [], logprobs, named, response["status"], tokens=response["usage"]["output_tokens"])]


def read_message(replies, stream):
    message = join_message(replies) if stream else replies[0]
    text = "".join(block.get("text", "") for block in message["content"])
    complete = message["stop_reason"] == "tool_use"  # the arguments of a call that is cut off are not JSON
    calls = [block["name"] + complete * json.dumps(block["input"]) for block in message["content"] if "name" in block]
    ending = (message["stop_reason"], message["stop_sequence"], message["usage"]["output_tokens"])
    return [Choice(text, [], {}, calls, *ending)]


def join_message(events):
    *_, ending, last = events
    assert last["type"] == "message_stop"
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for index, block in enumerate(blocks):
        deltas = [event["delta"] for event in events if "delta" in event and event.get("index") == index]
        if block["type"] == "text":
            block["text"] = "".join(delta["text"] for delta in deltas)
        elif ending["delta"]["stop_reason"] == "tool_use":
            block["input"] = json.loads("".join(delta["partial_json"] for delta in deltas))
    return {"content": blocks, "usage": ending["usage"], **ending["delta"]}


READERS = {
    GENERATE: read_native,
    COMPLETE: read_completions,
    CHAT: read_completions,
    RESPOND: read_response,
    MESSAGE: read_message,
}
