"""Maps a request's thinking switch and reasoning effort to the variables that its chat template reads."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from headrace.frontend.chat.template import GREETING, ChatTemplate
from headrace.frontend.protocol.chat import Conversation

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class ThinkingVariables:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def over(self, defaults: Mapping[str, Any], conversation: Conversation) -> dict[str, Any]:
        """`defaults`, with what the request says on thinking laid over them."""
        variables = dict(defaults)
        if (thinks := conversation.thinking_switch) is None:
            return variables
        variables |= {"enable_thinking": thinks, "thinking": thinks}
        if self._has_modes:
            variables["thinking_mode"] = "enabled" if thinks else "disabled"
        if not thinks:
            variables.pop("reasoning_effort", None)
            if self._switches_by_effort:
                variables["reasoning_effort"] = "none"
        elif conversation.effort not in (None, "none"):
            variables["reasoning_effort"] = self._nearest(conversation.effort)
        elif self._switches_by_effort and self._greet(**variables) == self._greet(reasoning_effort="none"):
            variables["reasoning_effort"] = self._nearest("medium")
        return variables

    @property
    def can_turn_off(self) -> bool:
        return self._has_switch or self._has_modes or self._switches_by_effort

    def _nearest(self, effort: Any) -> Any:
        """Templates take different levels, and agents send theirs without knowing the model. A tie goes upwards."""
        if effort not in EFFORTS or not self._efforts:
            return effort
        return min(reversed(self._efforts), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))

    @cached_property
    def _efforts(self) -> list[str]:
        return [each for each in EFFORTS if self._greet(enable_thinking=True, thinking=True, reasoning_effort=each)]

    @cached_property
    def _has_switch(self) -> bool:
        on, off = (self._greet(enable_thinking=each, thinking=each) for each in (True, False))
        return on != off

    @cached_property
    def _has_modes(self) -> bool:
        on, off = (self._greet(thinking_mode=each) for each in ("enabled", "disabled"))
        return bool(on and off) and on != off and not self._has_switch

    @cached_property
    def _switches_by_effort(self) -> bool:
        """It has a list of levels, and "none" is one. A template that prints any level was not trained on that one."""
        lists_levels = not self._greet(reasoning_effort="unheard-of")
        return lists_levels and bool(self._greet(reasoning_effort="none")) and not self._has_switch

    def _greet(self, **variables: Any) -> str:
        return self._template.probe(GREETING, variables)
