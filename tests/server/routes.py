"""One request in the words of each generation route, so that a test can cover all three."""

import pytest

every_route = pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/v1/chat/completions"])


def body_for(path, prompt="a", max_tokens=64, seed=None, **sampling):
    """A prompt of ids is used as it is. One of text goes through the chat template where there is one."""
    if path == "/generate":
        field = "text" if isinstance(prompt, str) else "input_ids"
        return {field: prompt, "sampling_params": {"max_new_tokens": max_tokens, "sampling_seed": seed, **sampling}}
    if path == "/v1/responses":
        return {"input": prompt, "max_output_tokens": max_tokens, "seed": seed, **sampling}
    common = {"max_tokens": max_tokens, "seed": seed, **sampling}
    if path == "/v1/completions":
        return {"prompt": prompt, **common}
    return (
        {"messages": [{"role": "user", "content": prompt}], **common}
        if isinstance(prompt, str)
        else {"input_ids": prompt, **common}
    )


def whole(server, path, **request):
    """The text, why it ended, and how many tokens it has."""
    reply = server.ask(path, **body_for(path, **request))
    if path == "/generate":
        return reply["text"], reply["meta_info"]["finish_reason"]["type"], reply["meta_info"]["completion_tokens"]
    [choice] = reply["choices"]
    text = choice["text"] if "text" in choice else choice["message"]["content"]
    return text, choice["finish_reason"], reply["usage"]["completion_tokens"]


def streamed(server, path, **request):
    """As `whole`, joined from a stream that is checked on the way."""
    if path == "/generate":
        events = server.events(path, **body_for(path, **request))
        assert all(events[-1]["text"].startswith(event["text"]) for event in events)
        meta = events[-1]["meta_info"]
        return events[-1]["text"], meta["finish_reason"]["type"], meta["completion_tokens"]
    *events, usage = server.events(path, **body_for(path, **request), stream_options={"include_usage": True})
    choices = [event["choices"][0] for event in events]
    assert usage["choices"] == [] and all(choice["finish_reason"] is None for choice in choices[:-1])
    text = "".join(choice["text"] if "text" in choice else choice["delta"]["content"] or "" for choice in choices)
    return text, choices[-1]["finish_reason"], usage["usage"]["completion_tokens"]


bidirectional = pytest.mark.parametrize("ask", [whole, streamed])
