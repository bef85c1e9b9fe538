"""What becomes of each field of other servers' requests: a body has it, refuses it, or leaves it out for a reason."""

from pydantic import AliasChoices

from headrace.server import agents
from headrace.server.openai import chat, completions, embeddings
from headrace.server.request_body import body_of
from headrace.server.sglang import control, generate, management

BODIES = {
    route.path: body_of(route.endpoint)
    for module in (control, agents, chat, completions, management, generate, embeddings)
    for route in module.router.routes
}

REASONS = {
    "It only labels the request.": "user safety_identifier metadata custom_labels conversation_id session_id",
    "It is for tracing.": "external_trace_header received_time",
    "It only changes the speed or the price.": (
        "prediction service_tier prompt_cache_key prompt_cache_options prompt_cache_retention kv_hints"
    ),
    "It helps to route a request, which has arrived.": (
        "routing_key disagg_prefill_dp_rank bootstrap_pair_key decode_tp_size mm_routing_labels http_worker_ipc"
    ),
    "Media are told apart by their content.": "mm_hashes mm_content_hashes modalities",
    "The reply is the same, and no route reads stored ones.": "store",
    "It is a hint that only OpenAI's own models were trained on.": "verbosity",
    "It pads events to hide their length.": "include_obfuscation",
    "It qualifies a field that is refused.": (
        "sampling_logprobs_mode return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64 "
        "embed_override_token_id"
    ),
}
HARMLESS = {name: reason for reason, names in REASONS.items() for name in names.split()}


def refused(kind):
    return kind.unsupported | kind.accepts_only.keys()


def honoured(kind):
    names = set()
    for name, field in kind.model_fields.items():
        alias = field.validation_alias or name
        names.update(alias.choices if isinstance(alias, AliasChoices) else [alias])
    return names


def ignored(kind, names):
    """Those of `names` that a body of that `kind` would pass over for no known reason."""
    return set(names) - honoured(kind) - refused(kind) - HARMLESS.keys()
