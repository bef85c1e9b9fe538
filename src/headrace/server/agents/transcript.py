"""Both protocols give a conversation as a run of small items. Chat templates want whole turns."""

from collections.abc import Iterable
from typing import Any

from headrace.frontend.fields import Fields


class Text(Fields):
    text: str


def joined(parts: Iterable[Text]) -> str:
    return "\n".join(part.text for part in parts)


class Transcript:
    """Gathers items into chat messages. Neighbours of one role share a turn, as many templates demand."""

    def __init__(self) -> None:
        self._turns: list[dict[str, Any]] = []

    def instruct(self, text: str) -> None:
        # Many templates refuse or drop a system message that is not the first. Moving it to the front would change
        # the start of the prompt and lose the cached prefix, so it stays where it is, in the user's voice.
        if text:
            self.say("user" if self._turns and self._turns[-1]["role"] != "system" else "system", text)

    def say(self, role: str, text: str) -> None:
        self._turn(role)["content"].append(text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str | None, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": [text]})

    def messages(self) -> list[dict[str, Any]]:
        return [
            turn | {key: "\n".join(filter(None, turn[key])) for key in ("content", "reasoning_content") if key in turn}
            for turn in self._turns
        ]

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]
