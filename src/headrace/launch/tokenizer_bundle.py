"""Opens a checkpoint's tokenizer and templates, and decides whether multimodal input is enabled."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from headrace.config.hf_config import read_config
from headrace.config.model_info import model_info, named_architecture
from headrace.config.server_args import Flags
from headrace.contract.multimodal import PlaceholderExpander
from headrace.errors import StartupError
from headrace.frontend import TokenizerBundle
from headrace.frontend.defaults import check_defaults
from headrace.frontend.multimodal.packages import lacking_packages
from headrace.launch.download import locate

logger = logging.getLogger(__name__)


def open_tokenizer_bundle(flags: Flags, trusted: bool) -> TokenizerBundle:
    """`trusted` requests come from this process, and may name any file or address."""
    bundle = _open(flags, trusted)
    check_defaults(flags, bundle)
    return bundle


def _open(flags: Flags, trusted: bool) -> TokenizerBundle:
    model, tokenizer = locate(flags)
    config = read_config(model, flags.json_model_override_args)
    modalities = model_info(config).modalities
    if not (modalities if flags.enable_multimodal is None else flags.enable_multimodal):
        return TokenizerBundle(flags, model, tokenizer)
    missing = {modality: reason for modality in modalities if (reason := lacking_packages(modality))}
    unsupported = _why_text_only(flags, model, config)
    if not unsupported and len(missing) == len(modalities):
        unsupported = lacking_packages(*modalities)
    if unsupported:
        if flags.enable_multimodal:
            raise StartupError(f"--enable-multimodal cannot be used: {unsupported}.")
        logger.warning("This model will take only text: %s.", unsupported)
        return TokenizerBundle(flags, model, tokenizer, why_no_media=unsupported)
    for modality, reason in missing.items():
        logger.warning("This model will take no %s input: %s.", modality, reason)
    return TokenizerBundle(flags, model, tokenizer, partial(_open_expander, flags, model), trusted)


def _why_text_only(flags: Flags, folder: Path, config: dict[str, Any]) -> str | None:
    architecture = named_architecture(config)
    if not model_info(config).is_multimodal:
        return f"{architecture} has no supported multimodal encoder"
    if architecture.endswith("ForConditionalGeneration") and not any(folder.glob("*processor_config.json")):
        return "it has no preprocessor_config.json"  # as after a fine-tuning on text
    if flags.model_impl == "transformers":
        return "--model-impl transformers runs only a language model"
    if flags.skip_tokenizer_init:
        return "multimodal input needs the tokenizer, which --skip-tokenizer-init leaves out"
    return None


def _open_expander(flags: Flags, folder: Path) -> PlaceholderExpander:
    from headrace.models.multimodal import open_processor  # which imports torch and transformers

    return open_processor(flags, folder)
