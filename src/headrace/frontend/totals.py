"""What the requests that have ended add up to."""

from msgspec import Struct

from headrace.frontend.completion import Completion


class Totals(Struct):
    requests: int = 0
    aborted_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    def add(self, completion: Completion) -> None:
        """One with no finish has lost its client."""
        self.requests += 1
        self.aborted_requests += completion.finish is None or completion.finish.reason == "abort"
        self.prompt_tokens += len(completion.prompt)
        self.cached_tokens += completion.cached_tokens
        self.generated_tokens += len(completion.token_ids)
