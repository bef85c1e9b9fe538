"""What transformers makes of the served model, and the requests that the clients have in common."""

from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.tiny import reference_logprobs

SYSTEM = "You answer in one sentence."
QUESTION = "What is the capital of France?"
CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]

WEATHER_QUESTION = "What is the temperature in Oslo?"
# The model could not guess this number, so an answer that has it shows that the tool's result was read.
DEGREES = "37"
WEATHER_REPORT = f"The temperature in Oslo is {DEGREES} degrees."
WEATHER_DESCRIPTION = "Get the temperature in a city."
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Lima", "Oslo", "Cairo"]}},
    "required": ["city"],
    "additionalProperties": False,
}

EXTRACTION = "Maria is 34 years old and lives in Lima. Give her age and her city as JSON."


class Person(BaseModel):
    """A person's age and city."""

    age: int
    city: Literal["Oslo", "Lima", "Cairo"]


MARIA = Person(age=34, city="Lima")


class Greedy(NamedTuple):
    text: str
    prompt_tokens: int
    new_tokens: int


class Reference:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def complete(self, prompt, max_new_tokens):
        inputs = self.tokenizer(prompt, return_tensors="pt")
        length = inputs.input_ids.shape[1]
        new = self.model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens)[0, length:]
        return Greedy(self.tokenizer.decode(new, skip_special_tokens=True), length, len(new))

    def chat(self, messages):
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.complete(prompt, max_new_tokens=64)

    def logprobs(self, prompt, continuation):
        """Of each token of the continuation."""
        token_ids = self.tokenizer.encode(prompt + continuation)
        each = reference_logprobs(self.model, token_ids)[range(len(token_ids) - 1), token_ids[1:]]
        return each[len(self.tokenizer.encode(prompt)) - 1 :].tolist()
