"""`headrace check`: compares the engine's logprobs or embeddings with those of transformers."""

from typing import Any, NamedTuple

import torch

from headrace.cli.check_cases import CheckCase, GenerationCheckCase, PoolingCheckCase, Scores
from headrace.config.hf_config import OLDER_VOCABULARIES, read_config
from headrace.config.model_info import model_info
from headrace.config.pooling import read_pooling
from headrace.errors import StartupError
from headrace.frontend.multimodal.packages import lacking_packages
from headrace.launch.args.resolve import resolve_flags
from headrace.launch.download import locate
from headrace.launch.engine import Engine
from headrace.runner.memory import measure_memory, size

FLOAT32_GAP = 1e-3
HALF_ERROR_RATIO = 1.5
HOST = torch.device("cpu")


class Gap(NamedTuple):
    mean: float
    largest: float
    same_best: float | None

    @classmethod
    def between(cls, one: Scores, other: Scores) -> "Gap":
        gaps = (one.values - other.values).abs()
        same_best = None if one.best is None or other.best is None else float(one.best.eq(other.best).float().mean())
        return cls(float(gaps.mean()), float(gaps.max()), same_best)


def check(values: dict[str, Any]) -> bool:
    """Prints the comparison, and says whether it is within bounds. Only one copy of the model is held at a time."""
    flags = resolve_flags(values)
    if flags.load_format == "dummy":
        raise StartupError("Random weights cannot be compared. Leave out --load-format dummy.")
    folder, tokenizer_folder = locate(flags)
    config = read_config(folder, flags.json_model_override_args)
    has_text = not flags.skip_tokenizer_init and any(
        (tokenizer_folder / name).is_file() for name in ("tokenizer.json", *OLDER_VOCABULARIES)
    )
    sources = (flags, folder, tokenizer_folder if has_text else None, config)
    pooling = read_pooling(folder, config, flags.is_embedding)
    case = PoolingCheckCase(*sources, pooling) if pooling else _generation_case_class(config)(*sources)
    _require_memory(case)

    with Engine(**values | {"skip_tokenizer_init": not has_text}) as engine:
        info, ours = engine.get_server_info(), case.engine_scores(engine)

    name, device = info["dtype"], torch.device(info["device"])
    theirs = case.reference_scores(getattr(torch, name), device)
    rows = {f"Headrace in {name}": (gap := Gap.between(ours, theirs))}
    if name == "float32":
        within, bound = gap.largest <= FLOAT32_GAP, f"the largest gap may be {FLOAT32_GAP:g}"
    else:  # on the host, since a GPU that holds the model may not hold twice as much
        exact = case.reference_scores(torch.float32, HOST)
        gap, own = Gap.between(ours, exact), Gap.between(theirs, exact)
        rows = {f"Headrace in {name}": gap, f"transformers in {name}": own}
        within = gap.mean <= HALF_ERROR_RATIO * own.mean
        bound = (
            f"the mean gap may be {HALF_ERROR_RATIO:g} times transformers' own, so {HALF_ERROR_RATIO * own.mean:.2e}"
        )

    print(f"{case.source.name} on {device}: {case.subject}")
    heading = "" if ours.best is None else f"{'same top token':>16}"
    print(f"{'Against transformers in float32':<32}{'mean gap':>10}{'largest':>10}{heading}")
    for label, row in rows.items():
        share = "" if row.same_best is None else f"{row.same_best:>16.1%}"
        print(f"{label:<32}{row.mean:>10.2e}{row.largest:>10.2e}{share}")
    print(f"{'Within' if within else 'Outside'} bounds: {bound}.")
    return within


def _generation_case_class(config: dict[str, Any]) -> type[GenerationCheckCase]:
    if not model_info(config).is_multimodal:
        return GenerationCheckCase
    if lacking := lacking_packages("image"):
        raise StartupError(f"This model is multimodal, but {lacking}.")
    from headrace.cli.check_image import ImageCheckCase

    return ImageCheckCase


def _require_memory(case: CheckCase) -> None:
    """Whatever the device and the dtype, transformers reads a float32 copy into the host's memory."""
    needed, free = case.skeleton().num_parameters() * torch.float32.itemsize, measure_memory(HOST).free
    if needed > free:
        raise StartupError(
            f"transformers' float32 copy of the model needs {size(needed)} of the host's memory, but {size(free)} is "
            "free. Check a smaller model of the same family, or use a larger host."
        )
