"""Pooling requests (embedding, classification, cross-encoder scoring), shared by the routes and `Engine`."""

import uuid
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field, PositiveInt, model_validator

from headrace.config.pooling import Pooling
from headrace.errors import RequestError
from headrace.frontend.async_engine import AsyncEngine
from headrace.frontend.input_processor import refuse_truncation
from headrace.frontend.lora_registry import LoRAChoice
from headrace.frontend.multimodal.placeholders import spread_media
from headrace.frontend.output_processor import RequestState
from headrace.frontend.pooling.inputs import Input, InputEncoder, Marked
from headrace.frontend.protocol.fields import (
    INTERNAL_FIELDS,
    MEDIA_FIELDS,
    POSITION_FIELDS,
    TILING_FIELDS,
    Batch,
    Fields,
    Media,
    Name,
    Priority,
    SamplingFields,
    TokenIds,
    Truncation,
)
from headrace.frontend.request import ChildRequest, GenerationRequest, Logprobs

NO_SAMPLING = SamplingFields.model_construct(max_new_tokens=0)

Inputs = str | TokenIds | Batch[str] | Batch[TokenIds]
Vector = NDArray[np.float32]


def is_batch(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and not isinstance(given[0], int)


def listed(given: Any) -> list[Any]:
    return given if is_batch(given) else [given]


class PoolingFields(Fields):
    unsupported = MEDIA_FIELDS | TILING_FIELDS | {
        "input_embeds", "embed_overrides", "return_pooled_hidden_states",
        # vLLM's
        "messages", "chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message",
        "max_tokens_per_query", "max_tokens_per_doc",
    }  # fmt: skip
    accepts_only = MappingProxyType(
        {"add_special_tokens": (True,), "padding": ("do_not_pad",), "truncation_side": ("right",)}
    )

    model: Name | None = None
    lora_path: Name | Batch[Name | None] = ""
    rid: Name | Batch[Name] = Field(
        default_factory=lambda: uuid.uuid4().hex, validation_alias=AliasChoices("rid", "request_id")
    )
    truncate: bool = False
    truncate_prompt_tokens: Truncation | None = None
    dimensions: PositiveInt | None = None
    # Whether to normalise an embedding, or to make probabilities of scores. None leaves it to the model and the route.
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "normalize"))
    cache_salt: Name = ""
    extra_key: Name = ""
    priority: Priority = 0
    log_metrics: bool = True
    no_logs: bool = False

    def label_requests(
        self, frontend: AsyncEngine, name: str, prompts: Sequence[str | list[int]], labels: Sequence[int],
        temperature: float = 1.0, bounded: bool = True,
    ) -> list[ChildRequest]:  # fmt: skip
        """For a model that generates, to ask how likely some `labels` are after each prompt."""
        if self.truncate or self.dimensions:
            raise RequestError("truncate and dimensions are not for a model that generates.")
        sampling = SamplingFields(max_new_tokens=0, temperature=temperature, return_original_logprob=False)
        common: dict[str, Any] = self._common() | {"logprobs": Logprobs(token_ids=labels)}
        rows = zip(prompts, self._rids(len(prompts)), self._adapters(len(prompts)), strict=True)
        requests = [
            GenerationRequest(prompt=each, sampling=sampling, prompt_field=name, rid=rid, adapter=own, **common)
            for each, rid, own in rows
        ]
        children = frontend.input_processor.process_inputs(requests, bounded)
        refuse_truncation([child.prompt for child in children], self.truncate_prompt_tokens)
        return children

    def pooling_requests(
        self, frontend: AsyncEngine, name: str, inputs: Sequence[Input], bounded: bool = True
    ) -> list[ChildRequest]:
        """`name` is what the caller calls the inputs."""
        pooling = pooling_of(frontend)
        self._check_dimensions(frontend, pooling)
        size = frontend.input_processor.call_size()
        if bounded:
            size.check_sequences(len(inputs))
        common, encoded = self._common(), InputEncoder(frontend.bundle, pooling, name, self._limit(frontend))(inputs)
        children = []
        columns = (self._rids(len(inputs)), self._adapters(len(inputs)), encoded)
        for rid, adapter, (token_ids, num_type1_tokens, media) in zip(*columns, strict=True):
            request = GenerationRequest(
                prompt=token_ids,
                sampling=NO_SAMPLING,
                prompt_field=name,
                rid=rid,
                media=media,
                adapter=adapter,
                **common,
            )
            children.append(frontend.input_processor.process_pooling_input(request, token_ids, num_type1_tokens))
            if bounded:
                size.add(children[-1])
        return children

    def vectors(self, frontend: AsyncEngine, completions: Sequence[RequestState]) -> Vector:
        """[inputs, width]"""
        if not all(each.extras.embedding for each in completions):
            raise RequestError("The request was aborted.", 503)
        packed = b"".join(each.extras.embedding for each in completions)
        vectors = np.frombuffer(packed, np.float32).reshape(len(completions), -1)
        if not np.isfinite(vectors).all():
            raise RequestError("The model's output is not finite. Try --dtype bfloat16 or float32.", 500)
        pooling = pooling_of(frontend)
        vectors = vectors[:, : self.dimensions]
        normalizes = pooling.normalizes or self.dimensions is not None
        if self.use_activation is not None and not pooling.classifies:
            normalizes = self.use_activation
        if normalizes:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors

    def _common(self) -> dict[str, Any]:
        """What the requests of all inputs have."""
        common = {"cache_partition": (self.cache_salt, self.extra_key), "priority": self.priority}
        return common | {"measured": self.log_metrics, "logged": not self.no_logs}

    def _rids(self, inputs: int) -> list[str]:
        rids = self.rid
        if isinstance(rids, str):
            rids = [f"{rids}_{index}" for index in range(inputs)] if inputs > 1 else [rids]
        if len(rids) != inputs:
            raise RequestError(f"rid has {len(rids)} entries for {inputs} inputs.")
        return rids

    def _adapters(self, inputs: int) -> list[LoRAChoice]:
        names = self.lora_path if isinstance(self.lora_path, list) else [self.lora_path] * inputs
        if len(names) != inputs:
            raise RequestError(f"lora_path has {len(names)} entries for {inputs} inputs.")
        return [LoRAChoice(name, self.model) for name in names]

    def _limit(self, frontend: AsyncEngine) -> int | None:
        """The tokens that inputs are cut to, if they are."""
        context = frontend.engine.context_length
        if self.truncate_prompt_tokens is not None:
            return context if self.truncate_prompt_tokens == -1 else min(self.truncate_prompt_tokens, context)
        return context if self.truncate or frontend.flags.allow_auto_truncate else None

    def _check_dimensions(self, frontend: AsyncEngine, pooling: Pooling) -> None:
        if self.dimensions is None:
            return
        config = frontend.bundle.config
        width = pooling.dense[-1].out_features if pooling.dense else pooling.projection or frontend.engine.hidden_size
        if self.dimensions == width and not pooling.classifies:
            return
        sizes = config.get("matryoshka_dimensions")
        if pooling.classifies or not (sizes or config.get("is_matryoshka")):
            raise RequestError(
                "dimensions needs an embedding model that was trained for it. If this one was, say so with "
                """--json-model-override-args '{"is_matryoshka": true}'."""
            )
        if self.dimensions > width or (sizes and self.dimensions not in sizes):
            raise RequestError(f"dimensions is {self.dimensions}, but the model allows {sizes or f'up to {width}'}.")


