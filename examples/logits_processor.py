"""A logits processor with state: it lets a reply use each token only so many times.

Run: python examples/logits_processor.py [MODEL]
"""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

import headrace

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


class Uses(NamedTuple):
    limit: int
    counts: Counter[int]  # by token id


class UseLimit(headrace.LogitsProcessor[Uses]):
    """One instance serves every request, so all that belongs to a sequence is in its state, and none in `self`."""

    def init(self, params: Mapping[str, Any], prompt_ids: Sequence[int]) -> Uses:
        # `params` is the request's `custom_params`. Raising here refuses that request, and no other.
        if params["limit"] < 1:
            raise ValueError("limit must be at least 1")
        return Uses(params["limit"], Counter())

    def advance(self, state: Uses, token_id: int) -> Uses:
        # Return a new state and leave the old one as it is: the engine goes back to it if a draft is rejected.
        return state._replace(counts=state.counts + Counter([token_id]))

    def apply(self, state: Uses, logits: Tensor) -> Tensor:
        # `logits` is [vocabulary], and may be changed in place.
        spent = [token_id for token_id, count in state.counts.items() if count >= state.limit]
        logits[spent] = float("-inf")
        return logits


PROMPT = "He said: no no no no no no no no no no no no"
SAMPLING = {"temperature": 0, "max_new_tokens": 8}

# A server takes it as `--logits-processors use_limit=your_module:UseLimit`.
with headrace.Engine(model_path=MODEL, logits_processors={"use_limit": UseLimit()}) as engine:
    print("no limit:", repr(engine.generate(PROMPT, SAMPLING)["text"]))
    for limit in (3, 1):
        sampling = SAMPLING | {"custom_params": {"limit": limit}}
        reply = engine.generate(PROMPT, sampling, custom_logit_processor="use_limit")
        print(f"limit {limit}:", repr(reply["text"]))
