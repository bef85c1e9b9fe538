"""Baichuan and Baichuan 2."""

import torch
from torch import Tensor
from torch.nn import functional

from headrace.errors import StartupError
from headrace.layers import Attention, Scope
from headrace.models.builders import fused_attention, pre_norm_decoder
from headrace.models.config import Count, DecoderConfig, Size
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import HEAD, Checkpoint
from headrace.models.registry import family
from headrace.ops import ScoreMod

BAICHUAN2_VOCAB_SIZE = 125696  # the first generation has 64,000 tokens
HIDDEN_SIZE_13B = 5120


class BaichuanConfig(DecoderConfig, frozen=True, kw_only=True):
    """All generations and sizes share one architecture name but not their code. Only shapes tell them apart."""

    max_position_embeddings: Count = 0
    model_max_length: Size = 4096
    norm_head: bool | None = None  # in no published config; it overrides the guess from vocab_size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_alibi and (self.rope_scaling or self.rope_parameters):
            raise ValueError("this model has ALiBi, to which rope_scaling and rope_parameters do not apply")

    @property
    def positions(self) -> int:
        return self.max_position_embeddings or self.model_max_length

    @property
    def has_alibi(self) -> bool:
        return self.hidden_size == HIDDEN_SIZE_13B or not self.max_position_embeddings


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two of heads. The remaining heads fall between its first terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-4 * step / whole) for step in steps]


def normalize_head(checkpoint: Checkpoint, config: DecoderConfig, axis: int) -> None:
    """Makes the LM head load with unit norm along `axis`. A pooling model may have no head."""
    if config.tie_word_embeddings:
        raise StartupError("A normalised head cannot be the embedding, but config.json sets tie_word_embeddings.")
    if not (stored := {name for name in checkpoint.tensors if name.startswith("lm_head.")}):
        return
    if stored != {HEAD}:
        raise StartupError(f"A normalised head must be one plain matrix, but it is {', '.join(sorted(stored))}.")

    def normalize(matrix: Tensor) -> Tensor:
        return functional.normalize(matrix.float(), dim=axis)

    head = checkpoint.tensors[HEAD]
    raw_shape, steps = head.view or (head.shape, ())
    checkpoint.tensors[HEAD] = head._replace(view=(raw_shape, (*steps, normalize)))


def _adapt(checkpoint: Checkpoint, config: BaichuanConfig) -> None:
    if config.vocab_size >= BAICHUAN2_VOCAB_SIZE if config.norm_head is None else config.norm_head:
        normalize_head(checkpoint, config, axis=1)


@family("BaichuanForCausalLM", adapt=_adapt)
def baichuan(config: BaichuanConfig, scope: Scope) -> Decoder:
    """Llama with a fused QKV projection. The 13B has ALiBi instead of RoPE."""
    rotary = config.rotary(size=0 if config.has_alibi else None)
    heads = config.num_attention_heads
    score_mod = ScoreMod(
        slopes=torch.tensor(alibi_slopes(heads), device=scope.ops.device) if config.has_alibi else None
    )

    def attention(scope: Scope, index: int) -> Attention:
        return fused_attention(config, scope, "W_pack", "o_proj", rotary=rotary, score_mod=score_mod)

    return pre_norm_decoder(config, scope, attention)
