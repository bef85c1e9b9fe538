"""Chooses the draft model from the flags and declares its layers, whose weights have no memory yet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from headrace.config.hf_config import read_config
from headrace.config.model_info import named_architecture
from headrace.config.server_args import Flags
from headrace.distributed import Mesh
from headrace.errors import StartupError
from headrace.layers import Scope
from headrace.models import Checkpoint, LanguageModel, Runnable, declare_model
from headrace.models.loader.weight_mapping import unstack_experts
from headrace.models.mtp import MTP_LAYERS
from headrace.models.quantization import choose_quant_config
from headrace.models.registry import convert_config
from headrace.models.sharding import shard_blocks
from headrace.speculative.base import DraftModel
from headrace.speculative.draft_model import Standalone
from headrace.speculative.eagle import Eagle, Eagle3, Eagle3Config, EagleConfig
from headrace.speculative.mtp import MTP

MAX_VOCAB_PADDING = 0.02  # of a vocabulary; sizes that differ by more come from different tokenizers
HEAD_QUANTIZATION = "int8"  # a head is read once for each draft, and its rounding cannot change the text


class Declared(NamedTuple):
    model: DraftModel | None = None
    checkpoint: Checkpoint | None = None  # None for dummy weights


def declare_draft_model(flags: Flags, target: Runnable, folder: Path, config: dict[str, Any], mesh: Mesh) -> Declared:
    """`folder` and `config` are the target's. The draft model's path must be a folder by now.

    Each DP-attention rank drafts by itself, in its first pipeline stage.
    """
    declared = _declare(flags, target, folder, config, mesh.within_attn_dp_group)
    if declared.model:
        shard_blocks(declared.model.blocks, mesh.within_attn_dp_group)
    return declared


def _declare(flags: Flags, target: Runnable, folder: Path, config: dict[str, Any], mesh: Mesh) -> Declared:
    algorithm = flags.speculative_algorithm
    if algorithm in (None, "NGRAM"):
        return Declared()
    asked = flags.speculative_draft_model_quantization
    quantization: str | None = None if asked == "unquant" else asked
    if flags.speculative_draft_model_path:
        folder = Path(flags.speculative_draft_model_path)
        config = read_config(folder)
    checkpoint = None if flags.load_format == "dummy" else Checkpoint(folder)
    if algorithm == "STANDALONE":
        return Declared(_standalone(target, config, checkpoint, quantization, mesh), checkpoint)
    if not isinstance(target, LanguageModel):
        raise StartupError(
            f"{algorithm} reads hidden states that the Transformers backend hides. Try NGRAM or STANDALONE."
        )
    if algorithm == "NEXTN":
        return Declared(_mtp(target, config, checkpoint, quantization or flags.quantization, mesh), checkpoint)
    if algorithm == "EAGLE" and "draft_vocab_size" in config:
        raise StartupError(f"{folder} holds an EAGLE3 head. Pass --speculative-algorithm EAGLE3.")
    kinds: dict[str | None, tuple[Callable[..., DraftModel], type[EagleConfig]]]
    kinds = {"EAGLE": (Eagle, EagleConfig), "EAGLE3": (Eagle3, Eagle3Config)}
    head, kind = kinds[algorithm]
    if asked is None and target.ops.weight_dtype.itemsize == 2 and "quantization_config" not in config:
        quantization = HEAD_QUANTIZATION
    scope = Scope(target.ops, choose_quant_config(config, checkpoint, quantization))
    return Declared(head(convert_config(kind, {}, config), scope, target, checkpoint), checkpoint)


def _standalone(
    target: Runnable, config: dict[str, Any], checkpoint: Checkpoint | None, quantization: str | None, mesh: Mesh
) -> Standalone:
    model, vocab = declare_model(config, target.ops, checkpoint, quantization, mesh), target.sizes.vocab
    if abs(model.sizes.vocab - vocab) > MAX_VOCAB_PADDING * vocab:
        raise StartupError(
            f"The draft model has {model.sizes.vocab} tokens and the target {vocab}. They must share a tokenizer."
        )
    if model.encoder_only:
        raise StartupError("The draft model has bidirectional attention, so it cannot generate.")
    return Standalone(model, vocab)


def _mtp(
    target: LanguageModel, config: dict[str, Any], checkpoint: Checkpoint | None, quantization: str | None, mesh: Mesh
) -> MTP:
    architecture = str(named_architecture(config))
    if architecture not in MTP_LAYERS:
        raise StartupError(
            f"{architecture} has no MTP layer that is supported, so name a drafter with "
            f"--speculative-draft-model-path, or try NGRAM. These have one: {', '.join(MTP_LAYERS)}."
        )
    if checkpoint:
        unstack_experts(checkpoint)
    scope = Scope(target.ops, choose_quant_config(config, checkpoint, quantization), mesh=mesh)
    layer = MTP(MTP_LAYERS[architecture](target.config, scope), scope, target)
    if checkpoint and not layer.select(checkpoint).tensors:
        raise StartupError(f"The checkpoint was saved without its MTP layer: it has no tensor {layer.prefix}*.")
    return layer
