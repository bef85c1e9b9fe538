"""The Transformers backend's model. A step is one packed sequence, with explicit positions and `use_cache=False`."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headrace.config.pooling import Pooling
from headrace.config.server_args import Flags
from headrace.contract.step import LengthScaling
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.model import Generative, Sizes
from headrace.models.quantization import quantization_settings
from headrace.models.transformers_backend import packing_probe
from headrace.models.transformers_backend.attention import HFAttentionCall, PagedAttention, divert_attention
from headrace.models.transformers_backend.builder import HFModelBuilder
from headrace.models.transformers_backend.rope import divert_rope
from headrace.models.transformers_backend.shape_probe import layer_matrices, probe_shapes
from headrace.ops import Batch, Ops

IMPLEMENTATION = "headrace"  # it has no mask function, so transformers builds no masks

logger = logging.getLogger(__name__)


class TransformersModel(Generative):
    capturable = False

    module: Any  # set by `load`
    _batch: Batch  # of the pass under way
    _remaining_layers: Iterator[PagedAttention]  # the attention layers that the pass has yet to call

    def __init__(self, flags: Flags, folder: Path, config: dict[str, Any], ops: Ops, pooling: Pooling | None) -> None:
        self._builder = builder = HFModelBuilder(flags, folder)
        if pooling:
            raise builder.refusal(
                "the Transformers backend only generates, and this model gives a vector for each input"
            )
        if flags.quantization or quantization_settings(config, folder):
            raise builder.refusal("the Transformers backend takes no quantised weights")
        if flags.enable_deterministic_inference:
            raise builder.refusal(
                "--enable-deterministic-inference needs Headrace's GEMM kernels, and this backend uses PyTorch's"
            )
        self._flags = flags
        self._ops = ops
        self._shapes = probe_shapes(builder, ops)

    def load(self) -> None:
        """Loads the model, and refuses it if a packed batch's logits differ from its unpatched forward pass's."""
        builder, dtype, device = self._builder, self.ops.weight_dtype, self.ops.device
        logger.info("Loading %s with transformers' code.", builder.name)
        if self._flags.load_format == "dummy":
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed((self._flags.random_seed or 0) % 2**64)
                self.module = builder.make_up(dtype, device)
        else:
            self.module = builder.load(dtype, device)
        self.module.requires_grad_(False)

        sequences = packing_probe.sequences(self)
        with builder.refusing("a test batch fails"):
            plain = [self.module(input_ids=ids[None], use_cache=False).logits[0] for ids in sequences]
            divert_attention(builder.transformers, self.module, IMPLEMENTATION, self._attend)
            if self.length_scaling:
                divert_rope(builder, self.module, self.length_scaling, self._rope_lengths)
            packed = packing_probe.packed_logits(self, sequences)
        for ours, theirs in zip(packed, plain, strict=True):
            if not theirs.isfinite().all():
                raise builder.refusal(f"its logits are not finite in {dtype}. Try --dtype bfloat16 or float32")
            gap, bound = packing_probe.gap_and_bound(ours, theirs, dtype)
            if not gap <= bound:
                raise builder.refusal(
                    f"in a packed batch its logprobs differ from the plain model's by {gap:.2g}, over {bound:.2g}"
                )

    def uses(self, name: str) -> bool:
        return True

    def rebuild(self, checkpoint: Checkpoint) -> Any:
        return self._builder.reload(self.module, dict(checkpoint.read_whole(checkpoint.tensors, torch.device("cpu"))))

    def run(self, token_ids: Tensor, batch: Batch, outputs: Tensor) -> Tensor:
        self._batch, self._remaining_layers = batch, iter(self.kv_layers)
        inputs = {"input_ids": token_ids[None].long(), "position_ids": batch.positions[None]}
        hidden: Tensor = self.module.get_decoder()(**inputs, use_cache=False).last_hidden_state[0]
        return hidden.index_select(0, outputs)

    def logits(self, hidden: Tensor) -> Tensor:
        """Logit scales and soft caps are in the whole model's `forward`, so that runs with its backbone bypassed."""
        backbone = self.module.get_decoder()
        output = self._shapes.output_class(last_hidden_state=hidden[None].to(self.ops.weight_dtype))
        backbone.forward = lambda *_, **__: output
        try:
            ids = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
            logits: Tensor = self.module(input_ids=ids, use_cache=False).logits[0]
        finally:
            del backbone.forward
        return logits.to(self.ops.activation_dtype).contiguous()

    def routed_experts(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return torch.zeros(len(rows), 0, dtype=torch.int32, device=rows.device)

    def trial_gemm(self, tokens: int) -> tuple[Callable[[], Tensor], int]:
        matrix = max((each for each in layer_matrices(self.module) if each.ndim == 2), key=Tensor.numel)
        x = torch.randn(tokens, matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
        return lambda: torch.nn.functional.linear(x, matrix), matrix.numel()

    @property
    def ops(self) -> Ops:
        return self._ops

    @property
    def sizes(self) -> Sizes:
        return self._shapes.sizes

    @property
    def kv_layers(self) -> list[PagedAttention]:
        return self._shapes.kv_layers

    @property
    def weight_bytes(self) -> int:
        return self._shapes.weight_bytes

    @property
    def token_macs(self) -> int:
        return self._shapes.token_macs

    @property
    def token_activations(self) -> int:
        """Nothing is fused, and norms work in float32."""
        return 6 * max(self._shapes.widest, *(each.pair_macs for each in self.kv_layers)) + 12 * self.sizes.hidden

    @property
    def context_length(self) -> int:
        return self._shapes.context_length

    @property
    def length_scaling(self) -> LengthScaling | None:
        return self._shapes.length_scaling

    def _rope_lengths(self) -> Tensor:
        assert self._batch.rope_lengths is not None
        return self._batch.rope_lengths

    def _attend(self, call: HFAttentionCall) -> Tensor:
        return next(self._remaining_layers)(call, self._batch)
