"""OLMoE."""

from headrace.distributed import Group
from headrace.layers import Attention, HeadAdjustment, RMSNorm, Scope, clipping
from headrace.layers.sharding import OwnHeads
from headrace.models.builders import grouped_attention, pre_norm_decoder, softmax_moe
from headrace.models.config import MoEConfig
from headrace.models.decoder import Decoder
from headrace.models.registry import family
from headrace.ops import Batch, Qkv


class OlmoeConfig(MoEConfig, frozen=True, kw_only=True):
    clip_qkv: float | None = None


class QKNormAcrossHeads(HeadAdjustment):
    """QK norm across heads: one RMSNorm over all of a token's queries, and one over all its keys."""

    def __init__(self, config: OlmoeConfig, scope: Scope) -> None:
        heads = {"q_norm": config.num_attention_heads, "k_norm": config.kv_heads}
        self._norms = [
            RMSNorm(scope / name, count * config.head_size, config.rms_norm_eps) for name, count in heads.items()
        ]
        self._tp_group: Group | None = None

    def shard(self, tp_group: Group, own: OwnHeads, head_size: int) -> None:
        self._tp_group, self._own = tp_group, own

    def __call__(self, qkv: Qkv, batch: Batch) -> None:
        for index, (norm, heads) in enumerate(zip(self._norms, qkv, strict=False)):
            if (tp_group := self._tp_group) is None:
                norm(heads.flatten(1), in_place=True)
                continue
            gathered = tp_group.all_gather(heads)  # a replicated KV head is taken from the first rank that has it
            copies = gathered[:, 0].numel() // norm.weight.rows
            whole = norm(gathered[::copies].transpose(0, 1).flatten(1).contiguous()).unflatten(1, (-1, heads.shape[2]))
            heads.copy_(whole[:, self._own[index].start : self._own[index].stop])


@family("OlmoeForCausalLM", max_position_embeddings=4096, rms_norm_eps=1e-5)
def olmoe(config: OlmoeConfig, scope: Scope) -> Decoder:
    """Llama with MoE, and QK norm across heads."""

    def attention(scope: Scope, index: int) -> Attention:
        bias, adjustments = config.attention_bias, [QKNormAcrossHeads(config, scope), *clipping(config.clip_qkv)]
        return grouped_attention(config, scope, qkv_bias=bias, output_bias=bias, adjustments=adjustments)

    return pre_norm_decoder(
        config, scope, attention, lambda scope, _: softmax_moe(config, scope, config.norm_topk_prob)
    )
