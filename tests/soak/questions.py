"""Seeded requests that mix the routes and features, and requests that must be refused."""

import json
from typing import Any, NamedTuple

from tests.server.routes import body_for
from tests.support.tiny import VOCAB

GENERATE, COMPLETE, CHAT = ROUTES = ("/generate", "/v1/completions", "/v1/chat/completions")
RESPOND, MESSAGE = AGENT_ROUTES = ("/v1/responses", "/v1/messages")
POOL = 384
ADAPTER = "tuned"
FEW_TOKENS = {"97": 6, "98": 5}  # the model then repeats itself, so some drafts are right and stop strings occur
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": ["x", "界"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
CALLING = {
    CHAT: {
        "tools": [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"],
        "tool_choice": "required",
    },
    RESPOND: {
        "tools": [{"type": "function", "name": name, "parameters": SCHEMA} for name in "fg"],
        "tool_choice": "required",
    },
    MESSAGE: {
        "tools": [{"name": name, "input_schema": SCHEMA} for name in "fg"],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    },
}
LOGPROBS = {
    GENERATE: [
        {"return_logprob": True, "top_logprobs_num": 2},
        {"return_logprob": True, "logprob_start_len": 1, "token_ids_logprob": [97]},
    ],
    COMPLETE: [{"logprobs": 2}, {"logprobs": 1, "echo": True}],
    CHAT: [{"logprobs": True, "top_logprobs": 2}],
    RESPOND: [{"include": ["message.output_text.logprobs"], "top_logprobs": 2}],
    MESSAGE: [{}],
}
BAD_SAMPLING = [
    {"temperature": float("nan")},
    {"top_p": 2},
    {"repetition_penalty": 0},
    {"n": 5_000_000},
    {"logit_bias": {"-1": 1}},
    {"stop_token_ids": [VOCAB]},
    {"stop_regex": "(a"},
    {"ebnf": "root ::= undefined"},
    {"prompt": "a" * 2 * POOL},
    {"prompt": [VOCAB]},
    {"prompt": []},
]
BAD_BYTES = [b"{", b"[]", b"\xff", b"[" * 5000]


class Question(NamedTuple):
    path: str
    body: dict[str, Any]


def make_questions(random, count):
    prefixes = ["", *(words(random, length) for length in (20, 40, 70, 110))]
    return [question(random, random.choice(prefixes) + words(random, random.randint(1, 40))) for _ in range(count)]


def bad_request(random):
    """A path and the bytes of a body."""
    path = random.choice(ROUTES + AGENT_ROUTES)
    if random.random() < 0.2:
        return path, random.choice(BAD_BYTES)
    sampling = random.choice([*BAD_SAMPLING, {"regex": f"[a{random.random()}"}])
    return path, json.dumps(body_for(path, **sampling) | {"stream": random.random() < 0.5}).encode()


def words(random, length):
    return "".join(random.choices("abcdefg  é", k=length))


def question(random, prompt):
    path, seed = random.choice(2 * ROUTES + AGENT_ROUTES), random.randrange(1 << 32)
    if path in CALLING and random.random() < 0.2:
        body = body_for(path, prompt, random.randint(60, 120), seed, **CALLING[path])
    else:
        sampling = {name: value for each in choices(random, path) for name, value in random.choice(each).items()}
        body = body_for(path, prompt, random.randint(1, 48), seed, **sampling)
        if random.random() < 0.3:
            body |= random.choice(LOGPROBS[path])
    if random.random() < 0.25:
        body["lora_path"] = ADAPTER
    return Question(path, body | {"return_token_ids": True} if path in (COMPLETE, CHAT) else body)


def choices(random, path):
    """One is taken from each list. In a long run there are more patterns than the server caches."""
    pattern = {"regex": f"[ab]{{{random.randint(1, 20)}}}界 is forced[a-c]{{{random.randint(1, 20)}}}"}
    schema = {
        RESPOND: {"text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}},
        MESSAGE: {"output_format": {"type": "json_schema", "schema": SCHEMA}},
    }.get(path, {"json_schema": json.dumps(SCHEMA)})
    return [
        [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9}, {"top_k": 5}, {"min_p": 0.05}],
        [{}] if path in AGENT_ROUTES else [{}, {}, {}, {}, {"n": 2}, {"n": 3}],
        [{}, {"logit_bias": FEW_TOKENS}],
        [{}, {}, {"frequency_penalty": 0.1, "presence_penalty": 0.3}, {"repetition_penalty": 1.1}],
        [{}, {"ignore_eos": True}, {"stop": ["bab", "bbb"]}, {"stop_regex": "b{2}a"}, {"stop_token_ids": [98]}],
        [{}, {}, {}, {}, pattern, pattern, schema, {"ebnf": 'root ::= "(" root ")" | [ab]'}],
    ]
