"""On /v1/responses and /v1/messages, no field of the SDKs' request types is ignored, at any depth."""

from typing import Literal, get_args, get_origin, get_type_hints

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types.responses import response_create_params
from pydantic import PlainValidator
from typing_extensions import is_typeddict

from headrace import RequestError
from headrace.frontend.protocol.fields import Fields, parse
from headrace.server.agents.anthropic_request import CountTokensRequest, MessagesRequest
from headrace.server.agents.request import SHARED_WITH_CHAT, AgentRequest, Tag
from headrace.server.agents.responses_request import ResponsesRequest
from tests.support.request_fields import ignored

HI = [{"role": "user", "content": "Hi"}]
LEAST = {ResponsesRequest: {"input": "Hi"}, MessagesRequest: {"messages": HI, "max_tokens": 1}}
REASONS = {
    "It only labels the request.": (
        "access_programs billing_policy user_profile_id workspace_id betas diagnostics comparison_response_id "
        "text.format.name text.format.description"
    ),
    "It only changes the speed, the price, the place or the time allowed.": (
        "cache_control prompt_cache_breakpoint prompt_cache_options.mode ttl storage_routing speed inference_geo "
        "server_timeout_minutes eager_input_streaming"
    ),
    "It is a record of a past reply, which adds nothing to its text.": (
        "input.id input.status phase annotations content.logprobs citations caller input.async input.name "
        "input.namespace summary.type input.content.type"
    ),
    "Another provider's reasoning cannot be read, and ours is checked by nothing.": "content.data block_binding",
    "The whole reasoning is sent in any case.": "reasoning.summary generate_summary",
    "Every tool is shown from the start.": "defer_loading",
    "A file says its format itself.": "media_type",
    "It qualifies what is refused.": "background_options max_tool_calls fallback_credit_token toolset_name keep.value",
}
HARMLESS = [f".{name}" for names in REASONS.values() for name in names.split()]


def their_kinds(annotation):
    if is_typeddict(annotation):
        return [annotation]
    return (
        [] if get_origin(annotation) is Literal else [each for arg in get_args(annotation) for each in their_kinds(arg)]
    )


def literals(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [each for arg in get_args(annotation) for each in literals(arg)]


def our_kinds(annotation, metadata=()):
    """Each with its tag, if it is a branch of a tagged union."""
    if hasattr(annotation, "__metadata__"):
        return our_kinds(get_args(annotation)[0], (*annotation.__metadata__, *metadata))
    if union := next((each for each in metadata if isinstance(each, PlainValidator)), None):
        return our_kinds(union.json_schema_input_type)
    if isinstance(annotation, type) and issubclass(annotation, Fields):
        return [(annotation, next((each for each in metadata if isinstance(each, Tag)), None))]
    return [each for arg in get_args(annotation) for each in our_kinds(arg)]


def passed_over(theirs, ours, tag, path):
    """A kind of object for which we have no branch is refused whole."""
    hints = get_type_hints(theirs)
    shared = SHARED_WITH_CHAT if issubclass(ours, AgentRequest) else ()
    found = {f"{path}.{name}" for name in ignored(ours, hints) - {*shared, tag and tag.key, tag and "type"}}
    for name, field in ours.model_fields.items():
        for their_part in their_kinds(hints.get(name)):
            for our_part, own_tag in our_kinds(field.annotation, field.metadata):
                if own_tag is None or own_tag.value in literals(get_type_hints(their_part).get(own_tag.key)):
                    found |= passed_over(their_part, our_part, own_tag, f"{path}.{name}")
    return found


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest),
        (message_create_params.MessageCreateParamsStreaming, MessagesRequest),
        (beta_create_params.MessageCreateParamsStreaming, MessagesRequest),
        (message_count_tokens_params.MessageCountTokensParams, CountTokensRequest),
    ],
)
def test_each_field_is_honoured_refused_or_harmless(theirs, ours):
    found = passed_over(theirs, ours, None, "")
    assert any(path.count(".") > 2 for path in found), "the walk must reach the parts of messages"
    assert {path for path in found if not path.endswith(tuple(HARMLESS))} == set()


@pytest.mark.parametrize("kind", LEAST)
def test_the_fields_of_chat_completions_are_handed_over(kind):
    fields = {"bad_words": ["no"], "skip_special_tokens": False, "routed_dp_rank": 1, "enable_thinking": True}
    chat = parse(kind, LEAST[kind] | fields | {"request_id": "mine"}).as_chat()
    assert {name: getattr(chat, name) for name in fields} == fields
    assert (chat.rid, chat.thinks) == ("mine", True)


@pytest.mark.parametrize(
    ("kind", "fields", "named"),
    [
        (ResponsesRequest, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (ResponsesRequest, {"image": {"context_compression": "enabled"}}, "image.context_compression"),
        (ResponsesRequest, {"include_reasoning": False}, "include_reasoning"),
        (ResponsesRequest, {"vllm_xargs": {"a": 1}}, "vllm_xargs"),
        (MessagesRequest, {"return_token_ids": True}, "return_token_ids"),
        (MessagesRequest, {"logprobs": True}, "logprobs"),
        (MessagesRequest, {"stop": ["a"], "stop_sequences": ["b"]}, "stop"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(kind, fields, named):
    with pytest.raises(RequestError, match=named):
        parse(kind, LEAST[kind] | fields).as_chat()


@pytest.mark.parametrize(
    ("context", "kept", "preserved"),
    [("auto", ["old", "new"], None), ("current_turn", ["new"], None), ("all_turns", ["old", "new"], True)],
)
def test_the_context_of_reasoning_says_whose_is_seen_again(context, kept, preserved):
    old, new = ({"type": "reasoning", "content": [{"text": text}]} for text in ("old", "new"))
    chat = parse(ResponsesRequest, {"input": [*HI, old, *HI, new], "reasoning": {"context": context}}).as_chat()
    assert [each.reasoning_content for each in chat.messages if each.reasoning_content] == kept
    assert (chat.template_variables().get("preserve_thinking"), chat.thinks) == (preserved, None)
