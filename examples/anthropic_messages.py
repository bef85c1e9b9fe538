"""The anthropic client: counting tokens, streaming, and using a tool.

Start a server with `make run`, then: python examples/anthropic_messages.py
"""

import os

from anthropic import Anthropic

# Unlike OpenAI's, this base URL has no /v1. The key is checked only if the server was started with --api-key.
client = Anthropic(base_url=os.environ.get("ANTHROPIC_BASE_URL", "http://localhost:30000"), api_key="none")
MODEL = "any"  # a server has one model, and does not check the name
GREEDY = {"temperature": 0}  # the server's sampling fields, such as `top_k` and `seed` too, go in `extra_body`

messages = [{"role": "user", "content": "What is the capital of France?"}]
print("Prompt tokens:", client.messages.count_tokens(model=MODEL, messages=messages).input_tokens)

print("Answer: ", end="")
with client.messages.stream(model=MODEL, messages=messages, max_tokens=32, extra_body=GREEDY) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)
print()

# Naming a tool in `tool_choice` makes the model use it, and a grammar holds its input to the schema.
schema = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Lima", "Oslo", "Cairo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
message = client.messages.create(
    model=MODEL,
    messages=[{"role": "user", "content": "What is the temperature in Oslo?"}],
    tools=[{"name": "get_temperature", "description": "Get the temperature in a city.", "input_schema": schema}],
    tool_choice={"type": "tool", "name": "get_temperature"},
    max_tokens=64,
    extra_body=GREEDY,
)
use = message.content[-1]
print("Tool use:", use.name, use.input)
