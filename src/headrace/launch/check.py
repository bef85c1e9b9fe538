"""`headrace check`"""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.contract.checkpoint import OLDER_VOCABULARIES, read_config
from headrace.contract.errors import StartupError
from headrace.contract.pooling import require_generation
from headrace.launch.download import locate
from headrace.launch.engine import Engine
from headrace.launch.flags import resolve_flags
from headrace.models.general import Source

FLOAT32_GAP = 1e-3
HALF_ERROR_RATIO = 1.5
NEW_TOKENS = 16
COMPARED_IDS = 256  # a sample of the vocabulary, beside the token that follows
RANDOM_LENGTHS = (7, 30, 61, 150)
PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Translate into German: The river turns the wheel, and the wheel turns the millstone.",
    "A train leaves at 9:40 and covers 210 km at 84 km/h. It then waits for a quarter of an hour, and returns at "
    "70 km/h. To find the time at which it is back, we first work out how long each part of the journey takes.",
)


class Scores(NamedTuple):
    """For every position of every sequence, but the last."""

    logprobs: Tensor  # [positions, 1 + compared ids]
    best: Tensor  # [positions], token ids


class Gap(NamedTuple):
    mean: float
    largest: float
    same_best: float

    @classmethod
    def between(cls, one: Scores, other: Scores) -> "Gap":
        gaps = (one.logprobs - other.logprobs).abs()
        return cls(float(gaps.mean()), float(gaps.max()), float((one.best == other.best).float().mean()))


def check(values: dict[str, Any]) -> bool:
    """Prints the comparison, and says whether it is within bounds. Only one copy of the model is held at a time."""
    flags = resolve_flags(values)
    if flags.load_format == "dummy":
        raise StartupError("Random weights cannot be compared. Leave out --load-format dummy.")
    folder, tokenizer_folder = locate(flags)
    config = read_config(folder, flags.json_model_override_args)
    require_generation(folder, config, flags.is_embedding)
    source = Source(flags, folder)
    has_text = not flags.skip_tokenizer_init and any(
        (tokenizer_folder / name).is_file() for name in ("tokenizer.json", *OLDER_VOCABULARIES)
    )

    with Engine(**values | {"skip_tokenizer_init": not has_text}) as engine:
        info, vocabulary = engine.get_server_info(), range(config["vocab_size"])
        chance = random.Random(flags.random_seed or 0)
        compared = chance.sample(vocabulary, min(COMPARED_IDS, len(vocabulary)))
        prompts: dict[str, Any] = {"prompt": list(PROMPTS)}
        if not has_text:
            room = max(1, engine.tokenizer_manager.context_len - NEW_TOKENS - 1)
            prompts = {"input_ids": [chance.choices(vocabulary, k=min(length, room)) for length in RANDOM_LENGTHS]}
        sequences, ours = _engine_scores(engine, prompts, compared)

    name, device = info["dtype"], torch.device(info["device"])
    theirs = _plain_scores(source.load(getattr(torch, name), device), sequences, compared)
    rows = {f"Headrace in {name}": (gap := Gap.between(ours, theirs))}
    if name == "float32":
        within, bound = gap.largest <= FLOAT32_GAP, f"the largest gap may be {FLOAT32_GAP:g}"
    else:  # on the host, since a GPU that holds the model may not hold twice as much
        exact = _plain_scores(source.load(torch.float32, torch.device("cpu")), sequences, compared)
        gap, own = Gap.between(ours, exact), Gap.between(theirs, exact)
        rows = {f"Headrace in {name}": gap, f"transformers in {name}": own}
        within = gap.mean <= HALF_ERROR_RATIO * own.mean
        bound = (
            f"the mean gap may be {HALF_ERROR_RATIO:g} times transformers' own, so {HALF_ERROR_RATIO * own.mean:.2e}"
        )

    print(f"{source.name} on {device}: logprobs at {len(ours.best)} positions of {len(sequences)} sequences")
    print(f"{'Against transformers in float32':<32}{'mean gap':>10}{'largest':>10}{'same top token':>16}")
    for label, row in rows.items():
        print(f"{label:<32}{row.mean:>10.2e}{row.largest:>10.2e}{row.same_best:>16.1%}")
    print(f"{'Within' if within else 'Outside'} bounds: {bound}.")
    return within


def _engine_scores(engine: Engine, prompts: dict[str, Any], compared: list[int]) -> tuple[list[list[int]], Scores]:
    """One batch, through prefill and cached decoding. Also returns each prompt's ids, with those generated after it."""
    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    scoring = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1, "token_ids_logprob": compared}
    sequences: list[list[int]] = []
    logprobs: list[list[float]] = []
    best: list[int] = []
    for reply in engine.generate(**prompts, sampling_params=sampling, **scoring):
        own, tops, others = (
            reply["meta_info"][f"input_{kind}"] + reply["meta_info"][f"output_{kind}"]
            for kind in ("token_logprobs", "top_logprobs", "token_ids_logprobs")
        )
        sequences.append([entry[1] for entry in own])
        logprobs += ([entry[0] for entry in (first, *rest)] for first, rest in zip(own[1:], others[1:], strict=True))
        best += (top[0][1] for top in tops[1:])
    return sequences, Scores(torch.tensor(logprobs), torch.tensor(best))


@torch.no_grad()
def _plain_scores(model: Any, sequences: list[list[int]], compared: list[int]) -> Scores:
    logprobs, best = [], []
    for sequence in sequences:
        ids = torch.tensor(sequence)
        logits = model(input_ids=ids[None, :-1].to(model.device), use_cache=False).logits[0]
        whole = logits.float().log_softmax(-1).cpu()
        logprobs.append(torch.cat([whole.gather(1, ids[1:, None]), whole[:, compared]], dim=1))
        best.append(whole.argmax(-1))
    return Scores(torch.cat(logprobs), torch.cat(best))
