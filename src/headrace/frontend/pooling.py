"""Requests for one vector for each input, and what becomes of the vectors. HTTP and `Engine` share them."""

import uuid
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from headrace.contract.errors import RequestError
from headrace.contract.pooling import Pooling
from headrace.frontend.completion import Completion
from headrace.frontend.fields import MAX_SEQUENCES, Fields, Many, Priority, SamplingFields, TokenIds
from headrace.frontend.frame import Frame, Framed
from headrace.frontend.frontend import Frontend
from headrace.frontend.request import GenerationRequest, Job
from headrace.frontend.tokenizer import Tokenizer

NO_SAMPLING = SamplingFields.model_construct(max_new_tokens=0)

Input = str | list[int] | tuple[str, str]
Inputs = str | TokenIds | Many[str] | Many[TokenIds]
Vector = NDArray[np.float32]


def is_batch(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and not isinstance(given[0], int)


def listed(given: Any) -> list[Any]:
    return given if is_batch(given) else [given]


class PoolingFields(Fields):
    unsupported = frozenset({"lora_path", "image_data", "audio_data", "video_data", "input_embeds"})

    model: str | None = None
    rid: str | Many[str] = Field(default_factory=lambda: uuid.uuid4().hex)
    truncate: bool = False
    dimensions: Annotated[int, Field(ge=1)] | None = None
    cache_salt: str = ""
    priority: Priority = 0

    def jobs(self, frontend: Frontend, name: str, inputs: Sequence[Input], bounded: bool = True) -> list[Job]:
        """`name` is what the caller calls the inputs."""
        pooling = pooling_of(frontend)
        self._check_dimensions(frontend, pooling)
        if bounded and len(inputs) > MAX_SEQUENCES:
            raise RequestError(f"{name} has {len(inputs)} entries, and one call may have {MAX_SEQUENCES}.")
        common: dict[str, Any] = {"cache_partition": (self.cache_salt,), "priority": self.priority}
        encoded = self._encode(frontend, pooling, name, inputs)
        if pooling.classifies and pooling.mode == "lasttoken":
            encoded = (Framed(_unpadded(ids, frontend.text.config.get("pad_token_id"))) for ids, _ in encoded)
        return [
            frontend.validator.pooling_job(GenerationRequest(ids, NO_SAMPLING, name, rid=rid, **common), ids, second)
            for rid, (ids, second) in zip(self.rids(len(inputs)), encoded, strict=True)
        ]

    def rids(self, inputs: int) -> list[str]:
        rids = self.rid
        if isinstance(rids, str):
            rids = [f"{rids}_{index}" for index in range(inputs)] if inputs > 1 else [rids]
        if len(rids) != inputs:
            raise RequestError(f"rid has {len(rids)} entries for {inputs} inputs.")
        return rids

    def vectors(self, frontend: Frontend, completions: Sequence[Completion]) -> Vector:
        """[inputs, width]"""
        if not all(each.pooled for each in completions):
            raise RequestError("The request was aborted.", 503)
        vectors = np.frombuffer(b"".join(each.pooled for each in completions), np.float32).reshape(len(completions), -1)
        if not np.isfinite(vectors).all():
            raise RequestError("The model's output is not finite. Try --dtype bfloat16 or float32.", 500)
        vectors = vectors[:, : self.dimensions]
        if pooling_of(frontend).normalizes or self.dimensions:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors

    def _encode(self, frontend: Frontend, pooling: Pooling, name: str, inputs: Sequence[Any]) -> Iterator[Framed]:
        """Lazily, so that the first input that is too long ends the work."""
        cut = self.truncate or frontend.flags.allow_auto_truncate
        limit = frontend.engine.context_length if cut else None
        if isinstance(inputs[0], list):  # the last id is what pooling reads, or a closing special token
            yield from (Framed(each[:-1][: limit and limit - 1] + each[-1:]) for each in inputs)
            return
        tokenizer = frontend.text.tokenizer(name)
        if isinstance(inputs[0], str):
            texts, frame = [pooling.prefix + each for each in inputs], _frame(tokenizer, pooling, 1)
            texts = [each.lower() for each in texts] if pooling.lower_case else texts
            for each in tokenizer.encode_each(texts, cut):
                yield frame.around((each[:-1] if each[-1:] == [pooling.reward_token_id] else each,), limit)
            return
        frame = _frame(tokenizer, pooling, 2)
        for query, pairs in groupby(inputs, key=itemgetter(0)):
            [first] = tokenizer.encode_each([query], cut)
            for second in tokenizer.encode_each([document for _, document in pairs], cut):
                yield frame.around((first, second), limit)

    def _check_dimensions(self, frontend: Frontend, pooling: Pooling) -> None:
        if self.dimensions is None:
            return
        config = frontend.text.config
        width = pooling.dense[-1].out_features if pooling.dense else frontend.engine.hidden_size
        sizes = config.get("matryoshka_dimensions")
        if pooling.classifies or not (sizes or config.get("is_matryoshka")):
            raise RequestError(
                "dimensions needs an embedding model that was trained for it. If this one was, say so with "
                """--json-model-override-args '{"is_matryoshka": true}'."""
            )
        if self.dimensions > width or (sizes and self.dimensions not in sizes):
            raise RequestError(f"dimensions is {self.dimensions}, but the model allows {sizes or f'up to {width}'}.")


class EncodeBody(PoolingFields):
    """/encode and /classify"""

    text: str | Many[str] | None = None
    input_ids: TokenIds | Many[TokenIds] | None = None

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.text is None) == (self.input_ids is None) or self.text == []:
            raise ValueError("give either text or input_ids, with at least one entry")
        return self

    @property
    def given(self) -> Any:
        return self.input_ids if self.text is None else self.text

    def own_jobs(self, frontend: Frontend, bounded: bool = True) -> list[Job]:
        return self.jobs(frontend, "input_ids" if self.text is None else "text", listed(self.given), bounded)

    def reply(self, frontend: Frontend, completions: Sequence[Completion]) -> Any:
        replies = native_replies(self.vectors(frontend, completions).tolist(), completions)
        return replies if is_batch(self.given) else replies[0]


