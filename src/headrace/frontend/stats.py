"""Request metrics: token counts, and histograms of TTFT, inter-token latency and end-to-end latency."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from headrace.contract.messages import RequestOutput
from headrace.frontend.output_processor import RequestState

# In seconds, from a small model's step to a long answer's wait. They include those of SGLang's that alerts often name.
BOUNDS = tuple(round(mantissa * 10.0**power, 3) for power in range(-3, 4) for mantissa in (1, 2, 4, 6, 8))


class Histogram:
    """Unlike prometheus_client's, it takes many equal values at once."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)  # up to each bound, and beyond the last
        self.sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += times
        self.sum += seconds * times


@dataclass
class RequestMetrics:
    """Kept apart for streaming and non-streaming requests."""

    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    first_token: Histogram = field(default_factory=Histogram)
    latency: Histogram = field(default_factory=Histogram)


class Metrics:
    def __init__(self) -> None:
        self.by_streaming = {False: RequestMetrics(), True: RequestMetrics()}
        self.aborted_requests = 0
        self.cached_tokens = {"device": 0, "host": 0}
        self.queue_time = Histogram()
        self.between_tokens = Histogram()
        self.http_requests: Counter[tuple[str, ...]] = Counter()  # by route and method
        self.http_responses: Counter[tuple[str, ...]] = Counter()  # and by status
        self._last_token: dict[RequestState, float | None] = {}  # when it came, for each request that counts

    def wants(self, completion: RequestState) -> bool:
        return completion.request.measured

    def begin(self, completion: RequestState) -> None:
        self._last_token[completion] = None

    def record_output(self, completion: RequestState, output: RequestOutput) -> None:
        """Tokens that arrive in one output share the time since the previous output evenly."""
        if completion not in self._last_token:
            return
        now, last, tokens = completion.started + completion.seconds, self._last_token[completion], len(output.tokens)
        if ages := output.ages:
            last, tokens = now - ages.first_token, tokens - 1
            self.queue_time.observe(max(0.0, now - ages.admission - completion.started))
            self.by_streaming[completion.request.stream].first_token.observe(max(0.0, last - completion.started))
        if last is not None and output.tokens:
            self._last_token[completion] = now
            if tokens:
                self.between_tokens.observe((now - last) / tokens, tokens)

    def end(self, completion: RequestState) -> None:
        """A request with no finish reason has lost its client, and counts as aborted."""
        self._last_token.pop(completion, None)
        counters = self.by_streaming[completion.request.stream]
        counters.requests += 1
        counters.prompt_tokens += len(completion.prompt)
        counters.generated_tokens += len(completion.token_ids)
        self.cached_tokens["device"] += completion.cached_tokens - completion.host_tokens
        self.cached_tokens["host"] += completion.host_tokens
        if completion.finish is None or completion.finish.reason == "abort":
            self.aborted_requests += 1
        else:
            counters.latency.observe(completion.seconds)
