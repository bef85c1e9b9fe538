"""Server-side request defaults: --preferred-sampling-params and --default-chat-template-kwargs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.config.server_args import Flags
from headrace.errors import RequestError, StartupError
from headrace.frontend.protocol.fields import CONSTRAINTS, SamplingFields, parse
from headrace.frontend.request import GenerationRequest
from headrace.frontend.sampling_params import check_sampling
from headrace.frontend.stops import compile_stop_regex
from headrace.frontend.tokenizer_bundle import TokenizerBundle

# These change the shape of a reply, or make sense only beside another field of the request.
NEVER_PREFERRED = frozenset({"n", "custom_params", *CONSTRAINTS})


def preferred_sampling(flags: Flags) -> dict[str, Any]:
    fields = parse(SamplingFields, flags.preferred_sampling_params)
    return {name: getattr(fields, name) for name in fields.model_fields_set}


def with_defaults(request: GenerationRequest, preferred: Mapping[str, Any]) -> GenerationRequest:
    """What the request says comes first, then what is `preferred`, then the defaults of its route.

    The stops of a chat's template are added to whichever those are.
    """
    if not request.takes_preferred:
        return request
    own = request.sampling.model_fields_set
    defaults = {name: value for name, value in preferred.items() if name not in own}
    fields = request.sampling.model_copy(update=defaults) if defaults else request.sampling
    if fields.max_new_tokens is not None and fields.min_new_tokens > fields.max_new_tokens:
        if "min_new_tokens" in own:
            raise RequestError(
                f"min_new_tokens, or min_tokens, is {fields.min_new_tokens}, but only {fields.max_new_tokens} may be "
                "generated."
            )
        fields.min_new_tokens = fields.max_new_tokens  # the server's default minimum gives way
    if request.chat:
        fields = request.chat.update_sampling(fields)
    return request if fields is request.sampling else replace(request, sampling=fields)


def check_defaults(flags: Flags, bundle: TokenizerBundle) -> None:
    """Runs at startup, since a bad default would fail every request."""
    checks = {"preferred_sampling_params": _check_sampling, "default_chat_template_kwargs": _check_template}
    for name, check in checks.items():
        try:
            if given := getattr(flags, name):
                check(given, bundle)
        except RequestError as error:
            raise StartupError(f"--{name.replace('_', '-')} cannot be used. {error}") from None


def _check_sampling(given: Mapping[str, Any], bundle: TokenizerBundle) -> None:
    bundle.check_generates()
    fields = parse(SamplingFields, given)
    if refused := NEVER_PREFERRED & fields.model_fields_set:
        raise RequestError(f"Only a request can set {min(refused)}.")
    check_sampling(fields, bundle)
    if any(fields.bad_words) or fields.max_thinking_tokens is not None:
        bundle.tokenizer("bad_words" if any(fields.bad_words) else "max_thinking_tokens")
    for source in filter(None, fields.stop_regex):
        compile_stop_regex(source)
    if given.get("max_new_tokens") is not None and fields.min_new_tokens > (fields.max_new_tokens or 0):
        raise RequestError(f"min_new_tokens is {fields.min_new_tokens}, above max_new_tokens.")


def _check_template(_: Mapping[str, Any], bundle: TokenizerBundle) -> None:
    if bundle.templated is None:
        raise RequestError("This model has no chat template.")
    bundle.templated.try_defaults()
