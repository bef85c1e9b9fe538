"""Generates for a batch of prompts in this process, with no server.

Run: python examples/offline_batch.py [MODEL]
"""

import sys

import headrace

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Water is made of hydrogen and", "The largest planet in the solar system is"]

# The keywords are the flags of `headrace serve`, in snake_case. Leaving the block frees the weights and the cache.
with headrace.Engine(model_path=MODEL) as engine:
    # The prompts of one call run together, and the replies come back in their order.
    replies = engine.generate(PROMPTS, {"temperature": 0, "max_new_tokens": 16, "stop": [".", ","]})
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        print(f"{prompt}{reply['text']} ({reply['meta_info']['completion_tokens']} tokens)")

    # With `stream=True`, each reply holds all the text so far.
    shown = 0
    print("Streamed: one, two, three,", end="")
    for reply in engine.generate("one, two, three,", {"temperature": 0, "max_new_tokens": 6}, stream=True):
        print(reply["text"][shown:], end="", flush=True)
        shown = len(reply["text"])
    print()
