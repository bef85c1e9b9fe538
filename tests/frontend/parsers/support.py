"""Small tokenizers, and the real grammar matcher."""

import json
import random
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from headrace.frontend.chat.template import ChatTemplate
from headrace.frontend.parsers import CallArguments, CallStart, ChatFormat, Content, Reasoning, Tool
from headrace.frontend.tokenizer.tokenizer import Tokenizer

EOS = "<|eos|>"
TAGS = """
    <think> </think> [THINK] [/THINK] <tool_call> </tool_call> <|tool_call|> <|python_tag|> <|python_start|>
    <|python_end|> [TOOL_CALLS] [ARGS] [CALL_ID] <arg_key> </arg_key> <arg_value> </arg_value> <｜tool▁calls▁begin｜>
    <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> <|tool_calls_section_begin|>
    <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|> <|tool_call_argument_begin|> <|start|> <|end|>
    <|channel|> <|message|> <|constrain|> <|call|> <|return|> <|channel> <channel|>
""".split()  # noqa: SIM905
KINDS = ("plain", "added", "special")  # what the tags are to a tokenizer
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% endfor %}"
TEMPLATE = ChatTemplate("{{ tools }}" + TURNS + "<|start|>", {})
PROMPT = "<|turn|>user\nHello<|turn|>assistant\n"

WEATHER = Tool(
    "get_weather",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "metric": {"type": "boolean"},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["city"],
    },
)
CLOCK = Tool("get_time", {"type": "object", "properties": {}})
TOOLS = (WEATHER, CLOCK)


@cache
def vocabulary(kind):
    """A token for each byte, and for the tags unless they are plain text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([EOS, *(TAGS if kind == "special" else [])])
    backend.add_tokens(TAGS if kind == "added" else [])
    with tempfile.TemporaryDirectory() as folder:
        backend.save(f"{folder}/tokenizer.json")
        return Tokenizer(Path(folder), {}), LLTokenizer(backend.to_str(), eos_token=backend.token_to_id(EOS))


def chat_format(tools="hermes", reasoning=None, kind="added"):
    """Harmony's calls and its reasoning come together."""
    reasoning = reasoning or ("gpt-oss" if tools == "gpt-oss" else "none")
    return ChatFormat(TEMPLATE, vocabulary(kind)[0], reasoning, tools)


def matcher(lark, kind, body=None):
    grammars = [{"lark_grammar": lark}, *([{"name": "body", **body}] if body else [])]
    return LLMatcher(vocabulary(kind)[1], json.dumps({"grammars": grammars}), log_level=0)


def accepts(lark, text, kind="added", body=None):
    """Whether the masks let a model write the text, and then stop."""
    state = matcher(lark, kind, body)
    assert not state.is_error(), state.get_error()
    for token_id in vocabulary(kind)[0].encode(text + EOS):
        if not state.compute_logit_bias()[token_id] or not state.consume_token(token_id):
            return False
    return True


def wander(grammar, kind, seed):
    """What a model writes that picks any token the mask allows."""
    tokenizer, state, choices = vocabulary(kind)[0], matcher(grammar, kind), random.Random(seed)
    text = b""
    while len(text) < 3000:
        allowed = [token_id for token_id, bias in enumerate(state.compute_logit_bias()) if bias]
        assert not state.is_error(), state.get_error()
        token_id = choices.choice(allowed)
        if token_id == tokenizer.token_id(EOS):
            return text.decode()
        state.consume_token(token_id)
        text += tokenizer.token_bytes(token_id)
    pytest.fail(f"The grammar does not end: {text[:400]!r} ... {text[-100:]!r}")


@dataclass
class Reply:
    content: str = ""
    calls: list = field(default_factory=list)
    reasoning: str = ""

    def decoded(self):
        return Reply(self.content, [(name, json.loads(arguments)) for name, arguments in self.calls], self.reasoning)


def gather(parser, pieces, **ending):
    reply = Reply()
    for event in [event for piece in pieces for event in parser.push(piece)] + parser.finish(**ending):
        match event:
            case Reasoning(text):
                reply.reasoning += text
            case Content(text):
                reply.content += text
            case CallStart(name):
                reply.calls.append((name, ""))
            case CallArguments(text):
                reply.calls[-1] = (reply.calls[-1][0], reply.calls[-1][1] + text)
        assert isinstance(event, CallStart) or event.text
    return reply


def read(form, text, tools=TOOLS, prompt=PROMPT, stride=1, **options):
    """The reply, which has to be the same whole, by character, and cut in two at any multiple of `stride`."""
    whole = gather(form.parser(prompt, tools, **options), [text])
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(0, len(text), stride))]:
        assert gather(form.parser(prompt, tools, **options), pieces) == whole, pieces
    return whole.decoded()
