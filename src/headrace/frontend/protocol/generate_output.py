"""SGLang's native response, with its `meta_info`, which /generate and `Engine.generate` share."""

from typing import Any

from headrace.config.server_args import Flags
from headrace.contract.sampling import Logprob
from headrace.frontend.output_processor import OutputDelta, RequestState
from headrace.frontend.protocol.generate import GenerateRequest
from headrace.frontend.request import Logprobs
from headrace.frontend.tokenizer_bundle import TokenizerBundle


class GenerateOutputBuilder:
    """Makes the reply to each update of a call. Streamed ones are cumulative, unless the flag asks for increments."""

    def __init__(self, body: GenerateRequest, flags: Flags, bundle: TokenizerBundle) -> None:
        self._body = body
        self._bundle = bundle
        self._tokenizer = bundle.tokenizer("return_text_in_logprobs") if body.return_text_in_logprobs else None
        self._cumulative = body.stream and not flags.incremental_streaming_output
        self._so_far: dict[int, dict[str, Any]] = {}  # by completion

    def whole(self, completions: list[RequestState]) -> dict[str, Any] | list[dict[str, Any]]:
        replies = [self.reply(completion) for completion in completions]
        return replies if self._is_list(completions[0]) else replies[0]

    def reply(self, completion: RequestState) -> dict[str, Any]:
        return self.reply_with(completion, completion.take())

    def reply_with(self, completion: RequestState, delta: OutputDelta) -> dict[str, Any]:
        parts = self._grow(completion, delta)
        reply = {"text": parts.pop("text"), "output_ids": parts.pop("output_ids")}
        if not self._bundle.has_tokenizer:
            del reply["text"]
        reply["meta_info"] = meta_info = {
            "id": completion.rid,
            "finish_reason": completion.finish and self._finish_reason(completion),
            "prompt_tokens": len(completion.prompt),
            "completion_tokens": len(completion.token_ids),
            "cached_tokens": completion.cached_tokens,
            "reasoning_tokens": completion.reasoning_tokens,
            "weight_version": completion.weight_version,
            "num_retractions": completion.preemptions,
            **parts,
        }
        if completion.request.logprobs:
            meta_info["output_token_logprobs_length"] = len(completion.token_ids)
        if completion.finish:
            meta_info["cached_tokens_details"] = cached_tokens_details(completion)
            meta_info["e2e_latency"] = completion.seconds
            if drafts := completion.drafts:
                meta_info |= {
                    "spec_verify_ct": drafts.steps,
                    "spec_num_proposed_drafts": drafts.proposed,
                    "spec_num_correct_drafts": drafts.accepted,
                    "spec_accept_rate": drafts.accepted / max(1, drafts.proposed),
                    "spec_accept_length": len(completion.token_ids) / drafts.steps,
                }
            if completion.request.hidden_states:
                meta_info["hidden_states"] = _hidden_states(completion)
            if completion.request.experts_from is not None:
                meta_info["routed_experts"] = completion.routed_experts
        if self._body.return_prompt_token_ids:
            reply["prompt_token_ids"] = list(completion.prompt)
        if self._body.stream and self._is_list(completion):
            reply["index"] = completion.index
        return reply

    def _is_list(self, completion: RequestState) -> bool:
        return self._body.is_batch or completion.request.sampling.n > 1

    def _grow(self, completion: RequestState, delta: OutputDelta) -> dict[str, Any]:
        """The parts of the reply that grow: all of them so far, or only what is new."""
        is_first = completion.index not in self._so_far
        parts: dict[str, Any] = {"text": delta.text, "output_ids": delta.token_ids}
        if logprobs := completion.request.logprobs:
            listed = completion.prompt[logprobs.start :] if logprobs.start >= 0 and is_first else []
            of_prompt = [None, *completion.extras.prompt_logprobs] if listed else []
            parts |= self._logprob_lists("input", logprobs, listed, of_prompt)
            parts |= self._logprob_lists("output", logprobs, delta.token_ids, list(delta.logprobs))
        so_far = self._so_far.setdefault(completion.index, {})
        if self._cumulative:
            for name, part in parts.items():
                if is_first:
                    so_far[name] = part[:]
                else:
                    so_far[name] += part
                parts[name] = so_far[name][:]  # the caller may keep it, or change it
        return parts

    def _logprob_lists(
        self, side: str, logprobs: Logprobs, token_ids: list[int], scores: list[Logprob | None]
    ) -> dict[str, list[Any]]:
        def entry(logprob: float | None, token_id: int) -> list[Any]:
            return [logprob, token_id, self._tokenizer and self._tokenizer.token_text(token_id)]

        own = zip(scores, token_ids, strict=False)  # a request for no tokens has logprobs, but no token
        lists: dict[str, list[Any]] = {
            f"{side}_token_logprobs": [entry(s.logprob if s else None, token) for s, token in own]
        }
        if logprobs.top:
            lists[f"{side}_top_logprobs"] = [s and [entry(value, token) for token, value in s.top] for s in scores]
        if logprobs.token_ids:
            lists[f"{side}_token_ids_logprobs"] = [s and list(map(entry, s.chosen, logprobs.token_ids)) for s in scores]
        return lists

    def _finish_reason(self, completion: RequestState) -> dict[str, Any]:
        assert completion.finish is not None
        match completion.finish.reason:
            case "stop":
                return {"type": "stop", "matched": completion.matched}
            case "abort":
                return {"type": "abort", "message": completion.finish.message, "status_code": None, "err_type": None}
            case "length":
                stop_ids = self._bundle.eos_ids.union(completion.request.sampling.stop_token_ids)
                passed = ({"position": at} for at, token in enumerate(completion.token_ids) if token in stop_ids)
                return {"type": "length", "length": len(completion.token_ids), "ignored_stop": next(passed, None)}


def cached_tokens_details(completion: RequestState) -> dict[str, int]:
    return {"device": completion.cached_tokens - completion.host_tokens, "host": completion.host_tokens}


def _hidden_states(completion: RequestState) -> list[Any]:
    """The last vector, or else the prompt's vectors as one entry and then one for each token that was fed back."""
    states, prompt_length = completion.extras.hidden_states, len(completion.prompt)
    if completion.request.hidden_states == "last":
        return states[-1] if states else []
    return [states[:prompt_length], *states[prompt_length:]]
