"""Output processing: detokenises one sample's tokens, and applies stop strings and the chat parsers.

A non-streaming response is the concatenation of what `take` returns, so it equals the stream.
"""

import base64
import logging
import time

from msgspec import Struct

from headrace.contract.extras import Extras
from headrace.contract.messages import Finish, RequestOutput, SpecStats
from headrace.contract.sampling import Logprob
from headrace.errors import RequestError
from headrace.frontend.chat.reply import ChatReply
from headrace.frontend.parsers import Event
from headrace.frontend.request import ChildRequest
from headrace.frontend.stops import StopScanner
from headrace.frontend.tokenizer.detokenizer import Detokenizer
from headrace.frontend.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class OutputDelta(Struct, frozen=True):
    """What one sample has added since the last `take`."""

    text: str  # outside a chat
    token_ids: list[int]
    logprobs: list[Logprob]
    events: list[Event]  # in a chat: the text, parsed into reasoning, content and tool calls


class RequestState:
    """The output so far of one `ChildRequest`."""

    def __init__(self, index: int, child: ChildRequest, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.rid, self.request, self.prompt, self.engine_request, stop_patterns, self.check = child
        self.token_ids: list[int] = []  # with the token that stopped it
        self.cached_tokens = 0
        self.host_tokens = 0
        self.preemptions = 0
        self.drafts: SpecStats | None = None
        self.weight_version = ""  # as of its latest token
        self.finish: Finish | None = None
        self.matched: int | str | None = None  # the stop token, string or pattern
        self.extras = Extras()  # so far, except for the logprobs that have been taken
        self.reasoning_tokens = 0
        self.called_tools = False  # it has ended by itself, with calls that are complete
        self.started = time.perf_counter()
        self._ended: float | None = None

        fields, chat = self.request.sampling, self.request.chat
        markers = chat.marker_ids if chat else frozenset()
        self._detokenizer = Detokenizer(tokenizer, fields.skip_special_tokens, markers) if tokenizer else None
        self._stops = StopScanner(fields.stop, stop_patterns, keep_stop=fields.no_stop_trim)
        self._chat = ChatReply(chat.new_parser(), self._stops, keeps_answer=self.check is not None) if chat else None
        self._text: list[str] = []  # since the last `take`
        self._whole_text: list[str] = []  # only for a check
        self._taken = 0

    @property
    def seconds(self) -> float:
        """The latency up to this sample's own finish, however late the call ends or the client reads."""
        return (self._ended or time.perf_counter()) - self.started

    @property
    def routed_experts(self) -> str:
        """In base64, from the first position that was asked for, to that of the last token but one."""
        query, wanted = self.engine_request.extras, self.request.experts_from
        assert query is not None and query.routed_experts_from is not None and wanted is not None
        first, end = query.routed_experts_from, len(self.prompt) + len(self.token_ids) - 1
        return base64.b64encode(b"".join(self.extras.routed_experts[wanted - first : end - first])).decode()

    @property
    def needs_check(self) -> bool:
        """Whether its grammar ended it with an answer. Output cut short by a limit or a stop string is not checked."""
        if self.check is None or self.finish is None:
            return False
        return self.finish.reason == "stop" and isinstance(self.matched, int) and not self.called_tools

    @property
    def answer(self) -> str:
        """Kept only for a `check`."""
        return self._chat.answer if self._chat else "".join(self._whole_text)

    def update(self, output: RequestOutput) -> None:
        self.cached_tokens = output.cached_tokens
        self.host_tokens = output.host_tokens
        self.preemptions = output.preemptions
        self.drafts = output.drafts
        self.finish = output.finish
        if output.finish and output.finish.reason == "stop":
            self.matched = output.tokens[-1]
        try:
            kept = self._decode(self._detokenizer, output.tokens) if self._detokenizer else len(output.tokens)
        except RequestError as error:
            kept, self.finish = 0, Finish("abort", str(error), error.status)
        except Exception as error:  # this runs for all requests in turn, and the others must not suffer
            logger.exception("The output of request %s could not be read.", self.rid)
            kept, self.finish = 0, Finish("abort", f"The output could not be read: {error!r}", 500)
        self.token_ids += output.tokens[:kept]
        if self.finish is not None:
            self._ended = time.perf_counter()
        if output.extras:
            output.extras.drop_last(len(output.tokens) - kept)
            self.extras.extend(output.extras)
            if self.request.hidden_states == "last":
                del self.extras.hidden_states[:-1]

    def take(self) -> OutputDelta:
        """What is new since the last call."""
        events = self._chat.take() if self._chat else []
        delta = OutputDelta("".join(self._text), self.token_ids[self._taken :], self.extras.logprobs, events)
        self._text = []
        self.extras.logprobs = []
        self._taken = len(self.token_ids)
        return delta

    def _decode(self, detokenizer: Detokenizer, tokens: list[int]) -> int:
        """Returns how many of the tokens count: a stop string drops those after it."""
        stops = self._stops
        kept = 0
        for kept, token in enumerate(tokens, 1):
            if kept == len(tokens) and self.matched is not None and not self.request.sampling.no_stop_trim:
                # The stop token's text is left out, unless it completes a stop string, which ranks first.
                unfinished = detokenizer.flush()
                text = unfinished + detokenizer.push(token) + detokenizer.flush()
                in_answer = self._chat is None or self._chat.in_answer
                text = text if in_answer and stops.would_match(text) else unfinished
            else:
                text = detokenizer.push(token)
            if self._chat is None:
                self._write(stops.push(text))
            elif self._chat.push(text):  # reasoning comes first, so all tokens so far were part of it
                self.reasoning_tokens = len(self.token_ids) + kept
            if stops.matched is not None:
                break
        if stops.matched is None and self.finish is not None:
            self._end(detokenizer.flush(), cut_off=self.finish.reason != "stop")
        if stops.matched is not None:
            self.finish, self.matched = Finish("stop"), stops.matched
        if self._chat is not None and self.finish is not None:
            self.called_tools = self.finish.reason == "stop" and self._chat.has_whole_calls
        return kept

    def _end(self, rest: str, cut_off: bool) -> None:
        if self._chat is None:
            self._write(self._stops.flush() + rest)
        else:
            self._chat.finish(rest, cut_off)

    def _write(self, text: str) -> None:
        self._text.append(text)
        if self.check is not None:
            self._whole_text.append(text)
