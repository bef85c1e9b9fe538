"""For each route that takes a body: the least that it serves, and one that uses most of what it has."""

import json

HELLO = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"anyOf": [{"enum": ["x", 1]}, {"type": "null"}]}},
    "required": ["a"],
    "$defs": {"a": {"type": "integer"}},
}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
SAMPLING = {
    "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1, "frequency_penalty": 1,
    "logit_bias": {"1": 2}, "stop": ["x"], "stop_regex": "y+", "stop_token_ids": [3],
}  # fmt: skip
BUDGET = {"custom_logit_processor": "thinking_budget", "custom_params": {"thinking_budget": 1}}
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": [1, 2], "token_ids_logprob": [1]}

LEAST = {
    "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 2}},
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [1]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/abort_request": {},
    "/encode": {"text": "a"},
    "/v1/embeddings": {"input": "a"},
    "/v1/classify": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
}
POOLING = frozenset({"/encode", "/classify", "/v1/embeddings", "/v1/classify", "/v1/rerank"})

FULL = {
    "/generate": {
        "input_ids": [[1, 2], [3]],
        "sampling_params": [
            SAMPLING | {"max_new_tokens": 2, "min_new_tokens": 1, "sampling_seed": 1, "stream_interval": 1},
            {"max_new_tokens": 2, "json_schema": json.dumps(SCHEMA), "n": 1},
        ],
        **SCORED,
        "stream": True, "rid": ["a", "b"], "cache_salt": "s", "return_hidden_states": "last", "routed_dp_rank": 0,
    },
    "/v1/completions": {
        "prompt": ["a", "b"], "max_tokens": 2, "echo": True, "logprobs": 1, "n": 2, "seed": 1, "model": "m",
        "stream": True, "stream_options": {"continuous_usage_stats": True}, "rid": "r", **BUDGET,
        "response_format": {
            "type": "structural_tag",
            "structures": [{"begin": "<a>", "schema": {"type": "null"}, "end": "</a>"}],
            "triggers": ["<a"],
        },
    },
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "name": "n", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": None, "reasoning": "r",
             "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}]},
            {"role": "tool", "tool_call_id": "1", "content": "b"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "max_tokens": 2, "logprobs": True, "top_logprobs": 1, "reasoning_effort": "low", "suffix": None,
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "encrypted_content": "headrace:YQ==", "summary": [{"text": "s"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "b"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}],
        "tool_choice": "auto", "instructions": "i", "max_output_tokens": 2, "metadata": {"k": "v"}, "top_k": 5,
        "text": {"format": {"type": "json_schema", "schema": {"type": "null"}}}, "stream": True,
    },
    "/v1/messages": {
        "messages": [
            *HELLO,
            {"role": "assistant", "content": [
                {"type": "thinking", "signature": "headrace:YQ=="},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "b"}]},
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}, "input_examples": [{"a": 1}]}],
        "system": "s", "max_tokens": 2, "stop_sequences": ["x"], "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    },
    "/v1/score": {"query": [1], "items": [[2]], "label_token_ids": [1, 2], "apply_softmax": True, "temperature": 2},
    "/tokenize": {"prompt": ["a"], "add_special_tokens": False},
    "/detokenize": {"tokens": [[1]], "skip_special_tokens": False},
    "/encode": {"input_ids": [[1, 2]], "rid": ["a"], "truncate": True},
    "/v1/embeddings": {"input": [{"text": "a"}], "encoding_format": "base64", "dimensions": None},
    "/v1/rerank": {"query": "a", "documents": ["b", "c"], "top_n": 1, "truncate": True},
}  # fmt: skip
