"""The cases of `headrace check`: the inputs for the engine and for transformers, for generation and for pooling."""

import random
from abc import ABC, abstractmethod
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from headrace.config.pooling import Pooling
from headrace.config.server_args import Flags
from headrace.frontend.pooling.embed import rerank_activation
from headrace.frontend.tokenizer.convert import with_tokenizer_json
from headrace.launch.engine import Engine
from headrace.models import Checkpoint
from headrace.models.transformers_backend import HFModelBuilder

POOLED_INPUTS = 64  # enough for a steady mean, though each may give only one number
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
    values: Tensor  # [positions, 1 + compared ids] logprobs, or [inputs, width]
    best: Tensor | None = None  # [positions], token ids


class CheckCase(ABC):
    """The engine runs first, and fixes the inputs. With no `tokenizer_folder`, they are random ids."""

    subject: str  # what was compared

    def __init__(self, flags: Flags, folder: Path, tokenizer_folder: Path | None, config: dict[str, Any]) -> None:
        self.source = HFModelBuilder(flags, folder)
        self._flags = flags
        self._folder = folder
        self._tokenizer_folder = tokenizer_folder
        self._config = config
        self._vocabulary = range(config["vocab_size"])
        self._rng = random.Random(flags.random_seed or 0)

    @abstractmethod
    def skeleton(self) -> Any:
        """transformers' model, on the meta device."""

    @abstractmethod
    def engine_scores(self, engine: Engine) -> Scores: ...

    @abstractmethod
    def reference_scores(self, dtype: torch.dtype, device: torch.device) -> Scores: ...


class GenerationCheckCase(CheckCase):
    """One batch, through prefill and cached decoding. Every position of every sequence is scored, but the last."""

    def skeleton(self) -> Any:
        return self.source.make_up(torch.float32, torch.device("meta"))

    def engine_scores(self, engine: Engine) -> Scores:
        self._compared = self._rng.sample(self._vocabulary, min(COMPARED_IDS, len(self._vocabulary)))
        prompts: dict[str, Any] = {"prompt": list(PROMPTS)}
        if not self._tokenizer_folder:
            max_length = max(1, engine.tokenizer_manager.context_len - NEW_TOKENS - 1)
            lengths = (min(length, max_length) for length in RANDOM_LENGTHS)
            prompts = {"input_ids": [self._rng.choices(self._vocabulary, k=length) for length in lengths]}
        sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        scoring: dict[str, Any] = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
        self._sequences: list[list[int]] = []
        logprobs: list[list[float]] = []
        best: list[int] = []
        for reply in engine.generate(**prompts, sampling_params=sampling, token_ids_logprob=self._compared, **scoring):
            own, tops, others = (
                reply["meta_info"][f"input_{kind}"] + reply["meta_info"][f"output_{kind}"]
                for kind in ("token_logprobs", "top_logprobs", "token_ids_logprobs")
            )
            self._sequences.append([entry[1] for entry in own])
            logprobs += ([each[0] for each in (first, *rest)] for first, rest in zip(own[1:], others[1:], strict=True))
            best += (top[0][1] for top in tops[1:])
        self.subject = f"logprobs at {len(best)} positions of {len(self._sequences)} sequences"
        return Scores(torch.tensor(logprobs), torch.tensor(best))

    @torch.no_grad()
    def reference_scores(self, dtype: torch.dtype, device: torch.device) -> Scores:
        return self.score_with(self.source.load(dtype, device))

    def score_with(self, model: Any) -> Scores:
        inputs = (torch.tensor([sequence[:-1]], device=model.device) for sequence in self._sequences)
        logits = torch.cat([model(input_ids=each, use_cache=False).logits[0] for each in inputs])
        return self.scored(logits, [token_id for sequence in self._sequences for token_id in sequence[1:]])

    def scored(self, logits: Tensor, following: list[int]) -> Scores:
        whole = logits.float().log_softmax(-1).cpu()
        own = whole.gather(1, torch.tensor(following)[:, None])
        return Scores(torch.cat([own, whole[:, self._compared]], dim=1), whole.argmax(-1))


