"""A tool loop with the openai client: the model calls a function, reads its result and answers.

Start a server with `make run`, then: python examples/openai_tools.py
"""

import json
import os

from openai import OpenAI

TEMPERATURES = {"Lima": 19, "Oslo": 4, "Cairo": 31}
TOOL = {
    "name": "get_temperature",
    "description": "Get the temperature in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": list(TEMPERATURES)}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "strict": True,  # a grammar then holds the arguments to the schema
}


def get_temperature(city: str) -> str:
    return f"The temperature in {city} is {TEMPERATURES[city]} degrees."


# The client insists on a key. The server checks it only if it was started with --api-key.
client = OpenAI(base_url=os.environ.get("OPENAI_BASE_URL", "http://localhost:30000/v1"), api_key="none")
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the temperature in Cairo?"}]

# A model as small as the default cannot tell when to call, so it is made to call and then to answer. With a larger
# one, leave `tool_choice` out and loop until a reply has no calls.
for tool_choice in ("required", "none"):
    reply = client.chat.completions.create(
        model=model,
        messages=messages,
        tools=[{"type": "function", "function": TOOL}],
        tool_choice=tool_choice,
        parallel_tool_calls=False,
        temperature=0,
        max_completion_tokens=64,
    )
    message = reply.choices[0].message
    messages.append(message)
    for call in message.tool_calls or ():
        arguments = json.loads(call.function.arguments)
        print("Call:", call.function.name, arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": get_temperature(**arguments)})
print("Answer:", message.content)  # the default model only repeats the result, tags and all
