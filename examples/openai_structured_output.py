"""Structured output with the openai client. A grammar holds the model to the schema or the pattern.

Start a server with `make run`, then: python examples/openai_structured_output.py
"""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Person(BaseModel):
    age: int
    city: Literal["Oslo", "Lima", "Cairo"]


# The client insists on a key. The server checks it only if it was started with --api-key.
client = OpenAI(base_url=os.environ.get("OPENAI_BASE_URL", "http://localhost:30000/v1"), api_key="none")
model = client.models.list().data[0].id

# The schema limits what the model can write, but is not shown to it. So the prompt says what is wanted too.
request = "Maria is 34 years old and lives in Lima. Give her age and her city as JSON."
reply = client.chat.completions.parse(
    model=model, messages=[{"role": "user", "content": request}], response_format=Person, temperature=0
)
print(repr(reply.choices[0].message.parsed))

# Fields that OpenAI's API does not have, such as `regex` and `ebnf`, go in `extra_body`.
reply = client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "In which year did people first land on the Moon?"}],
    temperature=0,
    extra_body={"regex": r"Year: [0-9]{4}"},
)
print(reply.choices[0].message.content)
