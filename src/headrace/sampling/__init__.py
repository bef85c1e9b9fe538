"""From logits to tokens and logprobs, batched on the device."""

from headrace.sampling.logprobs import ScoreTensors, Traces, score
from headrace.sampling.processor import LogitsProcessor, Processors
from headrace.sampling.sampler import Sampler, Samples

__all__ = ["LogitsProcessor", "Processors", "Sampler", "Samples", "ScoreTensors", "Traces", "score"]
