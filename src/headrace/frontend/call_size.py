"""Size limits on one API call, summed over all of its prompts and samples."""

from headrace.config.server_args import Flags
from headrace.contract.messages import EngineInfo
from headrace.errors import RequestError
from headrace.frontend import limits
from headrace.frontend.limits import Allowance
from headrace.frontend.request import ChildRequest

FEWER = "Ask for fewer, or for fewer tokens"


class CallSize:
    def __init__(self, flags: Flags, engine: EngineInfo) -> None:
        self._engine = engine
        self._max_in_flight = flags.dp_size * engine.max_running_requests + flags.max_queued_requests
        self.inputs = Allowance(limits.MAX_INPUT_VALUES, "tokens of prompts and characters of grammars, times n")
        self.stop_patterns = Allowance(limits.MAX_STOP_PATTERNS, "different patterns in stop_regex")
        self._listed = Allowance(limits.MAX_LISTED_IN_CALL, "entries in logit_bias and stop_token_ids, times n")
        self._media_bytes = Allowance(limits.MAX_MEDIA_BYTES, "bytes of images and audio, times n")
        self._logprobs = Allowance(limits.MAX_LOGPROBS, "logprobs to return", FEWER)
        self._hidden_values = Allowance(limits.MAX_HIDDEN_VALUES, "values for return_hidden_states", 'Try "last"')
        self._experts = Allowance(limits.MAX_EXPERT_IDS, "ids for return_routed_experts", FEWER)

    def check_sequences(self, count: int) -> None:
        """A call that would not fit even an empty queue gets 400, because 503 would invite a retry."""
        if count > (most := min(limits.MAX_SEQUENCES, self._max_in_flight)):
            reason = "" if most == limits.MAX_SEQUENCES else ", with those that --max-queued-requests lets wait"
            raise RequestError(f"The prompts times n make {count} sequences, and one call may have {most}{reason}.")

    def add(self, child: ChildRequest) -> None:
        """Counts all `n` samples of the child's parent request."""
        request, engine_request, samples = child.request, child.engine_request, child.request.sampling.n
        prompt, sampling, constraint = len(child.prompt), engine_request.sampling, engine_request.constraint
        grammar = len(constraint.source) + len(constraint.alternative or "") if constraint else 0
        self.inputs.spend(
            samples * (prompt + grammar + len(sampling.processor_params) + len(engine_request.cache_salt))
        )
        self._listed.spend(samples * (len(sampling.logit_bias) + len(sampling.stop_ids)))
        self._media_bytes.spend(samples * sum(len(each.upload.data) for each in engine_request.media if each.upload))
        if query := engine_request.logprobs:
            # A request for no tokens still gets the logprobs of the first.
            positions = samples * (max(1, sampling.max_new_tokens) + prompt - (query.prompt_from or prompt))
            self._logprobs.spend(positions * (1 + query.top + len(query.token_ids)))
            self._hidden_values.spend(positions * self._engine.hidden_size * (request.hidden_states is True))
            self._experts.spend(positions * self._engine.routed_experts * query.experts)
