"""Compiles every Triton kernel for a GPU that is not there, and prints the share of its shared memory that each takes.

It runs as a script, because the tests themselves import Triton in its interpreter mode.
"""

import json
import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from headrace.contract.kv_cache_spec import (
    CompressedKVSpec,
    CrossAttentionSpec,
    HiddenStateSpec,
    IndexerSpec,
    MLASpec,
    PageLayout,
    SlidingWindowMLASpec,
    SlidingWindowSpec,
    StateSpec,
)
from headrace.ops import (
    Activation,
    Batch,
    Experts,
    Gating,
    HeadNorm,
    LoRAWeights,
    Norm,
    Qkv,
    QuantDtype,
    QuantScheme,
    RopeCache,
    Routes,
    Routing,
    RoutingRule,
    SamplerTable,
    ScoreMod,
    Scoring,
    SharedPrefixes,
)
from headrace.ops.cuda import CudaOps
from headrace.ops.cuda.gpu import Gpu
from headrace.ops.custom.compressed_kv import CompressedKVOps, Compression
from headrace.ops.custom.gated_delta import DeltaRule, GatedDeltaOps
from headrace.ops.custom.hyper_connections import HyperConnectionOps, Mixing
from headrace.ops.custom.sparse_attention import SparseAttentionOps

AMD = "gfx942"
GPUS = {
    80: (108, 163 << 10),  # A100
    89: (128, 99 << 10),  # RTX 4090
    90: (132, 227 << 10),  # H100
    100: (148, 227 << 10),  # B200
    120: (170, 99 << 10),  # RTX 5090
    AMD: (304, 64 << 10),  # MI300X
}
"""SMs, and the shared memory that a block may have."""
MOST_THREADS, TENSOR_MEMORY_COLUMNS = 1024, 512