class PairsBody(PoolingFields):
    """For a cross-encoder."""

    def pair_jobs(self, frontend: Frontend, pairs: Sequence[tuple[str, str]], bounded: bool = True) -> list[Job]:
        if not frontend.text.pooling or frontend.text.pooling.labels != 1:
            raise RequestError(
                "This needs a cross-encoder: a classifier with one score. /v1/rerank also takes a model that answers "
                "yes or no."
            )
        if (kind := rerank_activation(frontend.text.config)) not in ("Identity", "Sigmoid"):
            raise RequestError(f"The config names the activation {kind}. Identity and Sigmoid are supported.")
        return self.jobs(frontend, "query with a document", pairs, bounded)

    def scores(self, frontend: Frontend, completions: Sequence[Completion]) -> list[float]:
        logits, kind = self.vectors(frontend, completions)[:, 0], rerank_activation(frontend.text.config)
        scores: list[float] = (sigmoid(logits) if kind == "Sigmoid" else logits).tolist()
        return scores


def _frame(tokenizer: Tokenizer, pooling: Pooling, texts: int) -> Frame:
    if pooling.reward_token_id is not None:  # the chat template has written the others
        return Frame([*([] for _ in range(texts)), [pooling.reward_token_id]], typed=False)
    frame = tokenizer.frame(texts)
    if pooling.eos_token:
        if (eos := tokenizer.token_id(pooling.eos_token)) is None:
            raise RequestError(f"add_eos_token is set, but the tokenizer has no {pooling.eos_token}.", 500)
        frame = frame.closed_by(eos)
    return frame._replace(typed=frame.typed and pooling.has_types)


def rerank_activation(config: dict[str, Any]) -> str:
    """As sentence-transformers writes it, today or before."""
    named = (config.get("sentence_transformers") or {}).get("activation_fn")
    return str(named or config.get("sbert_ce_default_activation_function") or "Identity").rpartition(".")[2]


def _unpadded(token_ids: list[int], padding_id: int | None) -> list[int]:
    """transformers reads the last token that is not padding, and many models pad with their EOS."""
    end = len(token_ids)
    while end > 1 and token_ids[end - 1] == padding_id:
        end -= 1
    return token_ids[:end]


def pooling_of(frontend: Frontend) -> Pooling:
    if frontend.text.pooling is None:
        raise RequestError("This model generates text. To use it for embeddings, launch it with --is-embedding.")
    return frontend.text.pooling


def meta_info(completion: Completion) -> dict[str, Any]:
    return {"id": completion.rid, "prompt_tokens": len(completion.prompt)}


def native_replies(values: Sequence[Any], completions: Sequence[Completion]) -> list[dict[str, Any]]:
    return [{"embedding": value, "meta_info": meta_info(each)} for value, each in zip(values, completions, strict=True)]


def sigmoid(logits: Vector) -> Vector:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: Vector) -> Vector:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
