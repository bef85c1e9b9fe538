"""DeepSeek-V4."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from headrace.layers import (
    CachedAttention,
    CompressedAttention,
    CompressedIndexer,
    Compressor,
    Embedding,
    HeadShape,
    HyperConnection,
    HyperConnectionShape,
    HyperHead,
    MoE,
    MoERouter,
    RMSNorm,
    Rotary,
    Scope,
    Shardable,
    SharedExperts,
)
from headrace.models.builders import CORRECTION_BIAS, moe
from headrace.models.config import Count, MoEConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.decoder_layers import Keep
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import drop, rename
from headrace.models.registry import family
from headrace.ops import Batch, Gating, RoutingRule, Scoring

Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
SPARSE: Kind = "compressed_sparse_attention"
HEAVY: Kind = "heavily_compressed_attention"
KINDS: dict[int, Kind] = {0: "sliding_attention", 4: SPARSE, 128: HEAVY}  # by the entry in compress_ratios
SCORINGS = {"sqrtsoftplus": Scoring.ROOT_SOFTPLUS, "softmax": Scoring.SOFTMAX, "sigmoid": Scoring.SIGMOID}

ORIGINAL_NAMES = {
    r"^(model\.)?head\.": "lm_head.",
    r"^(?!model\.|lm_head\.)": "model.",
    r"\.embed\.": ".embed_tokens.",
    r"\.hc_head(_|\.hc_)": ".hc_head.",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"self_attn\.indexer(\.compressor)?\.": "self_attn.compressor.indexer.",
    r"indexer\.weights_proj": "indexer.scorer.weights_proj",
    r"(self_attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.attn_sink$": ".sinks",
    r"\.ape$": ".position_bias",
    r"\.gate\.bias$": f".{CORRECTION_BIAS}",
    r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"_proj\.scale$": "_proj.weight_scale_inv",
}


class V4Config(MoEConfig, frozen=True, kw_only=True):
    num_key_value_heads: Literal[1] = 1
    n_shared_experts: Literal[1] = 1
    norm_topk_prob: bool = True
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    scoring_func: Literal["sqrtsoftplus", "softmax", "sigmoid"] = "sqrtsoftplus"
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: Count = 3

    layer_types: list[Kind] | None = None  # type: ignore[assignment]
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    compress_rates: dict[Kind, Size] | None = None
    compress_rate_csa: Size | None = None
    compress_rate_hca: Size | None = None
    compress_rope_theta: float = 160000.0
    sliding_window: Size = 128
    qk_rope_head_dim: Size | None = None
    q_lora_rank: Size = 1024
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 512

    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_bias or self.mlp_bias or not self.norm_topk_prob or self.swiglu_limit <= 0:
            raise ValueError(
                "this architecture has no biases, normalises its top-k weights, and has a positive swiglu_limit"
            )
        if any(size % 2 or size < self.rotary_dim for size in (self.head_size, self.index_head_dim)):
            raise ValueError(
                f"head_dim and index_head_dim must be even, and at least the rotary dimension {self.rotary_dim}"
            )
        if self.num_attention_heads * self.head_size % self.o_groups:
            raise ValueError(f"the heads cannot form {self.o_groups} o_groups")
        if any(each and len(each) < self.num_hidden_layers for each in (self.compress_ratios, self.mlp_layer_types)):
            raise ValueError(f"compress_ratios and mlp_layer_types need {self.num_hidden_layers} entries")

    @property
    def rotary_dim(self) -> int:
        if self.partial_rotary_factor is None and self.qk_rope_head_dim:
            return self.qk_rope_head_dim
        return int(self.head_size * (self.partial_rotary_factor or 1 / 8))

    def kind(self, index: int) -> Kind:
        if self.layer_types:
            return self.layer_types[index]
        if self.compress_ratios:
            return KINDS[self.compress_ratios[index]]
        return SPARSE if index > 1 and index % 2 else HEAVY

    def stride(self, kind: Kind) -> int:
        older, default = (self.compress_rate_csa, 4) if kind == SPARSE else (self.compress_rate_hca, 128)
        return older or (self.compress_rates or {}).get(kind, default)

    def is_hash_routed(self, index: int) -> bool:
        return self.mlp_layer_types[index] == "hash_moe" if self.mlp_layer_types else index < self.num_hash_layers

    def rotary_for(self, compresses: bool) -> Rotary:
        """Only layers with compressed KV take the RoPE scaling, and their attention factor stays 1."""
        saved: dict[str, Any] = self.rope_parameters or {}
        settings = saved.get("compress" if compresses else "main")
        if compresses and (self.rope_scaling or not settings):
            settings = {"attention_factor": 1.0, **(self.rope_scaling or saved), "rope_theta": self.compress_rope_theta}
        return replace(self, rope_parameters=settings, rope_scaling=None).rotary(size=self.rotary_dim)


class V4Layer(NamedTuple):
    attention_connection: HyperConnection
    attention_norm: RMSNorm
    attention: CompressedAttention
    mlp_connection: HyperConnection
    mlp_norm: RMSNorm
    moe: MoE

    @property
    def attentions(self) -> Sequence[CachedAttention]:
        return [self.attention]

    @property
    def blocks(self) -> Sequence[Shardable]:
        return [self.attention, self.moe]

    def __call__(self, residual: Tensor, batch: Batch, keep: Keep) -> Tensor:
        self.attention_connection.run_block(lambda x, out: self.attention(x, self.attention_norm, out, batch), residual)
        residual = keep(residual)
        kept = batch
        if self.moe.router.table and batch.token_ids is not None:
            kept = batch._replace(token_ids=keep(batch.token_ids))
        self.mlp_connection.run_block(lambda x, out: self.moe(x, self.mlp_norm, out, kept), residual)
        return residual


def _adapt(checkpoint: Checkpoint, config: V4Config) -> None:
    drop(checkpoint, r"mtp\.")
    rename(checkpoint, ORIGINAL_NAMES)


@family("DeepseekV4ForCausalLM", adapt=_adapt, intermediate_size=2048, head_dim=512, max_position_embeddings=1048576)
def deepseek_v4(config: V4Config, scope: Scope) -> Decoder:
    """Compressed attention and MoE, with hyper-connections. The first layers route by token id (hash routing)."""
    hidden, eps = config.hidden_size, config.rms_norm_eps
    hc_shape = HyperConnectionShape(config.hc_mult, hidden, eps, config.hc_eps, config.hc_sinkhorn_iters)

    def layer(scope: Scope, index: int) -> V4Layer:
        return V4Layer(
            HyperConnection(scope / "attn_hc", hc_shape),
            RMSNorm(scope / "input_layernorm", hidden, eps),
            _attention(config, scope / "self_attn", config.kind(index)),
            HyperConnection(scope / "ffn_hc", hc_shape),
            RMSNorm(scope / "post_attention_layernorm", hidden, eps),
            _moe(config, scope / "mlp", config.is_hash_routed(index)),
        )

    head, norm = HyperHead(scope / "hc_head", hc_shape), RMSNorm(scope / "norm", hidden, eps)
    return Decoder(
        embedding=Embedding(scope.plain, {"embed_tokens": config.vocab_size}, hidden),
        layers=[layer(scope / "layers" / index, index) for index in range(config.num_hidden_layers)],
        final_norm=lambda residual: norm(head.reduce(residual).x),
        streams=config.hc_mult,
    )


def _attention(config: V4Config, scope: Scope, kind: Kind) -> CompressedAttention:
    sizes = (config.hidden_size, config.q_lora_rank, config.num_attention_heads, config.head_size)
    shape = HeadShape(*sizes, config.rms_norm_eps)
    stride, rotary = config.stride(kind), config.rotary_for(compresses=kind in (SPARSE, HEAVY))
    compressor = indexer = None
    if kind in (SPARSE, HEAVY):
        compressor = Compressor(scope / "compressor", shape, rotary, stride, series=2 if kind == SPARSE else 1)
    if kind == SPARSE:
        small = shape._replace(heads=config.index_n_heads, size=config.index_head_dim)
        indexer = CompressedIndexer(scope / "compressor.indexer", small, rotary, stride, config.index_topk)
    output = (config.o_groups, config.o_lora_rank)
    return CompressedAttention(scope, shape, rotary, config.sliding_window, *output, compressor, indexer)


def _moe(config: V4Config, scope: Scope, is_hash_routed: bool) -> MoE:
    rule = RoutingRule(config.num_experts_per_tok, SCORINGS[config.scoring_func], True, config.routed_scaling_factor)
    choice: dict[str, Any] = (
        {"table": ("gate.tid2eid", config.vocab_size)} if is_hash_routed else {"correction_bias": CORRECTION_BIAS}
    )
    router = MoERouter(scope, "gate", config.num_experts, config.hidden_size, rule, **choice)
    shared = SharedExperts("shared_experts", config.expert_size)
    return moe(config, scope, router, shared=shared, gating=Gating(limit=config.swiglu_limit))
