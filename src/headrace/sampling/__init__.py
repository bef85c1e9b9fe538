"""Sampling: from logits to tokens and logprobs, batched on the device."""

from headrace.sampling.logits_processor import LogitsProcessor, Processors
from headrace.sampling.logprobs import AuxOutputs, LogprobTensors, score
from headrace.sampling.sampler import Sampler, Samples

__all__ = ["AuxOutputs", "LogitsProcessor", "LogprobTensors", "Processors", "Sampler", "Samples", "score"]
