"""Merges the small items of the Responses and Messages APIs into the whole turns that chat templates want."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from headrace.frontend.protocol.fields import Fields


class Text(Fields):
    text: str


class Image(Fields):
    @abstractmethod
    def address(self) -> dict[str, str]:
        """As `image_url` in a chat completion."""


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
            self.say("user" if self._turns and self._turns[-1]["role"] != "system" else "system", [Text(text=text)])

    def say(self, role: str, parts: Sequence[Text | Image]) -> None:
        self._turn(role)["content"] += parts

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str | None, parts: Sequence[Text | Image]) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def forget_past_reasoning(self) -> None:
        """Drops the reasoning from before the user's last message."""
        last = max((index for index, turn in enumerate(self._turns) if turn["role"] == "user"), default=0)
        for turn in self._turns[:last]:
            turn.pop("reasoning_content", None)

    def messages(self) -> list[dict[str, Any]]:
        return [*map(_chat_message, self._turns)]

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def _chat_message(turn: dict[str, Any]) -> dict[str, Any]:
    reasoning = {"reasoning_content": "\n".join(turn["reasoning_content"])} if "reasoning_content" in turn else {}
    return turn | {"content": _chat_parts(turn["content"])} | reasoning


def _chat_parts(parts: Sequence[Text | Image]) -> list[dict[str, Any]]:
    return [
        {"type": "image_url", "image_url": part.address()}
        if isinstance(part, Image)
        else {"type": "text", "text": part.text}
        for part in parts
        if isinstance(part, Image) or part.text
    ]
