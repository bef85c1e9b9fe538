"""EAGLE and EAGLE3 draft models, in the layouts that their authors publish."""

import math
from functools import cached_property
from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor

from headrace.contract.kv_cache_spec import FullAttentionSpec
from headrace.errors import StartupError
from headrace.layers import Attention, Embedding, Linear, LMHead, RMSNorm, Scope, Weight
from headrace.models import Checkpoint, LanguageModel
from headrace.models.builders import dense_mlp
from headrace.models.config import Count, DecoderConfig, Size
from headrace.models.loader.checkpoint import HEAD
from headrace.models.loader.weight_mapping import drop, rename
from headrace.speculative.eagle_layer import EagleBlock, EagleLayer

OLDER_AUX_NORMS = {
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
}


class AuxLayerConfig(Struct, frozen=True):
    use_aux_hidden_state: Literal[True] = True
    eagle_aux_hidden_state_layer_ids: list[Count] | None = None  # read after these
    norm_before_fc: bool | None = None


class EagleConfig(DecoderConfig, frozen=True, kw_only=True):
    num_hidden_layers: Literal[1]
    max_position_embeddings: Size = 2048  # of its training, and no limit
    bias: bool = True  # of `fc`
    qkv_bias: bool = False


class Eagle3Config(EagleConfig, frozen=True, kw_only=True):
    bias: bool = False
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_config: AuxLayerConfig = AuxLayerConfig()
    eagle_aux_hidden_state_layer_ids: list[Count] | None = None  # vLLM's key for them: read before these
    norm_before_fc: bool = False  # one norm over all auxiliary hidden states
    fc_norm: bool | None = None  # a norm for each of them
    use_aux_norm: bool | None = None  # likewise
    norm_before_residual: bool = False  # the residual stream starts from the normed state
    norm_output: bool = False  # the next draft reads the state after the final norm
    logit_scale: float = 1.0


