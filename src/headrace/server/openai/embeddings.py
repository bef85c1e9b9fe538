"""The routes of pooling models: /v1/embeddings, /v1/classify, /v1/rerank, /encode and /classify."""

import base64
import time
import uuid
from types import MappingProxyType
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field

from headrace.errors import RequestError
from headrace.frontend import AsyncEngine
from headrace.frontend.limits import MAX_SEQUENCES
from headrace.frontend.output_processor import RequestState
from headrace.frontend.pooling.embed import (
    EncodeRequest,
    Inputs,
    PairsRequest,
    PoolingFields,
    listed,
    meta_info,
    pooling_of,
    sigmoid,
    softmax,
)
from headrace.frontend.pooling.inputs import Item
from headrace.frontend.pooling.llm_rerank import llm_rerank_requests, llm_rerank_scores
from headrace.frontend.protocol.fields import Batch, Count, Many, or_string
from headrace.frontend.request import ChildRequest
from headrace.server.request_body import json_route
from headrace.server.streaming import GenerationResponse, ResponseBuilder

LANGCHAIN_HINT = " LangChain sends OpenAI's token ids unless it has check_embedding_ctx_length=False."

Documents = Annotated[Many[str], Field(min_length=1, max_length=MAX_SEQUENCES)]

router = APIRouter()


class ListRequest(PoolingFields):
    input: Inputs | Batch[Item]

    def envelope(self, frontend: AsyncEngine, completions: list[RequestState], data: list[Any]) -> dict[str, Any]:
        tokens = sum(len(each.prompt) for each in completions)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self.model or frontend.model_name, "data": data, "usage": usage}


class EmbeddingRequest(ListRequest):
    accepts_only = MappingProxyType({"embed_dtype": ("float32",), "endianness": ("native", "little")})

    encoding_format: Literal["float", "base64"] = "float"

    def child_requests(self, frontend: AsyncEngine) -> list[ChildRequest]:
        try:
            return self.pooling_requests(frontend, "input", listed(self.input))
        except RequestError as error:
            raise RequestError(f"{error}{LANGCHAIN_HINT if 'vocabulary' in str(error) else ''}", error.status) from None

    def reply(self, frontend: AsyncEngine, completions: list[RequestState]) -> dict[str, Any]:
        vectors = self.vectors(frontend, completions).astype("<f4")
        as_text = self.encoding_format == "base64"
        values = [base64.b64encode(each.tobytes()).decode() for each in vectors] if as_text else vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(values)]
        return self.envelope(frontend, completions, data)


class ClassifyRequest(ListRequest):
    def child_requests(self, frontend: AsyncEngine) -> list[ChildRequest]:
        if not pooling_of(frontend).classifies:
            raise RequestError("This model has no head that classifies. Use /v1/embeddings.")
        return self.pooling_requests(frontend, "input", listed(self.input))

    def reply(self, frontend: AsyncEngine, completions: list[RequestState]) -> dict[str, Any]:
        logits, config = self.vectors(frontend, completions), frontend.bundle.config
        independent = logits.shape[1] == 1 or config.get("problem_type") == "multi_label_classification"
        names, rows = config.get("id2label") or {}, sigmoid(logits) if independent else softmax(logits)
        if self.use_activation is False:
            rows = logits
        data = [
            {"index": index, "label": names.get(str(best), f"LABEL_{best}"), "probs": row, "num_classes": len(row)}
            for index, (best, row) in enumerate(zip(logits.argmax(1).tolist(), rows.tolist(), strict=True))
        ]
        stamp = {"id": f"classify-{uuid.uuid4().hex}", "created": int(time.time())}
        return stamp | self.envelope(frontend, completions, data)


class RerankRequest(PairsRequest):
    query: str
    instruct: str | None = Field(None, validation_alias=AliasChoices("instruct", "instruction"))
    documents: Annotated[Documents, or_string(Documents, lambda document: [document])]
    top_n: Count = 0  # all
    return_documents: bool = True

    def child_requests(self, frontend: AsyncEngine) -> list[ChildRequest]:
        if not frontend.bundle.pooling:
            return llm_rerank_requests(frontend, self, self.query, self.documents, self.instruct)
        if self.instruct:
            raise RequestError("instruct is for a model that answers yes or no, launched without --is-embedding.")
        return self.pair_requests(frontend, [(self.query, document) for document in self.documents])

    def reply(self, frontend: AsyncEngine, completions: list[RequestState]) -> list[dict[str, Any]]:
        scores = self.scores(frontend, completions) if frontend.bundle.pooling else llm_rerank_scores(completions)
        ranked = sorted(enumerate(scores), key=lambda entry: -entry[1])[: self.top_n or None]
        return [
            {"score": score, "index": index, "meta_info": meta_info(completions[index])}
            | ({"document": self.documents[index]} if self.return_documents else {})
            for index, score in ranked
        ]


Body = EncodeRequest | EmbeddingRequest | ClassifyRequest | RerankRequest
ROUTES: list[tuple[str, type[Body], list[str]]] = [
    ("/encode", EncodeRequest, ["POST", "PUT"]),
    ("/classify", EncodeRequest, ["POST", "PUT"]),
    ("/v1/embeddings", EmbeddingRequest, ["POST"]),
    ("/v1/classify", ClassifyRequest, ["POST"]),
    ("/v1/rerank", RerankRequest, ["POST", "PUT"]),
]


class PoolingResponseBuilder(ResponseBuilder):
    def __init__(self, body: Body, frontend: AsyncEngine) -> None:
        self._body = body
        self._frontend = frontend

    def whole(self, completions: list[RequestState]) -> Any:
        return self._body.reply(self._frontend, completions)


def pool(frontend: AsyncEngine, body: Body) -> Response:
    return GenerationResponse(frontend, body.child_requests(frontend), PoolingResponseBuilder(body, frontend))


for _path, _kind, _methods in ROUTES:
    for _method in _methods:
        router.add_api_route(_path, json_route(_kind)(pool), methods=[_method])
