"""InternLM2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.contract.kv_cache_spec import FullAttentionSpec
from headrace.layers import Attention, Linear, Scope
from headrace.layers.sharding import stretch
from headrace.models.builders import pre_norm_decoder
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.weight_mapping import rename
from headrace.models.registry import family

NAMES = {
    r"^output\.": "lm_head.",
    r"\btok_embeddings\.": "embed_tokens.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.": ".self_attn.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
}


class InternLmConfig(DecoderConfig, frozen=True, kw_only=True):
    bias: bool = True


class GroupedQkv(Linear):
    """A fused QKV projection whose rows are grouped by KV head: that head's queries, its key and its value.

    The outputs are permuted instead of the rows, so that the checkpoint may pack the rows in any quantised format.
    """

    def __init__(self, scope: Scope, config: InternLmConfig) -> None:
        heads = config.num_attention_heads + 2 * config.kv_heads
        super().__init__(scope, {"wqkv": heads * config.head_size}, config.hidden_size, config.bias)
        groups = torch.arange(heads, device=self.ops.device).view(config.kv_heads, -1)
        self._heads = torch.cat([groups[:, :-2].flatten(), groups[:, -2], groups[:, -1]])

    def shard_columnwise(self, runs: Sequence[range]) -> None:
        size = self.weight.rows // len(self._heads)
        heads = torch.cat([self._heads[run.start // size : run.stop // size] for run in runs])
        super().shard_columnwise([stretch(range(head, head + 1), size) for head in sorted(heads.tolist())])
        self._heads = heads.argsort().argsort()

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        heads = torch.unflatten(super().__call__(x, **options), 1, (len(self._heads), -1))
        return heads.index_select(1, self._heads).flatten(1)


def _adapt(checkpoint: Checkpoint, config: InternLmConfig) -> None:
    rename(checkpoint, NAMES)


@family("InternLM2ForCausalLM", adapt=_adapt, max_position_embeddings=2048)
def internlm2(config: InternLmConfig, scope: Scope) -> Decoder:
    """Llama with a fused QKV projection."""

    def attention(scope: Scope, index: int) -> Attention:
        output = Linear(scope, {"wo": config.hidden_size}, config.num_attention_heads * config.head_size, config.bias)
        spec = FullAttentionSpec(config.kv_heads, config.head_size)
        return Attention(GroupedQkv(scope, config), output, spec, config.rotary())

    return pre_norm_decoder(config, scope, attention)
