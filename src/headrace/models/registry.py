"""The model registry: finds a checkpoint's family by the `architectures` in its config, and declares the model."""

import logging
import re
from collections.abc import Callable, Set
from functools import reduce
from typing import Any, NamedTuple, TypeVar, get_type_hints

import msgspec

from headrace.config.model_info import model_info, named_architecture
from headrace.config.multimodal import language_model_architecture
from headrace.config.overrides import OVERRIDDEN
from headrace.config.pooling import Pooling
from headrace.contract.kv_cache_spec import EncoderOnlyAttentionSpec
from headrace.distributed import ALONE, Mesh
from headrace.errors import StartupError
from headrace.layers import LMHead, Scope
from headrace.models.config import DecoderConfig
from headrace.models.decoder import Decoder
from headrace.models.loader.checkpoint import Checkpoint
from headrace.models.loader.multimodal import keep_language
from headrace.models.loader.weight_mapping import drop_draft_layers, unstack_experts
from headrace.models.model import LanguageModel
from headrace.models.pooler import PoolingModel, adapt_head, declare_head
from headrace.models.quantization import choose_quant_config
from headrace.ops import Ops

HEAD_SUFFIX = re.compile(r"(ForSequenceClassification|ForRewardModel|ForMaskedLM|Model)$")

Compose = TypeVar("Compose", bound=Callable[[Any, Scope], Decoder])
Adapt = Callable[[Checkpoint, Any], None]


class Family(NamedTuple):
    compose: Callable[[Any, Scope], Decoder]
    adapt: Adapt | None
    defaults: dict[str, Any]


_FAMILIES: dict[str, Family] = {}  # filled at import, and only then

logger = logging.getLogger(__name__)


def family(*architectures: str, adapt: Adapt | None = None, **defaults: Any) -> Callable[[Compose], Compose]:
    """Registers a function that builds a `Decoder` from a `config` and a scope. Its annotation gives the config class.

    `adapt` gives a checkpoint's tensors the names that the function declares. `defaults` are what transformers assumes
    for this family where config.json is silent.
    """

    def register(compose: Compose) -> Compose:
        _FAMILIES.update(dict.fromkeys(architectures, Family(compose, adapt, defaults)))
        return compose

    return register


def declare_model(
    raw_config: dict[str, Any],
    ops: Ops,
    checkpoint: Checkpoint | None = None,
    quantization: str | None = None,
    mesh: Mesh = ALONE,
    float32: Set[str] = frozenset(),
) -> LanguageModel:
    """A model whose weights are named and sized, but have no memory yet. The checkpoint takes the model's names.

    Without a checkpoint, `float32` names the tensors that an update will bring in that format.
    """
    config = family_config(raw_config)
    if checkpoint:
        adapt_checkpoint(raw_config, checkpoint)
    tied = config.tie_word_embeddings
    # No warning for a multimodal model, whose text_config often sets tie_word_embeddings by mistake.
    if checkpoint and tied and not (tied := checkpoint.tie_head()) and not model_info(raw_config).is_multimodal:
        logger.warning("The config ties the head to the embedding, but the checkpoint's two differ. Keeping both.")
    quant_config = choose_quant_config(raw_config, checkpoint, quantization)
    scope = Scope(ops, quant_config if checkpoint else quant_config._replace(float32=float32), mesh=mesh)
    decoder = _compose(raw_config, config, scope)
    head = decoder.embedding if tied else LMHead(scope.plain, {"lm_head": config.vocab_size}, config.hidden_size)
    return LanguageModel(config, decoder, scope.declared, head)


def declare_pooling_model(
    raw_config: dict[str, Any],
    ops: Ops,
    checkpoint: Checkpoint | None,
    quantization: str | None,
    pooling: Pooling,
    mesh: Mesh = ALONE,
) -> PoolingModel:
    config = family_config(raw_config)
    if checkpoint:
        adapt_checkpoint(raw_config, checkpoint, pooling)
    scope = Scope(ops, choose_quant_config(raw_config, checkpoint, quantization), mesh=mesh)
    decoder = _compose(raw_config, config, scope)
    head = declare_head(scope, raw_config, config.hidden_size, pooling)
    return PoolingModel(config, decoder, scope.declared, pooling, head)


def find_family(raw_config: dict[str, Any]) -> Family | None:
    """The family of the config's backbone, whatever head the architecture has."""
    architecture = str(named_architecture(raw_config))
    stem = HEAD_SUFFIX.sub("", architecture)
    names = (architecture, language_model_architecture(raw_config) or f"{stem}ForCausalLM", f"{stem}Model")
    return next(filter(None, map(_FAMILIES.get, names)), None)


def family_config(raw_config: dict[str, Any]) -> DecoderConfig:
    compose, _, defaults = _require_family(raw_config)
    return convert_config(get_type_hints(compose)["config"], defaults, raw_config)


def adapt_checkpoint(raw_config: dict[str, Any], checkpoint: Checkpoint, pooling: Pooling | None = None) -> Checkpoint:
    """Gives its tensors the names that the family declares, in place. It may hold only some of the model's."""
    config = family_config(raw_config)
    if model_info(raw_config).is_multimodal:
        keep_language(checkpoint)
    if adapt := _require_family(raw_config).adapt:
        adapt(checkpoint, config)
    unstack_experts(checkpoint)
    drop_draft_layers(checkpoint, config)
    if pooling:
        adapt_head(checkpoint, pooling)
    return checkpoint


def convert_config(kind: type[DecoderConfig], defaults: dict[str, Any], raw: dict[str, Any]) -> DecoderConfig:
    def follow(value: Any, name: str) -> Any:
        return value.get(name) if isinstance(value, dict) else None

    found = {
        name: value
        for path, name in kind.SYNONYMS.items()
        if (value := reduce(follow, path.split("."), raw)) is not None and name not in raw.get(OVERRIDDEN, ())
    }
    try:
        return msgspec.convert(defaults | raw | found, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json is not supported: {error}") from None


def _require_family(raw_config: dict[str, Any]) -> Family:
    if (found := find_family(raw_config)) is None:
        architecture = named_architecture(raw_config)
        raise StartupError(f"The architecture {architecture} is not supported. These are: {', '.join(_FAMILIES)}.")
    return found


def _compose(raw_config: dict[str, Any], config: DecoderConfig, scope: Scope) -> Decoder:
    decoder = _require_family(raw_config).compose(config, scope / "model")
    if config.bidirectional and not all(
        isinstance(each.spec, EncoderOnlyAttentionSpec) for layer in decoder.layers for each in layer.attentions
    ):
        raise StartupError(f"is_causal is false, but {named_architecture(raw_config)} attends only to earlier tokens.")
    return decoder
