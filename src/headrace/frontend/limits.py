"""Bounds on what one call may ask for in all. A small body can multiply, by its prompts and `n`, into gigabytes."""

from headrace.contract.errors import RequestError
from headrace.contract.messages import Ready
from headrace.frontend.fields import MAX_MEDIA_BYTES, MAX_SEQUENCES
from headrace.frontend.request import Job

MAX_INPUT_VALUES = 1 << 25  # prompt tokens, biases, stop ids and characters of grammars
MAX_LOGPROBS = 1 << 23
MAX_HIDDEN_VALUES = 1 << 24
MAX_EXPERT_IDS = 1 << 26


class CallSize:
    def __init__(self, engine: Ready) -> None:
        self._engine = engine
        self._experts = 0
        self._inputs = 0
        self._media_bytes = 0
        self._logprobs = 0
        self._hidden_values = 0

    def check_sequences(self, count: int) -> None:
        if count > MAX_SEQUENCES:
            raise RequestError(f"The prompts times n make {count} sequences, and one call may have {MAX_SEQUENCES}.")

    def add(self, job: Job) -> None:
        """Counts all the samples of the job's request."""
        request, submit, samples = job.request, job.submit, job.request.sampling.n
        prompt, sampling, constraint = len(job.prompt), submit.sampling, submit.constraint
        grammar = len(constraint.source) + len(constraint.alternative or "") if constraint else 0
        listed = 2 * len(sampling.logit_bias) + len(sampling.stop_ids) + len(sampling.processor_params)
        self._inputs += samples * (prompt + grammar + listed)
        if self._inputs > MAX_INPUT_VALUES:
            raise RequestError(
                f"The call's prompts, biases and grammars, times n, exceed {MAX_INPUT_VALUES}. Split it."
            )
        self._media_bytes += samples * sum(len(each.upload.data) for each in submit.media if each.upload)
        if self._media_bytes > MAX_MEDIA_BYTES:
            raise RequestError(f"The call's images and audio, times n, exceed {MAX_MEDIA_BYTES >> 20} MiB. Split it.")

        if query := submit.logprobs:
            positions = sampling.max_new_tokens + prompt - (query.prompt_from or prompt)
            self._logprobs += samples * positions * (1 + query.top + len(query.token_ids))
            if self._logprobs > MAX_LOGPROBS:
                raise RequestError(
                    f"The call could return over {MAX_LOGPROBS} logprobs. Ask for fewer, or fewer tokens."
                )
            self._hidden_values += samples * positions * self._engine.hidden_size * (request.hidden_states is True)
            if self._hidden_values > MAX_HIDDEN_VALUES:
                raise RequestError(f'return_hidden_states could return over {MAX_HIDDEN_VALUES} values. Try "last".')
            self._experts += samples * positions * self._engine.routed_experts * query.experts
            if self._experts > MAX_EXPERT_IDS:
                raise RequestError(
                    f"return_routed_experts could return over {MAX_EXPERT_IDS} ids. Ask for fewer tokens."
                )
