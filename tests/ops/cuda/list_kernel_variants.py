"""Lists the Triton kernel variants that start-up asks for, and those that later prompts add, as if on an H100.

Nothing is compiled or computed. It is a script, because the tests themselves import Triton in its interpreter mode.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import triton

from headrace.ops import Ops
from headrace.ops.cuda import CudaOps
from headrace.ops.cuda.gpu import Gpu
from tests.ops.cuda.compile_for_gpu import GPUS, AbsentDriver
from tests.support.engines import greedy, open_engine
from tests.support.tiny import random_ids

SHAPES = Path(__file__).parents[3] / "benchmarks/shapes"
SMALLER = {"num_hidden_layers": 2, "vocab_size": 16384, "n_routed_experts": 16, "moe_intermediate_size": 128}
SMALLER |= {"full_attention_interval": 2}
FLAGS = {
    "json_model_override_args": json.dumps(SMALLER),
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "skip_server_warmup": True,
    "dtype": "bfloat16",
    "max_running_requests": 256,
    "chunked_prefill_size": 8192,
    "max_total_tokens": 50_000,
}
BATCHES = [(1, 1), (1, 5), (1, 40), (1, 3000), (2, 5000), (3, 7), (5, 1), (17, 300), (100, 20), (256, 3)]


class AbsentOps(CudaOps):
    capture = Ops.capture

    def __init__(self, device, dtype, reference, batch_invariant, colocated_ranks, cache_dtype):
        super().__init__(device, dtype, batch_invariant, Gpu(device, *GPUS[90], hopper=True, tma=True), cache_dtype)

    def sample(self, *arguments):
        return super().sample(*arguments).zero_()


def add_head(folder, flags):
    """A small EAGLE3 head for the default shape."""
    config = json.loads((SHAPES / "qwen3-0.6b/config.json").read_text()) | SMALLER
    config |= {"num_hidden_layers": 1, "draft_vocab_size": 4000, "num_attention_heads": 32}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0]}
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return flags | {"speculative_draft_model_path": folder}


def main(flags):
    variants = {}

    def note(fn, key, **_):
        variants[fn.name, key] = fn.name
        return True  # Triton then neither compiles nor launches it

    triton.runtime.driver.set_active(AbsentDriver(90))
    triton.knobs.runtime.jit_cache_hook = note
    with (
        patch("headrace.runner.build.select_ops", AbsentOps),
        patch("torch.nn.functional.linear", lambda x, weight, bias: x.new_empty(len(x), len(weight))),
        patch("torch.Tensor.addmm_", lambda residual, *_: residual),
        open_engine(SHAPES / flags.pop("shape", "qwen3-0.6b"), **FLAGS | flags) as engine,
    ):
        at_startup = len(variants)
        for rows, length in BATCHES:
            engine.generate(None, greedy(3), [random_ids(length, seed=length + row) for row in range(rows)])
    names = list(variants.values())
    print(json.dumps([names[:at_startup], names[at_startup:]]))


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as head:
        main(add_head(head, given) if given.get("speculative_algorithm") == "EAGLE3" else given)
