"""Memory planning: splits a device's memory between the weights, the working set and the KV cache."""

import logging
import math
from bisect import bisect_right
from typing import NamedTuple

import torch

from headrace.config.server_args import DEFAULT_MM_LIMIT, Flags
from headrace.contract.kv_cache import (
    RECURRENT_CHUNK,
    RESUMING_PAGES,
    CrossAttentionGroup,
    EngineLimits,
    FullGroup,
    StateGroup,
    TokenGroup,
    fewest_window_pages,
)
from headrace.contract.kv_cache_spec import (
    CrossAttentionSpec,
    EncoderOnlyAttentionSpec,
    KVCacheSpec,
    MLASpec,
    StateSpec,
)
from headrace.distributed import ALONE, Mesh
from headrace.errors import StartupError
from headrace.models import Generative, Runnable
from headrace.ops import Ops
from headrace.ops.interface import MLA_SCRATCH_BYTES
from headrace.ops.sizes import ceil_div, round_up
from headrace.runner.memory import GIB, HOST_SHARE, Memory, size
from headrace.runner.sample import LOGPROB_CHUNK
from headrace.speculative import DraftModel

GPU_OVERHEAD = GIB  # graphs, cuBLAS workspaces, kernels and fragmentation
FEWEST_DP_RANK_TOKENS = 512  # per step; a rank's experts are sized for the tokens of all DP-attention ranks
JUMP_FORWARD_TOKENS = 64  # per step, for a long run of jump-forward tokens, however few the slots
CROSS_KV_SHARE = 0.25  # of the cache budget: the least that the cross-attention group gets
MOST_CROSS_KV_ITEMS = 1024  # that it has room for, however small they are
LOGIT_COPIES = 4  # in float32, when logits are penalised, masked and scored

logger = logging.getLogger(__name__)


