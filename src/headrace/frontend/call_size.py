"""Size limits on one API call, summed over all of its prompts and samples."""

from headrace.config.server_args import Flags
from headrace.contract.extras import ExtrasQuery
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
        engine_request, samples = child.engine_request, child.request.sampling.n
        prompt, sampling, constraint = len(child.prompt), engine_request.sampling, engine_request.constraint
        grammar = len(constraint.source) + len(constraint.alternative or "") if constraint else 0
        self.inputs.spend(
            samples * (prompt + grammar + len(sampling.processor_params) + len(engine_request.cache_salt))
        )
        self._listed.spend(samples * (len(sampling.logit_bias) + len(sampling.stop_ids)))
        self._media_bytes.spend(samples * sum(len(each.mm_data.data) for each in engine_request.media if each.mm_data))
        if engine_request.extras:
            self._add_extras(child, engine_request.extras)

    def _add_extras(self, child: ChildRequest, query: ExtrasQuery) -> None:
        prompt, samples = len(child.prompt), child.request.sampling.n
        # A request for no tokens still samples after the prompt's last position.
        end = prompt - 1 + max(1, child.engine_request.sampling.max_new_tokens)
        if logprobs := query.logprobs:
            positions = end - ((logprobs.prompt_from or prompt) - 1)
            self._logprobs.spend(samples * positions * (1 + logprobs.top + len(logprobs.token_ids)))
        if child.request.hidden_states is True:
            self._hidden_values.spend(samples * end * self._engine.hidden_size)
        if query.routed_experts_from is not None:
            self._experts.spend(samples * (end - query.routed_experts_from) * self._engine.routed_experts)