class PoolingCheckCase(CheckCase):
    """One packed batch, against each input alone. Both sides get the same ids, but each tokenises pairs for itself."""

    def __init__(
        self, flags: Flags, folder: Path, tokenizer_folder: Path | None, config: dict[str, Any], pooling: Pooling
    ) -> None:
        super().__init__(flags, folder, tokenizer_folder, config)
        self._pooling = pooling
        self._reranks = bool(tokenizer_folder) and pooling.labels == 1 and pooling.mode == "cls"
        name = "AutoModelForSequenceClassification" if pooling.classifies else "AutoModel"
        if name in (config.get("auto_map") or {}) and not flags.trust_remote_code:  # it may attend otherwise
            raise self.source.refusal("it has code of its own. Read that, and then pass --trust-remote-code")
        self._auto_class = getattr(self.source.transformers, name)
        self._options = {"trust_remote_code": flags.trust_remote_code, "attn_implementation": "eager"}

    def skeleton(self) -> Any:
        with self.source.refusing("it cannot be built"), torch.device("meta"):
            return self._auto_class.from_config(deepcopy(self.source.config), **self._options)

    def engine_scores(self, engine: Engine) -> Scores:
        limit, rng, words = engine.tokenizer_manager.context_len, self._rng, " ".join(PROMPTS).split()
        lengths = range(1, POOLED_INPUTS + 1)
        texts = [" ".join(rng.choices(words, k=length)) for length in lengths]
        pairs = [[rng.choice(PROMPTS), text] for text in texts]
        if self._tokenizer_folder:
            with self.source.refusing("its tokenizer cannot be loaded"):
                tokenizer = self.source.transformers.AutoTokenizer.from_pretrained(
                    with_tokenizer_json(self._tokenizer_folder), trust_remote_code=self._flags.trust_remote_code
                )
            options = {"truncation": True, "max_length": limit, "return_attention_mask": False}
            self._inputs = [
                tokenizer(*each, return_token_type_ids=self._pooling.has_types, **options)
                for each in (pairs if self._reranks else zip(texts))
            ]
        else:
            self._inputs = [{"input_ids": rng.choices(self._vocabulary, k=min(each, limit))} for each in lengths]
        if self._reranks:
            replies = engine.rerank(pairs, truncate=True)
        else:
            replies = engine.encode(input_ids=[each["input_ids"] for each in self._inputs])
        kind = "scores" if self._pooling.classifies else "embeddings"
        self.subject = f"{kind} of {len(replies)} {'pairs' if self._reranks else 'inputs'}"
        return Scores(torch.tensor([reply["embedding"] for reply in replies]).view(len(replies), -1))

    @torch.no_grad()
    def reference_scores(self, dtype: torch.dtype, device: torch.device) -> Scores:
        with self.source.refusing("it cannot be run"):
            config = deepcopy(self.source.config)
            model = self._auto_class.from_pretrained(self._folder, config=config, dtype=dtype, **self._options)
            model = model.to(device).eval()
            run = model.get_text_features if self._pooling.projection else model
            outputs = (
                run(**{name: torch.tensor([ids], device=device) for name, ids in each.items()}) for each in self._inputs
            )
            if self._pooling.projection:  # pooled already, so each is like an input of one token
                return Scores(self._embeddings([each.pooler_output for each in outputs]).cpu())
            if not self._pooling.classifies:
                return Scores(self._embeddings([each.last_hidden_state[0] for each in outputs]).cpu())
            logits = torch.cat([each.logits for each in outputs]).float().cpu()
        return Scores(logits.sigmoid() if self._reranks and rerank_activation(self._config) == "Sigmoid" else logits)

    def _embeddings(self, states: list[Tensor]) -> Tensor:
        """What sentence-transformers' modules make of each input's hidden states."""
        vectors = torch.stack([_pool(each.float(), self._pooling.mode) for each in states]).to(states[0].dtype)
        for module in self._pooling.dense:
            checkpoint = Checkpoint(self._folder / module.folder)
            tensors = {
                name: each.to(vectors) for name, each in checkpoint.read_whole(checkpoint.tensors, vectors.device)
            }
            activation = getattr(torch.nn, module.activation_function.rpartition(".")[2])()
            vectors = activation(functional.linear(vectors, tensors["linear.weight"], tensors.get("linear.bias")))
        return functional.normalize(vectors.float()) if self._pooling.normalizes else vectors.float()


def _pool(hidden: Tensor, mode: str) -> Tensor:
    weights = torch.arange(1.0, len(hidden) + 1, device=hidden.device)
    by_mode: dict[str, Tensor] = {
        "cls": hidden[0],
        "lasttoken": hidden[-1],
        "max": hidden.amax(0),
        "mean": hidden.mean(0),
        "mean_sqrt_len_tokens": hidden.sum(0) / len(hidden) ** 0.5,
        "weightedmean": weights @ hidden / weights.sum(),
    }
    return by_mode[mode]
