"""Resolves the speculative decoding flags: the algorithm, the draft model and the number of draft tokens."""

import logging

from msgspec.structs import replace

from headrace.config.server_args import Flags
from headrace.errors import StartupError
from headrace.launch.download import locate

DEFAULT_NUM_STEPS = {"NGRAM": 7, "STANDALONE": 4, "EAGLE": 5, "EAGLE3": 5, "NEXTN": 3}
UNSUPPORTED_ALGORITHMS = ("DFLASH", "DFLY", "DSPARK", "FROZEN_KV_MTP", "UNO")  # SGLang has these too
MAX_DRAFT_TOKENS = 32  # in a linear draft; a larger number was meant for a tree

logger = logging.getLogger(__name__)


def resolve_speculative_args(flags: Flags) -> Flags:
    """Afterwards `speculative_num_draft_tokens` is set exactly if there is a drafter."""
    path, steps, tokens = flags.speculative_draft_model_path, flags.speculative_num_steps, None
    revision = flags.speculative_draft_model_revision
    quantized = flags.speculative_draft_model_quantization not in (None, "unquant")
    if (flags.speculative_algorithm or "").upper() in UNSUPPORTED_ALGORITHMS:
        logger.warning("There is no %s here, so this runs without speculation.", flags.speculative_algorithm)
        flags = replace(flags, speculative_algorithm=None)
    elif flags.speculative_algorithm:
        algorithm = _algorithm(flags.speculative_algorithm.upper(), path not in (None, flags.model_path), bool(path))
        if quantized and algorithm == "NGRAM":
            raise StartupError("--speculative-draft-model-quantization has no effect with NGRAM, which has no weights.")
        if revision and algorithm in ("NGRAM", "NEXTN"):
            raise StartupError(f"--speculative-draft-model-revision has no effect: {algorithm} fetches no draft model.")
        tokens = steps + 1 if steps else flags.speculative_num_draft_tokens or DEFAULT_NUM_STEPS[algorithm] + 1
        tokens = min(tokens, MAX_DRAFT_TOKENS)
        if flags.speculative_eagle_topk > 1:
            logger.warning("--speculative-eagle-topk asks for a tree. This drafts a chain, and the text is the same.")
        elif flags.speculative_num_draft_tokens not in (None, tokens):
            logger.warning("--speculative-num-draft-tokens is taken as %d: the drafts, and one more.", tokens)
        path = None if algorithm == "NEXTN" else path
        flags = replace(flags, speculative_algorithm=algorithm, speculative_draft_model_path=path)
    elif path or steps or revision or quantized or flags.speculative_num_draft_tokens:
        logger.warning("There is no --speculative-algorithm, so this runs without speculation.")
    return replace(flags, speculative_num_draft_tokens=tokens)


def download_draft_model(flags: Flags) -> Flags:
    """Replaces the draft model's name with its local folder."""
    if not (flags.speculative_algorithm and (path := flags.speculative_draft_model_path)):
        return flags
    source = Flags(
        model_path=path,
        revision=flags.speculative_draft_model_revision,
        download_dir=flags.download_dir,
        load_format=flags.load_format,
        skip_tokenizer_init=True,
    )
    return replace(flags, speculative_draft_model_path=str(locate(source)[0]))


def _algorithm(name: str, has_other_model: bool, has_path: bool) -> str:
    """To SGLang, EAGLE and NEXTN are one: an EAGLE head if one is named, and otherwise the model's own MTP layer."""
    if name not in DEFAULT_NUM_STEPS:
        raise StartupError(
            f"--speculative-algorithm {name} is unknown. These are known: {', '.join(DEFAULT_NUM_STEPS)}."
        )
    if name in ("STANDALONE", "EAGLE3") and not has_path:
        raise StartupError(f"--speculative-algorithm {name} needs a --speculative-draft-model-path.")
    if name in ("NGRAM", "NEXTN") and has_other_model:
        raise StartupError(f"--speculative-algorithm {name} takes no --speculative-draft-model-path. Leave it out.")
    return "NEXTN" if name == "EAGLE" and not has_other_model else name
