"""Teaches a tiny model to count: Headrace samples, transformers learns, and the two take turns on one device.

Run: python examples/policy_gradient.py
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import headrace

DIGITS, LENGTH, SAMPLES, ROUNDS = 10, 4, 16, 30
PROMPTS = [[digit] for digit in range(DIGITS)]
SAMPLING = {"n": SAMPLES, "max_new_tokens": LENGTH, "temperature": 1.0, "ignore_eos": True}

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
policy = LlamaForCausalLM(LlamaConfig(vocab_size=DIGITS, **shape)).to(device)
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)

flags = {"dtype": "float32", "skip_tokenizer_init": True, "max_total_tokens": 4096, "random_seed": 0}
with tempfile.TemporaryDirectory() as folder:
    policy.save_pretrained(folder)
    engine = headrace.Engine(model_path=folder, device=device, **flags)

with engine:
    for version in range(ROUNDS):
        replies = engine.generate(input_ids=PROMPTS, sampling_params=SAMPLING, return_logprob=True)
        engine.release_memory_occupation()  # the device is the trainer's now

        # Replies come prompt by prompt. A sample earns the share of its digits that are one more than the last.
        tokens = torch.tensor([PROMPTS[at // SAMPLES] + reply["output_ids"] for at, reply in enumerate(replies)])
        rewards = (tokens.diff() % DIGITS == 1).float().mean(1).view(DIGITS, SAMPLES)
        advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)

        logits = policy(tokens[:, :-1].to(device)).logits.cpu()
        logprobs = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[:, :, 0]
        optimizer.zero_grad()
        (-advantages * logprobs).mean().backward()
        optimizer.step()

        # The trainer's logprobs are those under which the tokens were sampled, so this is truly on-policy.
        sampled = [[entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] for reply in replies]
        gap = (logprobs - torch.tensor(sampled)).abs().max()
        print(f"version={replies[0]['meta_info']['weight_version']} reward={rewards.mean():.2f} gap={gap:.1e}")

        engine.resume_memory_occupation()
        done, message = engine.update_weights_from_tensor(policy.state_dict(), weight_version=str(version + 1))
        assert done, message