class EncodeRequest(PoolingFields):
    """/encode and /classify"""

    unsupported = INTERNAL_FIELDS | {"is_cross_encoder_request", "return_prompt_token_ids", "embedding_max_tokens"}
    accepts_only = MappingProxyType({
        **POSITION_FIELDS,
        "encoding_format": ("float",),
        "embedding_truncate": ("NONE",),
        "embedding_add_special_tokens": (True,),
    })  # fmt: skip

    text: str | Batch[str] | None = None
    input_ids: TokenIds | Batch[TokenIds] | None = None
    image_data: Media = None
    audio_data: Media = None

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if self.text is None and self.input_ids is None and self.image_data is not None:
            self.text = [""] * len(self.image_data) if isinstance(self.image_data, list) else ""
        if (self.text is None) == (self.input_ids is None) or self.text == []:
            raise ValueError("give either text or input_ids, with at least one entry")
        return self

    @property
    def given(self) -> Any:
        return self.input_ids if self.text is None else self.text

    def child_requests(self, frontend: AsyncEngine, bounded: bool = True) -> list[ChildRequest]:
        inputs = listed(self.given)
        if self.image_data is not None or self.audio_data is not None:
            media = spread_media(self.image_data, self.audio_data, len(inputs) if is_batch(self.given) else None)
            if not all(each or own for each, own in zip(inputs, media, strict=True)):
                raise RequestError("An input has neither text nor an entry in image_data.")
            inputs = [Marked(each, own) if own else each for each, own in zip(inputs, media, strict=True)]
        return self.pooling_requests(frontend, "input_ids" if self.text is None else "text", inputs, bounded)

    def reply(self, frontend: AsyncEngine, completions: Sequence[RequestState]) -> Any:
        replies = native_replies(self.vectors(frontend, completions).tolist(), completions)
        return replies if is_batch(self.given) else replies[0]


class PairsRequest(PoolingFields):
    """For a cross-encoder."""

    def pair_requests(
        self, frontend: AsyncEngine, pairs: Sequence[tuple[str, str]], bounded: bool = True
    ) -> list[ChildRequest]:
        if not frontend.bundle.pooling or frontend.bundle.pooling.labels != 1:
            raise RequestError(
                "This needs a cross-encoder: a classifier with one score. /v1/rerank also takes a model that answers "
                "yes or no."
            )
        if (kind := rerank_activation(frontend.bundle.config)) not in ("Identity", "Sigmoid"):
            raise RequestError(f"The config names the activation {kind}. Identity and Sigmoid are supported.")
        return self.pooling_requests(frontend, "query with a document", pairs, bounded)

    def scores(self, frontend: AsyncEngine, completions: Sequence[RequestState]) -> list[float]:
        logits, kind = self.vectors(frontend, completions)[:, 0], rerank_activation(frontend.bundle.config)
        activates = kind == "Sigmoid" if self.use_activation is None else self.use_activation
        scores: list[float] = (sigmoid(logits) if activates else logits).tolist()
        return scores


def rerank_activation(config: dict[str, Any]) -> str:
    """As sentence-transformers writes it, today or before."""
    named = (config.get("sentence_transformers") or {}).get("activation_fn")
    return str(named or config.get("sbert_ce_default_activation_function") or "Identity").rpartition(".")[2]


def pooling_of(frontend: AsyncEngine) -> Pooling:
    if frontend.bundle.pooling is None:
        raise RequestError("This model generates text. To use it for embeddings, launch it with --is-embedding.")
    return frontend.bundle.pooling


def meta_info(completion: RequestState) -> dict[str, Any]:
    return {"id": completion.rid, "prompt_tokens": len(completion.prompt)}


def native_replies(values: Sequence[Any], completions: Sequence[RequestState]) -> list[dict[str, Any]]:
    return [{"embedding": value, "meta_info": meta_info(each)} for value, each in zip(values, completions, strict=True)]


def sigmoid(logits: Vector) -> Vector:
    return np.exp(-np.logaddexp(0, -logits))


def softmax(logits: Vector) -> Vector:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
