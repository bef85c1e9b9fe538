"""Benchmarks speculative decoding: what drafts cost, and what they gain.

python benchmarks/speculation.py eagle3   # on a GPU: a step with 4 drafts against a plain one, on random weights
python benchmarks/speculation.py ngram    # a real model that edits a text, writes prose, and serves a full batch
"""

import argparse
import time
from pathlib import Path
from typing import Any

from headrace import Engine

SHAPES = Path(__file__).parent / "shapes"
TRIALS = 3
LETTER = """Dear Tom,

Thank you for your letter of last week. The harvest is in at last, and the barn is fuller than it has been for years.
We mended the mill wheel on Monday, and the miller says that it has never run so smoothly. The river is high for the
season, so the lower meadow is under water again, and the sheep have been moved up to the orchard. Your sister has begun
to teach at the village school, where she has fourteen pupils and one stove. Father sends his regards, and asks whether
you could bring some lamp oil and a new saw when you come home in the spring. We all miss you, Tom.
"""
TOPICS = ["rivers", "bread", "chess", "glaciers", "bees", "lighthouses", "paper", "comets"]
FORMS = ["an essay", "a story", "a speech", "a lecture", "a diary entry", "a report", "a fable", "a review"]
TASKS = {
    "editing": [f"{LETTER}\nRepeat this letter word for word, but change the name Tom to Peter."],
    "prose": ["Write a long story about a lighthouse keeper."],
    "full load": [f"Write {form} about {topic}." for form in FORMS for topic in TOPICS],
}


def timed(engine: Engine, tokens: int, **prompts: Any) -> tuple[float, dict[str, Any]]:
    """The seconds that follow the first token, at best, and the first reply's `meta_info`."""
    best = {}
    for count in (1, tokens) * TRIALS:
        start = time.perf_counter()
        replies = engine.generate(
            sampling_params={"max_new_tokens": count, "temperature": 0, "ignore_eos": True}, **prompts
        )
        best[count] = min(time.perf_counter() - start, best.get(count, float("inf")))
    return best[tokens] - best[1], replies[0]["meta_info"]


def eagle3(model: str | None, quantizations: list[str | None]) -> None:
    shape, tokens, steps = model or str(SHAPES / "llama-3.1-8b"), 129, []
    flags = {"load_format": "dummy", "skip_tokenizer_init": True, "max_running_requests": 1, "log_level": "warning"}
    flags |= {"context_length": 1024, "chunked_prefill_size": 16}  # so that there is little to compile
    head = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": f"{shape}-eagle3"}
    head |= {"speculative_num_steps": 4}
    for drafter in ({}, *(head | {"speculative_draft_model_quantization": each} for each in quantizations)):
        with Engine(model_path=shape, **flags, **drafter) as engine:
            seconds, meta = timed(engine, tokens, input_ids=[list(range(500))])
        steps.append(seconds / meta.get("spec_verify_ct", tokens - 1))
    print(f"plain: {1e3 * steps[0]:.2f} ms")
    for quantization, step in zip(quantizations, steps[1:], strict=True):
        print(f"4 drafts, {quantization or 'default'} head: {1e3 * step:.2f} ms, {step / steps[0]:.3f} plain steps")


def ngram(model: str | None) -> None:
    from transformers import AutoTokenizer

    model = model or "HuggingFaceTB/SmolLM2-360M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(model)
    with (
        Engine(model_path=model, log_level="warning") as plain,
        Engine(model_path=model, log_level="warning", speculative_algorithm="NGRAM") as drafting,
    ):
        for name, questions in TASKS.items():
            chats = [[{"role": "user", "content": question}] for question in questions]
            prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
            tokens = 128 if len(prompts) == 1 else 24
            (before, _), (after, meta) = (timed(engine, tokens, prompt=prompts) for engine in (plain, drafting))
            speeds = " to ".join(f"{len(prompts) * (tokens - 1) / seconds:.1f}" for seconds in (before, after))
            drafts = f"{meta['spec_num_correct_drafts']} of {meta['spec_num_proposed_drafts']} drafts accepted"
            print(f"{name}: {speeds} tokens a second, {before / after:.3f} times; {drafts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("drafter", choices=["eagle3", "ngram"])
    parser.add_argument("--model", help="for eagle3, a shape with another beside it whose name ends in -eagle3")
    parser.add_argument("--quantization", nargs="+", default=[None, "unquant"], help="of the EAGLE3 head")
    arguments = parser.parse_args()
    if arguments.drafter == "eagle3":
        eagle3(arguments.model, arguments.quantization)
    else:
        ngram(arguments.model)
