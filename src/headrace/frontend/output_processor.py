"""Output processing: detokenises one sample's tokens, and applies stop strings and the chat parsers.

A non-streaming response is the concatenation of what `take` returns, so it equals the stream.
"""

import base64
import logging
import time

from msgspec import Struct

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
    scores: list[Logprob]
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
        self.hidden_states: list[list[float]] = []  # from the first position that was asked for
        self.pooled = b""  # float32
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
        self._scores: list[Logprob] = []
        self._prompt_scores: list[Logprob] = []
        self._experts: list[bytes] = []
        self._taken = 0

    @property
    def seconds(self) -> float:
        """The latency up to this sample's own finish, however late the call ends or the client reads."""
        return (self._ended or time.perf_counter()) - self.started

    @property
    def prompt_scores(self) -> list[Logprob]:
        """The prompt's logprobs, from the token after `logprob_start_len`."""
        assert self.request.logprobs is not None
        wanted = len(self.prompt) - self.request.logprobs.start - 1
        return self._prompt_scores[max(0, len(self._prompt_scores) - wanted) :]  # hidden states can call for more

    @property
    def routed_experts(self) -> str:
        """In base64, from the first position that was asked for, to that of the last token but one."""
        assert self.engine_request.logprobs is not None and self.request.experts_from is not None
        first = (self.engine_request.logprobs.prompt_from or len(self.prompt)) - 1
        end = len(self.prompt) + len(self.token_ids) - 1
        return base64.b64encode(b"".join(self._experts[self.request.experts_from - first : end - first])).decode()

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
        if self.engine_request.logprobs:
            self._keep_scores(output.prompt_scores, output.scores[:kept] if output.tokens else output.scores)
        elif output.scores:
            self.pooled = output.scores[0].pooled

    def take(self) -> OutputDelta:
        """What is new since the last call."""
        events = self._chat.take() if self._chat else []
        delta = OutputDelta("".join(self._text), self.token_ids[self._taken :], self._scores, events)
        self._text = []
        self._scores = []
        self._taken = len(self.token_ids)
        return delta

    def _keep_scores(self, prompt_scores: list[Logprob], scores: list[Logprob]) -> None:
        if self.request.logprobs:
            self._prompt_scores += prompt_scores
            self._scores += scores
        if self.request.experts_from is not None:
            self._experts += (score.experts for score in (*prompt_scores, *scores))
        if self.request.hidden_states:
            self.hidden_states += (score.hidden for score in (*prompt_scores, *scores))
            if self.request.hidden_states == "last":
                del self.hidden_states[:-1]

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
