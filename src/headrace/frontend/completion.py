"""One sample's output as it grows. A whole reply is the join of what `take` returns, so it equals the stream."""

import time
from typing import NamedTuple

from headrace.contract.messages import Finish, Output
from headrace.contract.sampling import Score
from headrace.frontend.detokenizer import Detokenizer, StopScanner
from headrace.frontend.request import Job
from headrace.frontend.tokenizer import Tokenizer


class Piece(NamedTuple):
    text: str
    token_ids: list[int]
    scores: list[Score]


class Completion:
    def __init__(self, index: int, job: Job, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.rid, self.request, self.submit = job
        self.token_ids: list[int] = []  # with the token that stopped it
        self.prompt_scores: list[Score] = []
        self.cached_tokens = 0
        self.preemptions = 0
        self.finish: Finish | None = None
        self.matched: int | str | None = None  # the stop token or string
        self.started = time.perf_counter()

        fields = self.request.sampling
        self._detokenizer = Detokenizer(tokenizer, fields.skip_special_tokens) if tokenizer else None
        self._stops = StopScanner(fields.stop, keep_stop=fields.no_stop_trim)
        self._text: list[str] = []
        self._scores: list[Score] = []
        self._taken = 0

    def absorb(self, output: Output) -> None:
        self.prompt_scores += output.prompt_scores
        self.cached_tokens = output.cached_tokens
        self.preemptions = output.preemptions
        self.finish = output.finish
        if output.finish and output.finish.reason == "stop":
            self.matched = output.tokens[-1]
        kept = self._decode(self._detokenizer, output.tokens) if self._detokenizer else len(output.tokens)
        self.token_ids += output.tokens[:kept]
        self._scores += output.scores[:kept] if output.tokens else output.scores

    def take(self) -> Piece:
        """What is new since the last call."""
        piece = Piece("".join(self._text), self.token_ids[self._taken :], self._scores)
        self._text = []
        self._scores = []
        self._taken = len(self.token_ids)
        return piece

    def _decode(self, detokenizer: Detokenizer, tokens: list[int]) -> int:
        """Returns how many of the tokens count: a stop string drops those after it."""
        stops = self._stops
        kept = 0
        for kept, token in enumerate(tokens, 1):
            if kept == len(tokens) and self.matched is not None and not self.request.sampling.no_stop_trim:
                # The stop token's text is left out, unless it completes a stop string, which ranks first.
                unfinished = detokenizer.flush()
                text = unfinished + detokenizer.push(token)
                self._text.append(stops.push(text if stops.would_match(text) else unfinished))
                detokenizer.flush()
            else:
                self._text.append(stops.push(detokenizer.push(token)))
            if stops.matched is not None:
                break
        if stops.matched is not None:
            self.finish, self.matched = Finish("stop"), stops.matched
        elif self.finish is not None:
            self._text.append(stops.flush() + detokenizer.flush())
        return kept
