"""Scheduling for pipeline parallelism: which running requests join a step."""

import math

from headrace.scheduler.batch import Allocation
from headrace.scheduler.request import Request


def next_microbatch(running: dict[Request, Allocation], pp_size: int, last_sampled: int) -> dict[Request, Allocation]:
    """Decoding requests are split evenly over the stages, and the chunks of a prompt follow each other at once."""
    microbatch = {}
    decodes_left = math.ceil(len(running) / pp_size)
    for request, allocation in running.items():
        if request.num_output_placeholders and request.last_step > last_sampled:
            continue  # its next token is still in the pipeline
        if request.decoding:
            if not decodes_left:
                continue
            decodes_left -= 1
        microbatch[request] = allocation
    return microbatch
