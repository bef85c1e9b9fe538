"""Scores text without generating any: the logprobs of a prompt, and the probabilities of labels.

Run: python examples/scoring.py [MODEL]
"""

import sys

import headrace

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = ["The cat sat on the mat.", "Mat the on sat cat the."]
QUERY = "Lion: animal\nPear: fruit\nPlum: fruit\nHorse: animal\n"
ITEMS = ["Banana:", "Tiger:"]
LABELS = [" animal", " fruit"]  # each must be one token, and the space is part of it

with headrace.Engine(model_path=MODEL) as engine:
    # `logprob_start_len=0` asks for the logprob of every token of the prompt, given those before it.
    replies = engine.generate(SENTENCES, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0)
    for sentence, reply in zip(SENTENCES, replies, strict=True):
        # An entry is (logprob, token id, text). Nothing comes before the first token, so its logprob is None.
        total = sum(logprob for logprob, _, _ in reply["meta_info"]["input_token_logprobs"][1:])
        print(f"{sentence} log-likelihood={total:.3f}")

    # `score` makes a classifier of the model: how likely is each label as the token after the query and an item?
    labels = engine.generate(LABELS, {"max_new_tokens": 0}, return_prompt_token_ids=True)
    label_ids = [label["prompt_token_ids"][-1] for label in labels]
    result = engine.score(QUERY, ITEMS, label_ids, apply_softmax=True)  # so that an item's scores sum to 1
    for item, (animal, fruit) in zip(ITEMS, result.scores, strict=True):
        print(f"{item} animal={animal:.3f} fruit={fruit:.3f}")