class AbsentDriver:
    def __init__(self, arch):
        self.target = GPUTarget("hip", arch, 64) if arch == AMD else GPUTarget("cuda", arch, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


INDICES = torch.zeros(64, dtype=torch.int64)
BATCH = Batch(
    INDICES, INDICES, INDICES[:5], INDICES[:4], INDICES[:1], SharedPrefixes(*[INDICES] * 6), 64, INDICES.int()
)
TABLE = torch.zeros(2, 32, dtype=torch.int32)


def values(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def launch_dense(ops, window):
    cache = ops.new_cache(PageLayout(8, 128, 128, window=window), 2, 16 if window else 64, TABLE)
    norm = HeadNorm(values(128), values(128), 1e-6) if window else None
    for tokens in (1, 16, 200, 4096):
        fused = (
            {"norm": Norm(values(1024), 1e-6), "activation": Activation.GELU_TANH, "gated": True}
            if window
            else {"residual": values(tokens, 4096)}
        )
        ops.linear(values(tokens, 1024), ops.new_matrix(4096, 1024), values(4096) if window else None, **fused)
    score_mod = ScoreMod(50.0, torch.zeros(32), 1024) if window else ScoreMod()
    qkv, rope_cache = Qkv.split(values(64, 6144), cache.layout), RopeCache(torch.zeros(64, 128))
    ops.attend(ops.rotate_and_store(qkv, rope_cache, norm, cache, BATCH), 0.1, cache, BATCH, score_mod=score_mod)
    ops.rotate_queries(qkv.queries, rope_cache, Norm(values(128), 1e-6) if window else None, BATCH)
    if not window:
        cross = ops.new_cache(CrossAttentionSpec(8, 128).layout, 2, 16, TABLE.flatten().unfold(0, 2, 1))
        no_rope = RopeCache(torch.zeros(0, 0))
        ops.rotate_and_store(Qkv.split(values(64, 2048), cross.layout), no_rope, None, cross, BATCH)
        ops.attend(ops.rotate_queries(qkv.queries, no_rope, None, BATCH), 0.1, cross, BATCH)
    ops.average(values(64, 1024), INDICES, BATCH)
    ops.mask(values(2, 128256), INDICES.int(), torch.zeros(2, 4008, dtype=torch.int32))
    ops.sample(values(2, 128256), INDICES, INDICES, SamplerTable(torch.zeros(2, 4), INDICES))
    ops.log_softmax(values(2, 128256))
    ops.ngram_propose(TABLE[:, :8], TABLE, INDICES, INDICES[:2], 2, 6)


def launch_moe_mla_quantized(ops):
    for layout, rotary_dim in ((MLASpec(512, 64).layout, 64), (SlidingWindowSpec(8, 64, 128, chunked=True).layout, 0)):
        ops.cache_dtype = torch.bfloat16 if layout.latent else torch.float8_e4m3fn
        cache = ops.new_cache(layout, 2, 16, TABLE)
        cache = cache if layout.latent else cache._replace(scales=torch.ones(layout.heads, 2))
        qkv = Qkv(values(64, 32, 64), values(64, layout.heads, 64), values(64, layout.heads, layout.value_size))
        queries = ops.rotate_and_store(qkv, RopeCache(torch.zeros(64, rotary_dim), True), None, cache, BATCH)
        extra = {"latent_queries": values(64, 32 * 512)} if layout.latent else {"sinks": torch.zeros(32)}
        ops.attend(queries, 0.1, cache, BATCH, **extra)
    index = ops.new_cache(IndexerSpec(128).layout, 2, 16, TABLE)
    qkv = Qkv(values(64, 64, 128), values(64, 1, 128), values(64, 1, 128))
    queries = ops.rotate_and_store(qkv, RopeCache(torch.zeros(64, 64)), None, index, BATCH)
    selected = ops.custom(SparseAttentionOps).select_keys(queries, values(64, 64), 2048, index, BATCH)
    cache = ops.new_cache(MLASpec(512, 64).layout, 2, 16, TABLE)._replace(scales=torch.ones(1, 2))
    ops.custom(SparseAttentionOps).attend(
        values(64, 32 * 64), 0.1, cache, BATCH, latent_queries=values(64, 32 * 512), selected=selected
    )
    ops.linear_by_head(values(64, 4, 192)[:, :, :128], ops.new_matrix(512, 128, 4))
    ops.norm(values(64, 2048)[:, :512], Norm(values(512), 1e-6, centers=True), in_place=True)

    grouped = Routing(RoutingRule(8, Scoring.SIGMOID, True, 2.5, 4, 2, 2, shared=1), torch.zeros(32))
    hashed = Routing(RoutingRule(6, Scoring.ROOT_SOFTPLUS, True, shared=1), table=TABLE)
    for scheme, routing, gating, counts in (
        (None, grouped, Gating(), (1, 16, 2048)),
        (QuantScheme(QuantDtype.FP8, 128), hashed, Gating(weighs_inputs=True), (1, 2048)),
        (QuantScheme(QuantDtype.FP4, 32), Routing(RoutingRule(4)), Gating(1.702, 7.0, 1.0), (16,)),
    ):
        stacks = ops.new_matrix(1536, 2048, 33, scheme), ops.new_matrix(2048, 768, 33, scheme)
        for x in (values(tokens, 2048) for tokens in counts):
            ids = torch.empty(len(x), routing.rule.top_k + routing.rule.shared, dtype=torch.int32)
            routes = ops.route(x, ops.new_matrix(32, 2048), None, routing, BATCH, ids)
            ops.experts(x, routes, Experts(*stacks, gating=gating), x)
    for tokens, scheme in product(
        (1, 16, 32, 256, 4096), (QuantScheme(QuantDtype.INT8, 2048), QuantScheme(QuantDtype.INT4, 64, zeros=True))
    ):
        ops.linear(values(tokens, 2048), ops.new_matrix(4096, 2048, 1, scheme), gated=True)


def launch_compressed_kv(ops):
    ops.cache_dtype = torch.bfloat16
    specs = (SlidingWindowMLASpec(512, 128), HiddenStateSpec(2048, window=8), CompressedKVSpec(512, 4))
    window, recent, compressed = (ops.new_cache(spec.layout, 2, 16, TABLE) for spec in specs)
    rope_cache, norm, queries = RopeCache(torch.zeros(64, 64)), Norm(values(512), 1e-6), values(64, 32, 512)
    ops.custom(CompressedKVOps).rope(queries, rope_cache, norm, BATCH)
    ops.store(values(64, 512), window, BATCH)
    ops.recall(window, BATCH)
    ops.custom(CompressedKVOps).compress(recent, compressed, Compression(torch.zeros(4, 1024), norm, rope_cache), BATCH)
    ops.custom(SparseAttentionOps).attend(
        queries[:, :, :0], 0.1, window, BATCH, latent_queries=queries.flatten(1), compressed=compressed
    )
    streams, mixing = values(64, 4 * 4096), Mixing(4, torch.zeros(3), torch.zeros(24), 1e-6, 1e-6, 20)
    ops.custom(HyperConnectionOps).post(
        streams,
        *ops.custom(HyperConnectionOps).pre(streams, ops.new_matrix(24, 4 * 4096, dtype=torch.float32), mixing)[1:],
    )


def launch_gated_delta(ops):
    cache = ops.new_cache(StateSpec(16, 512, 4, 2 * 128 * 128).layout, 2, 16, TABLE)
    rule = DeltaRule(values(4, 16, 512), torch.zeros(32), torch.zeros(32), 128, 128)
    inputs, output_gates = values(64, 16, 768).tensor_split([512], dim=2)
    ops.gate(
        ops.custom(GatedDeltaOps).gated_delta_rule(inputs, values(64, 16, 4), rule, cache, BATCH),
        output_gates,
        Norm(values(128), 1e-6),
        True,
    )
    ops.gate(values(64, 4096), values(64, 32, 256)[:, 1::2])


def launch_lora(ops):
    def lora(tokens, routes, inputs, rank, outputs):
        mapping = ops.map_loras(torch.zeros(tokens, routes, dtype=torch.int32), 8)
        return LoRAWeights(ops.new_matrix(rank, inputs, 8), ops.new_matrix(outputs, rank, 8), mapping)

    for tokens, (rank, gated) in product((16, 4096), ((48, False), (32, True))):
        activation = Activation.SILU if gated else Activation.NONE
        ops.add_lora(values(tokens, 9216), values(tokens, 4096), lora(tokens, 1, 4096, rank, 9216), activation, gated)
    for tokens in (1, 16):
        loras = lora(tokens, 2, 512, 32, 512), lora(tokens, 2, 256, 16, 512)
        experts = Experts(ops.new_matrix(512, 512, 4), ops.new_matrix(512, 256, 4), None, None, Gating(), *loras)
        routes = Routes(torch.zeros(tokens, 2, dtype=torch.int32), torch.zeros(tokens, 2))
        ops.experts(values(tokens, 512), routes, experts, values(tokens, 512))


def main(arch, beyond_dense):
    triton.runtime.driver.set_active(driver := AbsentDriver(arch))
    shared_memory = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            assert options.get("num_warps", 4) * driver.target.warp_size <= MOST_THREADS, compiled.name
            assert (getattr(compiled.metadata, "tmem_size", None) or 0) <= TENSOR_MEMORY_COLUMNS, compiled.name
            shared_memory[compiled.name] = max(
                compiled.metadata.shared / gpu.shared_bytes, shared_memory.get(compiled.name, 0)
            )

        return launch

    JITFunction.__getitem__ = compile_only
    cpu = torch.device("cpu")
    features = {"hopper": arch in (90, 100, 120), "tma": arch in (90, 100), "blackwell": arch in (100, 120)}
    gpu = Gpu(cpu, *GPUS[arch], **features, amd=arch == AMD)
    if beyond_dense:
        launch_moe_mla_quantized(CudaOps(cpu, torch.bfloat16, gpu=gpu))
        launch_compressed_kv(CudaOps(cpu, torch.bfloat16, gpu=gpu))
        launch_gated_delta(CudaOps(cpu, torch.bfloat16, gpu=gpu))
        launch_lora(CudaOps(cpu, torch.bfloat16, gpu=gpu))
    for window, batch_invariant in () if beyond_dense else ((None, False), (4096, False), (None, True)):
        launch_dense(CudaOps(cpu, torch.bfloat16, batch_invariant, gpu), window)
    return shared_memory


if __name__ == "__main__":
    print(json.dumps(main(*json.loads(sys.argv[1]))))
