"""Sampling: from logits to tokens and logprobs, batched on the device."""

from headrace.sampling.logits_processor import LogitsProcessor, Processors
from headrace.sampling.logprobs import LogprobTensors, compute_logprobs
from headrace.sampling.sampler import Sampler, Samples

__all__ = ["LogitsProcessor", "LogprobTensors", "Processors", "Sampler", "Samples", "compute_logprobs"]