class Pools(NamedTuple):
    """Sizes the page pools. Groups get equally many pages, unless windowed ones would then take over half the budget.

    A request needs few windowed pages. The rest only serve prefix hits.
    """

    groups: tuple[TokenGroup, ...]
    full_bytes: int  # of a page, in all layers that keep every token
    window_bytes: int  # and in the others, recurrent ones too
    fewest_window_pages: int

    @classmethod
    def of(
        cls, specs: list[KVCacheSpec], groups: tuple[TokenGroup, ...], ops: Ops, page_size: int, step_tokens: int
    ) -> "Pools":
        """`specs` are this rank's, and `groups` the whole model's."""
        scratch = {spec for spec in specs if isinstance(spec, EncoderOnlyAttentionSpec)}  # one cache for equal specs
        caches = [*scratch, *(spec for spec in specs if spec not in scratch)]
        full_bytes = sum(_page_bytes(spec, ops, page_size) for spec in caches if spec.group == FullGroup())
        window_bytes = sum(_page_bytes(spec, ops, page_size) for spec in caches if spec.group != FullGroup())
        return cls(groups, full_bytes, window_bytes, fewest_window_pages(groups, page_size, step_tokens))

    def window_pages(self, pages: int, budget: int) -> int:
        if not (FullGroup() in self.groups and self.window_bytes):
            return pages
        share = budget // 2 if self.full_bytes else budget  # the other layers may all be in other stages
        return min(pages, max(self.fewest_window_pages, share // self.window_bytes))

    def nbytes(self, pages: int, budget: int) -> int:
        return pages * self.full_bytes + self.window_pages(pages, budget) * self.window_bytes

    def max_pages(self, budget: int) -> int:
        return bisect_right(range(1, budget + 1), budget, key=lambda pages: self.nbytes(pages, budget))


class CrossPool(NamedTuple):
    """Sizes the pool of the cross-attention group, which has no pages in a model without one."""

    item_pages: int
    page_bytes: int  # on this rank
    prompt_pages: int  # for the largest prompt that the flags allow

    @classmethod
    def of(cls, flags: Flags, model: Runnable, ops: Ops, page_size: int, slots: int) -> "CrossPool":
        item_pages = ceil_div(model.media.cross_attn_length, page_size) if model.media else 0
        specs = [layer.spec for layer in model.own_kv_layers if isinstance(layer.spec, CrossAttentionSpec)]
        table_bytes = 4 * (slots + 1)  # any request may hold all the pages
        page_bytes = table_bytes + sum(_page_bytes(spec, ops, page_size) for spec in specs)
        images = flags.limit_mm_data_per_request.get("image", DEFAULT_MM_LIMIT)
        copies = max(0, 2 * images - 1)  # an `EncoderLayout` may have all but the first twice
        return cls(item_pages, page_bytes, min(copies, MOST_CROSS_KV_ITEMS) * item_pages)

    def share_pages(self, budget: int) -> int:
        """Its own share, which holds one item at least."""
        pages = min(int(CROSS_KV_SHARE * budget) // self.page_bytes, MOST_CROSS_KV_ITEMS * self.item_pages)
        return max(pages, self.item_pages)

    def further_pages(self, share_pages: int, spare_bytes: int) -> int:
        """What it takes of the other groups' budget, so that no prompt is refused while there is memory for it."""
        return max(0, min(self.prompt_pages - share_pages, spare_bytes // self.page_bytes))


def plan_limits(
    flags: Flags, model: Runnable, ops: Ops, drafts: int, memory: Memory, draft_model: DraftModel | None = None,
    lora_bytes: int = 0, mesh: Mesh = ALONE,
) -> EngineLimits:  # fmt: skip
    """Resolves every size that the flags leave open, and logs the budget. LoRA buffers count as weights.

    The sizes are those of one DP-attention rank, and all ranks get the same.
    """
    on_cpu = ops.device.type == "cpu"
    context = _context_length(flags, model)
    unchunked = model.disable_chunking
    attn_dp_size = mesh.parallel.attn_dp_size
    [smallest] = mesh.all_reduce_min([memory.total])
    slots = ceil_div(flags.max_running_requests or 0, attn_dp_size) or (64 if on_cpu else 1024 if unchunked else 256)
    usual = 512 if on_cpu else 8192 if smallest > 40 * GIB else 2048
    step_tokens = _step_tokens(flags, context, default=max(usual // attn_dp_size, FEWEST_DP_RANK_TOKENS))
    if unchunked and step_tokens < context:
        if flags.chunked_prefill_size is not None:
            raise StartupError(f"This model takes inputs whole, so --chunked-prefill-size must be at least {context}.")
        step_tokens = context
    every_spec = [layer.spec for layer in (*model.kv_layers, *(draft_model.kv_layers if draft_model else ()))]
    own_drafter = draft_model if mesh.coords.pp_rank == 0 else None
    specs = [layer.spec for layer in (*model.own_kv_layers, *(own_drafter.kv_layers if own_drafter else ()))]
    weights = model.weight_bytes + (own_drafter.weight_bytes if own_drafter else 0) + lora_bytes
    page_size = _page_size(flags, every_spec, ops)

    every_group = dict.fromkeys(spec.group for spec in every_spec)
    groups = tuple(group for group in every_group if not isinstance(group, CrossAttentionGroup))
    pools = Pools.of([spec for spec in specs if spec.group in groups], groups, ops, page_size, step_tokens)
    step_drafts = slots * max(1, drafts) + JUMP_FORWARD_TOKENS
    reachable = min(context, pools.max_pages(max(0, memory.free - weights)) * page_size)
    working = _working_bytes(model, ops, step_tokens, slots, reachable, step_drafts, attn_dp_size)
    working += (0 if on_cpu else _gpu_overhead(specs)) + _replay_bytes(specs, ops, slots, page_size)

    cross = CrossPool.of(flags, model, ops, page_size, slots)
    cross_pages = cross.share_pages(memory.free - weights - working)
    reserved = working + cross_pages * cross.page_bytes
    budget = _cache_budget(flags, memory, weights, reserved, pools.nbytes(1, 0), ops.device)
    needed = pools.nbytes(ceil_div(flags.max_total_tokens or context, page_size), budget)
    further_pages = cross.further_pages(cross_pages, budget - needed)
    cross_pages += further_pages
    budget -= further_pages * cross.page_bytes

    most = pools.max_pages(budget)
    pages = min(most, slots * ceil_div(context, page_size))
    if unchunked:  # only two steps' inputs ever hold pages, and admission leaves a spare one for each
        pages = min(pages, 2 * (step_tokens // page_size + slots))
    if flags.max_total_tokens is not None:
        pages = max(1, flags.max_total_tokens // page_size)
        if pages > most:
            raise StartupError(
                f"--max-total-tokens {flags.max_total_tokens} needs {size(pools.nbytes(pages, budget))} of KV cache, "
                f"but {size(budget)} is left for it. Try {most * page_size} or fewer."
            )

    pages, cross_pages = mesh.all_reduce_min([pages, cross_pages])
    tokens = pages * page_size
    logger.info(
        "Memory on %s%s: %s free of %s. Weights %s, working set %s, KV cache %s for %s tokens%s.",
        *(ops.device, f", for the first of {mesh.parallel.ranks} ranks" if mesh.parallel.ranks > 1 else ""),
        *(size(memory.free), size(memory.total), size(weights), size(working)),
        *(size(pools.nbytes(pages, budget)), f"{tokens:,}", ", taken only as it is used" if on_cpu else ""),
    )
    if cross_pages:
        cross_size, images = size(cross_pages * cross.page_bytes), cross_pages // cross.item_pages
        logger.info("The cross-attention KV cache has another %s, for %d images.", cross_size, images)
    if tokens < context:
        logger.warning(
            "The context is limited to %d tokens, down from %d, by the size of the KV cache.", tokens, context
        )
    [window_pages] = mesh.all_reduce_min([pools.window_pages(pages, budget)])
    # Admission leaves a spare page for each request but the last.
    if StateGroup() in pools.groups and (max_running := (window_pages + 1) // (RESUMING_PAGES + 1)) < slots:
        logger.info("The recurrent states have room for about %d requests at once.", max_running)
    sizes = (pages, page_size, slots, step_tokens, min(context, tokens), drafts, step_drafts)
    return EngineLimits(pools.groups, *sizes, window_pages, unchunked, cross_pages)


def _page_bytes(spec: KVCacheSpec, ops: Ops, page_size: int) -> int:
    layout = spec.layout
    return layout.entry_elements * layout.page_entries(page_size) * ops.cache_format(layout).itemsize + 4 * layout.state


def _context_length(flags: Flags, model: Runnable) -> int:
    if (flags.context_length or 0) > model.context_length:
        raise StartupError(
            f"--context-length {flags.context_length} is more than the model's {model.context_length}. To go further, "
            "set rope_scaling or max_position_embeddings with --json-model-override-args."
        )
    return flags.context_length or model.default_context_length


def _page_size(flags: Flags, specs: list[KVCacheSpec], ops: Ops) -> int:
    multiple = math.lcm(ops.page_multiple, *(RECURRENT_CHUNK for spec in specs if isinstance(spec, StateSpec)))
    page_size = round_up(flags.page_size, multiple)
    if page_size != flags.page_size:
        logger.warning("The %s kernels use pages of %d tokens, not %d.", ops.name, page_size, flags.page_size)
    return page_size


def _step_tokens(flags: Flags, context: int, default: int) -> int:
    if flags.chunked_prefill_size is None:
        return min(default, flags.max_prefill_tokens)
    if flags.chunked_prefill_size <= 0:
        return max(context, flags.max_prefill_tokens)
    return min(flags.chunked_prefill_size, flags.max_prefill_tokens)


def _working_bytes(
    model: Runnable, ops: Ops, step_tokens: int, slots: int, context: int, step_drafts: int, attn_dp_size: int
) -> int:
    """A rank's experts may be sent the tokens of all DP-attention ranks."""
    samples = max(min(slots + step_drafts, step_tokens), LOGPROB_CHUNK)
    logits = samples * model.sizes.vocab * LOGIT_COPIES if isinstance(model, Generative) else 0
    tables = context * (slots + model.sizes.head)  # tokens, and rotary angles
    activations = attn_dp_size * step_tokens * model.token_activations * ops.activation_dtype.itemsize
    quantized = [each.rows * each.inputs for each in model.layer_matrices if each.scheme and each.stacked == 1]
    # For a long step, the GPU's kernels dequantise a whole matrix first.
    dequantized = max(quantized, default=0) * ops.weight_dtype.itemsize
    return activations + dequantized + 4 * (logits + tables)


def _gpu_overhead(specs: list[KVCacheSpec]) -> int:
    has_mla = any(isinstance(spec, MLASpec) for spec in specs)
    return GPU_OVERHEAD + (MLA_SCRATCH_BYTES if has_mla else 0)


def _replay_bytes(specs: list[KVCacheSpec], ops: Ops, slots: int, page_size: int) -> int:
    """A recurrent layer runs each row from the start of its page to the end of a chunk."""
    widest = max((spec.layout.entry_elements for spec in specs if isinstance(spec, StateSpec)), default=0)
    return 2 * slots * (page_size + RECURRENT_CHUNK) * widest * ops.activation_dtype.itemsize


def _cache_budget(flags: Flags, memory: Memory, weights: int, working: int, least: int, device: torch.device) -> int:
    budget = memory.free - weights - working
    if budget < least:
        raise StartupError(
            f"The weights need {size(weights)} and the working set {size(working)}, but {device} has "
            f"{size(memory.free)} free of {size(memory.total)}. Try a smaller model, a 16-bit --dtype, or a lower "
            "--chunked-prefill-size or --max-running-requests."
        )
    if flags.mem_fraction_static is not None:
        allowed = int(flags.mem_fraction_static * memory.total) // memory.colocated_ranks
        if allowed - weights < least:
            raise StartupError(
                f"The weights need {size(weights)}, but --mem-fraction-static {flags.mem_fraction_static} allows "
                f"{size(allowed)} for them and the KV cache together. Raise it, or leave it out."
            )
        return min(budget, allowed - weights)
    if memory.shared_with_host and flags.max_total_tokens is None:
        return max(least, int(budget * HOST_SHARE))
    return budget
