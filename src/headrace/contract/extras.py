"""What a request gets besides its tokens: logprobs, hidden states, routed experts, or a pooling model's embedding."""

from msgspec import Struct

from headrace.contract.sampling import Logprob, LogprobQuery


class ExtrasQuery(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which `Extras` a request wants. A pooling model gives its embedding unasked."""

    logprobs: LogprobQuery | None = None
    hidden_states_from: int | None = None  # these two are the first position wanted, which lies in the prompt
    routed_experts_from: int | None = None

    def first_position(self, prompt_length: int) -> int:
        """Of the first token whose forward pass it needs. No token from there on may come from the prefix cache."""
        positions = [prompt_length - 1, self.hidden_states_from, self.routed_experts_from]
        if self.logprobs and self.logprobs.prompt_from:
            positions.append(self.logprobs.prompt_from - 1)
        return min(position for position in positions if position is not None)


class Extras(Struct, kw_only=True, array_like=True):
    """Those of one step, or of several in a row. A list that was not asked for is empty."""

    prompt_logprobs: list[Logprob] = []
    logprobs: list[Logprob] = []  # one for each sampled token
    # These two have an entry for each position: first in the prompt, then those that tokens were sampled after.
    hidden_states: list[list[float]] = []  # the final ones, which the logits come from
    routed_experts: list[bytes] = []  # int32, [layers, top k]
    embedding: bytes = b""  # float32

    def extend(self, later: "Extras") -> None:
        self.prompt_logprobs += later.prompt_logprobs
        self.logprobs += later.logprobs
        self.hidden_states += later.hidden_states
        self.routed_experts += later.routed_experts
        self.embedding += later.embedding

    def drop_last(self, tokens: int) -> None:
        """Removes the entries of so many sampled tokens, which followed a stop or a rejected draft."""
        if tokens:
            del self.logprobs[-tokens:], self.hidden_states[-tokens:], self.routed_experts[-tokens:]
