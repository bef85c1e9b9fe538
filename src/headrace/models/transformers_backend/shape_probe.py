"""The shape probe: infers a model's shapes from a pass on the meta device, since configs name them inconsistently."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.contract.step import LengthScaling
from headrace.models.model import Sizes
from headrace.models.transformers_backend.attention import HFAttentionCall, PagedAttention, divert_attention
from headrace.models.transformers_backend.builder import HFModelBuilder
from headrace.models.transformers_backend.rope import length_scaling, rope_settings
from headrace.ops import Ops

IMPLEMENTATION = "headrace_shape_probe"
TOKENS = 3
META = torch.device("meta")
PLAIN_LAYERS = {"full_attention", "sliding_attention"}
RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}
KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}  # among the options of an attention call


class ShapeProbe(NamedTuple):
    kv_layers: list[PagedAttention]  # in the order of their calls
    sizes: Sizes
    output_class: Any  # of the backbone
    weight_bytes: int
    token_macs: int
    widest: int  # the most inputs plus outputs of any GEMM in a layer, for one token
    context_length: int
    length_scaling: LengthScaling | None


class _ReadsZeros(TorchDispatchMode):
    """Meta tensors have no values, but loops over experts and updates of RoPE ask for some."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if op is torch.ops.aten.nonzero.default and args[0].is_meta:
            return args[0].new_empty((0, args[0].ndim), dtype=torch.int64)
        return op(*args, **(kwargs or {}))


def probe_shapes(builder: HFModelBuilder, ops: Ops) -> ShapeProbe:
    model = builder.make_up(ops.weight_dtype, META, experts_implementation="eager")
    config = model.config.get_text_config()
    others = set(getattr(config, "layer_types", None) or ()) - PLAIN_LAYERS
    if others & RECURRENT_LAYERS or getattr(model, "_is_stateful", False):
        raise builder.refusal("it keeps recurrent state")
    if others:
        raise builder.refusal(f"its {min(others)} layers need more than cached keys and values")
    calls: list[HFAttentionCall] = []

    def record_call(call: HFAttentionCall) -> Tensor:
        calls.append(call)
        return call.queries.new_empty(1, call.queries.shape[2], call.queries.shape[1], call.values.shape[3])

    with builder.refusing("a pass without weights fails"), torch.no_grad(), _ReadsZeros():  # type: ignore[no-untyped-call]
        builder.transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
        divert_attention(builder.transformers, model, IMPLEMENTATION, record_call)
        if model.config._attn_implementation == IMPLEMENTATION:
            ids = torch.zeros(1, TOKENS, dtype=torch.int64, device=META)
            output = model.get_decoder()(input_ids=ids, position_ids=ids, use_cache=False)
            hidden = output.last_hidden_state.shape[2]
    if not calls:
        raise builder.refusal("its code does not use transformers' attention interface")
    kv_layers = [PagedAttention(ops, call, _window(builder, call)) for call in calls]

    top_k = getattr(config, "num_experts_per_tok", None)
    matrices = layer_matrices(model)
    used = [1 if each.ndim == 2 else top_k or len(each) for each in matrices]  # a stack is of experts
    return ShapeProbe(
        kv_layers,
        Sizes(config.vocab_size, hidden, kv_layers[0].spec.head_size, len(kv_layers)),
        type(output),
        weight_bytes=sum(each.nbytes for each in (*model.parameters(), *model.buffers())),
        token_macs=sum(count * each.shape[-2:].numel() for count, each in zip(used, matrices, strict=True)),
        widest=max(count * sum(each.shape[-2:]) for count, each in zip(used, matrices, strict=True)),
        context_length=_context_length(builder, config),
        length_scaling=length_scaling(builder, config),
    )


def layer_matrices(model: Any) -> list[Tensor]:
    modules = (each for each in model.get_decoder().modules() if not isinstance(each, torch.nn.Embedding))
    return [each for module in modules for each in module.parameters(recurse=False) if each.ndim > 1]


def _mask(*, dtype: torch.dtype, local_size: int | None = None, **_: Any) -> Tensor:
    """Eager attention has its window from the mask, and not every model passes it to the attention function too."""
    mask: Any = torch.empty(1, 1, TOKENS, TOKENS, dtype=dtype, device=META)
    mask.window = local_size
    return mask  # type: ignore[no-any-return]


def _window(builder: HFModelBuilder, call: HFAttentionCall) -> int | None:
    if unknown := {name for name, value in call.options.items() if isinstance(value, Tensor)} - KNOWN_TENSORS:
        raise builder.refusal(f"its attention takes {min(unknown)}, which ours does not")
    if call.mask is None:
        return call.options.get("sliding_window") or None
    if not hasattr(call.mask, "window"):
        raise builder.refusal("it makes an attention mask of its own")
    window: int | None = call.mask.window
    return window


def _context_length(builder: HFModelBuilder, config: Any) -> int:
    if not (positions := getattr(config, "max_position_embeddings", None)):
        raise builder.refusal("it names no max_position_embeddings. Set that with --json-model-override-args")
    stretched = []
    for rope in rope_settings(config):
        if rope["rope_type"] == "dynamic":
            stretched.append(rope["factor"] * positions)
        elif rope["rope_type"] == "yarn":
            stretched.append((rope.get("factor") or 1) * rope["original_max_position_embeddings"])
    return int(max(positions, min(stretched, default=0)))
