"""Management routes: health, model and server info, /flush_cache, /abort_request, /tokenize and /detokenize."""

import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from headrace.contract.control import FlushCache
from headrace.errors import RequestError
from headrace.frontend import AsyncEngine, status
from headrace.frontend.limits import MAX_TOKENIZED, Allowance
from headrace.frontend.lora_registry import LoRAChoice
from headrace.frontend.protocol.control import body_for
from headrace.frontend.protocol.fields import Batch, Fields, Name, TokenIds, parse
from headrace.frontend.tokenizer.token_ids import check_token_ids
from headrace.server.errors import frontend_of, json_response
from headrace.server.openai.chat import TemplateFields
from headrace.server.openapi import query_of
from headrace.server.request_body import json_route

FLUSH_QUERY = body_for(FlushCache)

router = APIRouter()


class AbortRequest(Fields):
    rid: str = ""
    abort_all: bool = False


class TokenizeRequest(TemplateFields):
    unsupported = frozenset({"return_token_strs"})

    model: Name | None = None
    prompt: str | Batch[str] | None = None
    add_special_tokens: bool = True

    @property
    def adds_to_messages(self) -> bool:
        """As in SGLang, a template alone decides on special tokens unless both of these fields are given."""
        return self.add_special_tokens and {"add_special_tokens", "add_generation_prompt"} <= self.model_fields_set


class DetokenizeRequest(Fields):
    model: Name | None = None
    tokens: TokenIds | Batch[TokenIds]
    skip_special_tokens: bool = True


@router.get("/health")
@router.get("/health_generate")
async def health(request: Request) -> Response:
    await status.check_health(frontend_of(request))
    return Response()


@router.get("/ready")
async def ready() -> Response:
    return Response()  # until it is, `AuthMiddleware` answers 503


@router.get("/model_info")
@router.get("/get_model_info")
async def model_info(request: Request) -> Response:
    return json_response(status.model_info(frontend_of(request)))


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request) -> Response:
    return json_response(await status.server_info(frontend_of(request)))


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": _model_cards(frontend_of(request))})


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    cards = {card["id"]: card for card in _model_cards(frontend_of(request))}
    if name not in cards:
        raise RequestError(f"The model {name!r:.200} does not exist. This server has {', '.join(cards)}.", 404)
    return json_response(cards[name])


@router.get("/flush_cache", openapi_extra=query_of(FLUSH_QUERY))
@router.post("/flush_cache", openapi_extra=query_of(FLUSH_QUERY))
async def flush_cache(request: Request) -> Response:
    if not await frontend_of(request).control.run(parse(FLUSH_QUERY, dict(request.query_params)).call()):
        raise RequestError("The cache was not flushed, because requests are running. Pass ?timeout= to wait for them.")
    return PlainTextResponse("Cache flushed.\n")


@router.post("/abort_request")
@json_route(AbortRequest)
async def abort_request(frontend: AsyncEngine, body: AbortRequest) -> Response:
    frontend.abort(body.rid, body.abort_all)
    return Response()


@router.post("/tokenize")
@router.post("/v1/tokenize")
@json_route(TokenizeRequest)
def tokenize(frontend: AsyncEngine, body: TokenizeRequest) -> Response:
    frontend.adapters.resolve(LoRAChoice(model=body.model))
    return json_response(_tokenize(frontend, body))


@router.post("/detokenize")
@router.post("/v1/detokenize")
@json_route(DetokenizeRequest)
def detokenize(frontend: AsyncEngine, body: DetokenizeRequest) -> Response:
    frontend.adapters.resolve(LoRAChoice(model=body.model))
    return json_response(_detokenize(frontend, body))


def _model_cards(frontend: AsyncEngine) -> list[dict[str, Any]]:
    """The base model, and then its adapters."""
    base = {
        "id": frontend.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "headrace",
        "root": frontend.flags.model_path,
        "parent": None,
        "max_model_len": frontend.engine.context_length,
    }
    adapters = frontend.adapters.paths.items()
    return [base, *(base | {"id": name, "root": path, "parent": frontend.model_name} for name, path in adapters)]


def _tokenize(frontend: AsyncEngine, body: TokenizeRequest) -> dict[str, Any]:
    encode = partial(frontend.bundle.tokenizer("/tokenize").encode, add_special_tokens=body.add_special_tokens)
    limit = {"max_model_len": frontend.engine.context_length}
    match body.prompt, body.messages or None:
        case list(prompts), None:
            batch, allowance = [], Allowance(MAX_TOKENIZED, "tokens")
            for prompt in prompts:
                batch.append(encode(prompt))
                allowance.spend(len(batch[-1]))
            return {"tokens": batch, "count": [len(tokens) for tokens in batch], **limit}
        case str(prompt), None:
            tokens = encode(prompt)
        case None, list() if body.adds_to_messages:
            if body.attachments():
                raise RequestError("add_special_tokens is not supported for messages with images or audio.")
            tokens = encode(frontend.bundle.chat().render(body))
        case None, list():
            chat = frontend.bundle.chat()
            tokens = chat.encode(chat.render(body), body.attachments()).token_ids
        case _:
            raise RequestError("Give either prompt or messages, and not both.")
    return {"tokens": tokens, "count": len(tokens), **limit}


def _detokenize(frontend: AsyncEngine, body: DetokenizeRequest) -> dict[str, Any]:
    allowance = Allowance(MAX_TOKENIZED, "tokens")

    def decode(tokens: Any) -> str:
        allowance.spend(len(tokens))
        check_token_ids("tokens", tokens, frontend.engine.vocab_size)
        return frontend.bundle.tokenizer("/detokenize").decode(tokens, body.skip_special_tokens)

    is_batch = bool(body.tokens) and isinstance(body.tokens[0], list)
    return {"text": [decode(tokens) for tokens in body.tokens] if is_batch else decode(body.tokens)}
