"""Reranking with a generative LLM: its template asks whether a document fits, and it answers yes or no."""

from collections.abc import Sequence

import numpy as np

from headrace.errors import RequestError
from headrace.frontend.async_engine import AsyncEngine
from headrace.frontend.chat.prompt import Chat
from headrace.frontend.output_processor import RequestState
from headrace.frontend.pooling.embed import PoolingFields, sigmoid
from headrace.frontend.protocol.chat import Conversation, Message
from headrace.frontend.request import ChildRequest

NAME = "query with a document"
ANSWERS = ("yes", "no")
PROBES = ("HEADRACE_QUERY", "HEADRACE_DOCUMENT")


def llm_rerank_requests(
    frontend: AsyncEngine, fields: PoolingFields, query: str, documents: Sequence[str], instruct: str | None
) -> list[ChildRequest]:
    chat, tokenizer, limit = frontend.bundle.chat(), frontend.bundle.tokenizer("query"), frontend.engine.context_length
    _check_template(chat, instruct)
    answers = [tokenizer.encode(each, add_special_tokens=False) for each in ANSWERS]
    if any(len(each) != 1 for each in answers):
        raise RequestError("Reranking by yes or no needs a tokenizer in which each is one token.")
    if fields.use_activation is False:
        raise RequestError("use_activation cannot be false for a model that answers yes or no.")
    size = frontend.input_processor.call_size()

    def encode(document: str) -> list[int]:
        prompt = tokenizer.encode(tokenizer.fit(_question(chat, (query, document), instruct), cut=False))
        if len(prompt) > limit:  # cutting it would lose the end of the question
            raise RequestError(f"This model's maximum context length is {limit} tokens, but {NAME} has {len(prompt)}.")
        size.inputs.spend(len(prompt))  # now, since each prompt repeats the query
        return prompt

    return fields.label_requests(frontend, NAME, list(map(encode, documents)), [each[0] for each in answers])


def llm_rerank_scores(completions: Sequence[RequestState]) -> list[float]:
    """The probability of yes, among the two answers."""
    taken = [completion.take().logprobs for completion in completions]
    if not all(taken):
        raise RequestError("The request was aborted.", 503)
    yes, no = np.array([each[0].chosen for each in taken]).T
    scores: list[float] = sigmoid(yes - no).tolist()
    return scores


def _question(chat: Chat, texts: tuple[str, str], instruct: str | None) -> str:
    messages = [Message.model_construct(role="user", content=text) for text in texts]
    return chat.render(Conversation(messages=messages, chat_template_kwargs={"instruct": instruct} if instruct else {}))


def _check_template(chat: Chat, instruct: str | None) -> None:
    try:
        question = _question(chat, PROBES, None)
    except RequestError:  # there is none, or it wants user and assistant to take turns
        question = ""
    if not all(part in question for part in (*PROBES, *(f'"{each}"' for each in ANSWERS))):
        raise RequestError(
            'Reranking needs a cross-encoder, or a --chat-template that asks for "yes" or "no" about two messages: '
            "the query and a document."
        )
    if instruct and instruct not in _question(chat, PROBES, instruct):
        raise RequestError("instruct would have no effect: the chat template does not write it.")
