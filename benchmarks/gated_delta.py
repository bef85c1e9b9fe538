"""Benchmarks one Gated DeltaNet layer of Qwen3-Next-80B, without its GEMMs, on a GPU.

python benchmarks/gated_delta.py
"""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.contract.kv_cache_spec import StateSpec
from headrace.ops import Batch, Norm, Ops, SharedPrefixes, best_time, select_ops
from headrace.ops.custom.gated_delta import DeltaRule, GatedDeltaOps

PAGE, LAYERS = 16, 8
LAYOUT = StateSpec(16, input_size=512, gate_size=4, state_size=2 * 128 * 128).layout
STEPS = {"prefill of 8,192 tokens": (1, 8192), "decode at batch 1": (1, 1), "decode at batch 256": (256, 1)}


def layer(ops: Ops, rows: int, count: int) -> Callable[[], Tensor]:
    """Rows start at all offsets of their second page, and have pages only where the scheduler would give them some."""
    with ops.device:
        numbers, starts = torch.arange(rows), PAGE + (torch.arange(rows) + PAGE // 2) % PAGE
        positions = (starts[:, None] + torch.arange(count)).flatten()
        table = torch.zeros(rows, 1024, dtype=torch.int32)
        table[:, :2] = 1 + torch.arange(2 * rows).view(rows, 2)
        cache = ops.new_cache(LAYOUT, 1 + 2 * rows, PAGE, table)
        bounds, unshared = torch.arange(rows + 1) * count, SharedPrefixes(*[numbers] * 6)
        batch = Batch(numbers.repeat_interleave(count), positions, bounds, numbers, numbers[-1:] + 1, unshared, count)
        rule = DeltaRule(torch.randn(4, 16, 512).bfloat16(), torch.randn(32), torch.randn(32), 128, 128)
        projected, gates = (torch.randn(rows * count, 16, size).bfloat16() for size in (768, 4))
        norm = Norm(torch.ones(128).bfloat16(), 1e-6)

    def run() -> Tensor:
        mixed = ops.custom(GatedDeltaOps).gated_delta_rule(projected[..., :512], gates, rule, cache, batch)
        ops.gate(mixed, projected[..., 512:], norm, swish=True)
        return mixed

    return run


def microseconds(ops: Ops, rows: int, count: int) -> float:
    layers = [layer(ops, rows, count) for _ in range(LAYERS)]
    layers[0]()
    _, replay = ops.capture(lambda: [each() for each in layers][-1])
    return best_time(replay, ops.device, trials=3, repeats=10) / LAYERS * 1e6


if __name__ == "__main__":
    kernels = select_ops(torch.device("cuda", 0), torch.bfloat16)
    for name, step in STEPS.items():
        print(f"{name}: {microseconds(kernels, *step):.1f} microseconds")
