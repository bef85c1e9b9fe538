"""Benchmarks fused MoE at Qwen3-30B-A3B's shape, and MLA decode attention at DeepSeek-V2-Lite's, on a GPU.

    python benchmarks/moe.py

Weights are random and in bfloat16. Each figure is the best of several replays of a CUDA graph that holds a few batches,
each with routes or a cache of its own. Bandwidth is the best that `headrace bench` measures on this GPU.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from headrace.bench.limit import measure_ceilings
from headrace.contract.kv_cache_spec import MLASpec
from headrace.ops import Batch, Experts, QuantDtype, QuantScheme, Routes, SharedPrefixes, best_time
from headrace.ops.cuda import CudaOps
from headrace.ops.cuda.tune import MoELayer

LAYER = MoELayer(top_k=8, experts=128, hidden=2048, inner=768)
FLOAT8 = QuantScheme(QuantDtype.FP8, 128)
MLA = MLASpec(512, 64).layout
HEADS, ROWS, CONTEXT, PAGE = 16, 64, 4096, 16
BATCHES = 4


def seconds(ops: CudaOps, works: Sequence[Callable[[], Tensor]]) -> float:
    def run() -> Tensor:
        return [work() for work in works][-1]

    run()
    return best_time(ops.capture(run)[1], ops.device, trials=5, repeats=3) / len(works)


def ours(ops: CudaOps, x: Tensor, routes: Routes, experts: Experts) -> Callable[[], Tensor]:
    residual = torch.zeros_like(x)

    def run() -> Tensor:
        ops.experts(x, routes, experts, residual)
        return residual

    return run


def grouped(x: Tensor, routes: Routes, experts: Experts, whole: bool) -> Callable[[], Tensor]:
    """The layer on `torch._grouped_mm`, or else just its two GEMMs, on inputs that are sorted already."""
    gate_up, down = (each.data.view(LAYER.experts, each.outputs, -1).mT for each in experts[:2])
    numbers = torch.arange(LAYER.experts, dtype=torch.int32, device=x.device)

    def sort() -> tuple[Tensor, Tensor, Tensor]:
        ids, order = routes.ids.flatten().sort()
        return x[order // LAYER.top_k], order, torch.searchsorted(ids, numbers, right=True, out_int32=True)

    def layer() -> Tensor:
        inputs, order, ends = sort()
        gate, up = torch._grouped_mm(inputs, gate_up, ends).chunk(2, dim=1)
        outputs = torch._grouped_mm(functional.silu(gate) * up, down, ends)
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(x), LAYER.top_k, -1)
        return torch.bmm(routes.weights[:, None].to(x.dtype), by_token)[:, 0]

    inputs, _, ends = sort()
    gated = inputs[:, : LAYER.inner].contiguous()

    def gemms() -> Tensor:
        torch._grouped_mm(inputs, gate_up, ends)
        return torch._grouped_mm(gated, down, ends)

    return layer if whole else gemms


def time_experts(ops: CudaOps, bandwidth: float) -> None:
    experts, quantized = LAYER.random_experts(ops), LAYER._replace(gate_up=FLOAT8, down=FLOAT8).random_experts(ops)
    print("tokens  layer, µs  share of bandwidth  on _grouped_mm  its two GEMMs  in FP8")
    for tokens in (1, 32, 64, 128, 256, 8192):
        x = torch.randn(tokens, LAYER.hidden, dtype=torch.bfloat16, device=ops.device)
        sampled = [torch.rand(tokens, LAYER.experts, device=ops.device).topk(LAYER.top_k) for _ in range(BATCHES)]
        batches = [Routes(ids.int(), weights) for weights, ids in sampled]
        expected = grouped(x, batches[0], experts, whole=True)().float()
        assert (ours(ops, x, batches[0], experts)() - expected).norm() < 0.02 * expected.norm()
        own, whole, gemms, float8 = (
            seconds(ops, [make(x, routes, weights) for routes in batches]) * 1e6
            for make, weights in (
                (partial(ours, ops), experts),
                (partial(grouped, whole=True), experts),
                (partial(grouped, whole=False), experts),
                (partial(ours, ops), quantized),
            )
        )
        used = sum(len(routes.ids.unique()) for routes in batches) / BATCHES
        share = used * 3 * LAYER.hidden * LAYER.inner * x.itemsize / (own / 1e6) / bandwidth
        print(f"{tokens:6} {own:10.1f} {share:19.0%} {whole:15.1f} {gemms:14.1f} {float8:7.1f}")


def time_mla(ops: CudaOps, bandwidth: float) -> None:
    pages, rows = ROWS * CONTEXT // PAGE, torch.arange(ROWS + 1, device=ops.device)
    table = torch.randperm(pages, dtype=torch.int32, device=ops.device).view(ROWS, -1)
    none = torch.zeros_like(rows)
    batch = Batch(rows, none + CONTEXT - 1, rows, rows[:-1], rows[-1:].clone(), SharedPrefixes(*[none] * 6), 1)
    queries, latent = (
        torch.randn(ROWS, HEADS * size, dtype=torch.bfloat16, device=ops.device)
        for size in (MLA.head_size, MLA.value_size)
    )
    caches = [ops.new_cache(MLA, pages, PAGE, table) for _ in range(BATCHES)]
    read = sum(pool.normal_().nbytes for cache in caches for pool in (cache.keys, cache.values)) / BATCHES
    taken = seconds(ops, [partial(ops.attend, queries, 0.05, each, batch, latent_queries=latent) for each in caches])
    print(f"MLA, {ROWS} rows of {CONTEXT}: {taken * 1e6:.1f} µs, {read / taken / bandwidth:.0%} of bandwidth")


def main() -> None:
    ops = CudaOps(torch.device("cuda"), torch.bfloat16)
    gpu, bandwidth, *_ = measure_ceilings(ops)
    print(f"{gpu}, which reads {bandwidth / 1e9:,.0f} GB/s")
    time_mla(ops, bandwidth)
    time_experts(ops, bandwidth)


if __name__ == "__main__":
    main()