class Eagle(EagleLayer):
    """It predicts the target's last hidden state, so it borrows the embedding and the head."""

    def __init__(self, config: EagleConfig, scope: Scope, target: LanguageModel, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            rename(checkpoint, {r"^model\.": ""})
            drop(checkpoint, r"embed_tokens\.|lm_head\.")
        hidden = config.hidden_size
        _check_fit(config, hidden, target)
        self._fc = Linear(scope, {"fc": hidden}, 2 * hidden, config.bias)
        self._logits, self.head = target.logits, target.head.weight
        layer = _layer(config, scope / "layers" / 0, hidden)
        super().__init__(scope, target.decoder.embedding, layer, (target.sizes.layers,))

    def _attention_inputs(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, None, Tensor]:
        residual = self._fc(torch.cat([embeddings, states], dim=1))
        return residual, None, residual

    def _state_and_logits(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        return residual, self._logits(residual)


class TargetIds(Weight):
    """The target's id for each token of a reduced vocabulary. The checkpoint stores it as an offset (`d2t`)."""

    holds_ids = True

    def __init__(self, scope: Scope, size: int, target_vocab: int) -> None:
        super().__init__(scope.ops, {"d2t": size}, ())
        self.target_vocab = target_vocab

    @cached_property
    def value(self) -> Tensor:
        return torch.empty(self.rows, dtype=torch.int64, device=self.ops.device)

    @property
    def nbytes(self) -> int:
        return 8 * self.rows

    def write(self, name: str, first: int, rows: Tensor) -> None:
        ids = rows + torch.arange(first, first + len(rows), device=rows.device)
        if ids.min() < 0 or ids.max() >= self.target_vocab:
            raise StartupError(f"d2t gives ids from {ids.min()} to {ids.max()}, but there are {self.target_vocab}.")
        self.value[first : first + len(ids)] = ids

    def random_values(self, name: str, generator: torch.Generator) -> Tensor:
        return torch.zeros(self.rows, dtype=torch.int64)

    def to_target_vocab(self, logits: Tensor) -> Tensor:
        """Scatters logits to the target's ids, so that each token gets the same sampling noise as in the target."""
        full = logits.new_full((len(logits), self.target_vocab), -math.inf)
        return full.index_copy_(1, self.value, logits)


class Eagle3(EagleLayer):
    """It reads the target at three depths, and may have a head of its own for only the commonest tokens."""

    def __init__(
        self, config: Eagle3Config, scope: Scope, target: LanguageModel, checkpoint: Checkpoint | None
    ) -> None:
        hidden, eps, vocab = config.hidden_size, config.rms_norm_eps, target.sizes.vocab
        own_vocab, aux_layers = config.draft_vocab_size or vocab, _aux_layers(config, target.sizes.layers)
        _check_fit(config, config.target_hidden_size or hidden, target)
        if checkpoint:
            rename(checkpoint, {r"^model\.": "", r"^layers\.0\.": "midlayer."} | OLDER_AUX_NORMS)
            drop(checkpoint, "t2d" if own_vocab < vocab else "t2d|d2t")
        stored = checkpoint.tensors if checkpoint else {}
        embedding = target.decoder.embedding
        if "embed_tokens.weight" in stored or hidden != target.sizes.hidden:
            embedding = Embedding(scope.plain, {"embed_tokens": vocab}, hidden)
        self._head = embedding if config.tie_word_embeddings else target.head
        if HEAD in stored or own_vocab != vocab or self._head.weight.inputs != hidden:
            self._head = LMHead(scope, {"lm_head": own_vocab}, hidden)
        self.head = self._head.weight
        self._ids = scope.declare(TargetIds(scope, own_vocab, vocab)) if own_vocab != vocab else None
        self._config, aux_size = config, len(aux_layers) * target.sizes.hidden
        nested = config.eagle_config.norm_before_fc
        self._input_norm = None
        if config.norm_before_fc if nested is None else nested:
            self._input_norm = RMSNorm(scope / "input_norm", aux_size, eps)
        self._aux_norms = []
        if config.fc_norm or config.use_aux_norm:
            self._aux_norms = [
                RMSNorm(scope / "fc_norm" / at, target.sizes.hidden, eps) for at in range(len(aux_layers))
            ]
        self._fc = Linear(scope, {"fc": hidden}, aux_size, config.bias)
        self._token_norm = RMSNorm(scope / "midlayer" / "input_layernorm", hidden, eps)
        self._state_norm = RMSNorm(scope / "midlayer" / "hidden_norm", hidden, eps)
        self._final_norm = RMSNorm(scope / "norm", hidden, eps)
        super().__init__(scope, embedding, _layer(config, scope / "midlayer", 2 * hidden), aux_layers)
        own = dict.fromkeys(each for each in (embedding, self._head) if each.weight in self.weights)
        self.blocks = [*self.blocks, *own]

    def _combine_hidden_states(self, aux_hidden: Tensor) -> Tensor:
        if self._input_norm:
            aux_hidden = self._input_norm(aux_hidden)
        if norms := self._aux_norms:
            parts = aux_hidden.tensor_split(len(norms), dim=1)
            aux_hidden = torch.cat([norm(part.contiguous()) for norm, part in zip(norms, parts, strict=True)], dim=1)
        return self._fc(aux_hidden)

    def _attention_inputs(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, None, Tensor]:
        normed = self._state_norm(states)
        residual = normed if self._config.norm_before_residual else states
        return torch.cat([self._token_norm(embeddings), normed], dim=1), None, residual

    def _state_and_logits(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._head(residual, norm=self._final_norm)
        if self._config.logit_scale != 1:
            logits.mul_(self._config.logit_scale)
        state = self._final_norm(residual) if self._config.norm_output else residual
        return state, self._ids.to_target_vocab(logits) if self._ids else logits


def _layer(config: EagleConfig, scope: Scope, inputs: int) -> EagleBlock:
    """Llama's, with no norm before attention."""
    hidden, size = config.hidden_size, config.head_size
    width, kv_width = config.num_attention_heads * size, config.kv_heads * size
    parts = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
    attention = Attention(
        Linear(scope / "self_attn", parts, inputs, config.qkv_bias or config.attention_bias),
        Linear(scope / "self_attn", {"o_proj": hidden}, width, config.attention_bias),
        FullAttentionSpec(config.kv_heads, size),
        config.rotary(),
    )
    norm = RMSNorm(scope / "post_attention_layernorm", hidden, config.rms_norm_eps)
    return EagleBlock(attention, norm, dense_mlp(config, scope / "mlp", config.mlp_bias))


def _aux_layers(config: Eagle3Config, layers: int) -> tuple[int, ...]:
    if listed := config.eagle_config.eagle_aux_hidden_state_layer_ids:
        depths = tuple(index + 1 for index in listed)
    else:
        depths = tuple(config.eagle_aux_hidden_state_layer_ids or (2, layers // 2, layers - 3))
    if len(set(depths)) < len(depths) or not all(0 < depth < layers for depth in depths):
        raise StartupError(f"This EAGLE3 head reads before the layers {list(depths)}, but the model has {layers}.")
    return depths


def _check_fit(config: EagleConfig, hidden: int, target: LanguageModel) -> None:
    if (hidden, config.vocab_size) != (target.sizes.hidden, target.sizes.vocab) or target.decoder.streams > 1:
        raise StartupError(
            f"The draft head is for a model with one hidden state of {hidden} and {config.vocab_size} tokens. This one "
            f"has {target.decoder.streams} of {target.sizes.hidden}, and {target.sizes.vocab}."
        )
