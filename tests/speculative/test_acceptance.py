"""The acceptance length of trained drafters."""

import pytest
import torch
from torch.nn import functional
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.speculative.heads import HEAD_SHAPE, Eagle3
from tests.support.engines import greedy, load_of, open_engine
from tests.support.hub import (
    SMOLLM,
    SMOLLM_360M,
    pinned,
)
from tests.support.tiny import SHAPE, byte_tokenizer

pytestmark = pytest.mark.slow

QUESTIONS = ["Write a Python function to reverse a list.", "Explain why the sky is blue.", "Name the eight planets."]
LETTERS = torch.arange(97, 109)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_smollm_135m_drafts_well_for_360m(temperature):
    target = pinned(SMOLLM_360M)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = AutoTokenizer.from_pretrained(target).apply_chat_template(
        chats, add_generation_prompt=True, tokenize=False
    )
    sampling = {"max_new_tokens": 48, "temperature": temperature, "sampling_seed": 1}
    drafter = {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": pinned(SMOLLM),
        "speculative_num_steps": 4,
    }
    results = []
    for flags in ({}, drafter):
        with open_engine(target, dtype="bfloat16", skip_server_warmup=True, **flags) as engine:
            replies, load = engine.generate(prompts, sampling, return_logprob=True), load_of(engine)
        results.append([reply["meta_info"]["output_token_logprobs"] for reply in replies])
    assert results[0] == results[1]
    assert load["avg_spec_accept_length"] > 2


def sentences(rules, count, length):
    """A letter follows from the two before it, and is random one time in ten. So no token alone tells the next."""
    letters = torch.randint(len(LETTERS), (count, length))
    for at in range(2, length):
        letters[:, at] = rules[letters[:, at - 2], letters[:, at - 1]].where(torch.rand(count) > 0.1, letters[:, at])
    return LETTERS[letters]


def train(module, loss, steps, rate):
    optimizer = torch.optim.AdamW(module.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def test_an_eagle3_head_that_is_trained_for_a_trained_model_yields_over_two_tokens_a_step(tmp_path):
    torch.manual_seed(0)
    rules = torch.stack([torch.randperm(len(LETTERS)) for _ in LETTERS])
    target = LlamaForCausalLM(LlamaConfig(**SHAPE | {"num_hidden_layers": 7}))
    head = Eagle3(torch.arange(90, 120), HEAD_SHAPE)

    def target_loss():
        tokens = sentences(rules, 16, 24)
        return target(tokens, labels=tokens).loss

    def head_loss():
        """Of a first draft, and of a second from the head's own states."""
        tokens, loss = sentences(rules, 16, 24), 0
        with torch.no_grad():
            output, embeddings = target(tokens, output_hidden_states=True), target.model.embed_tokens(tokens)
        states = head.read_states(output)
        for ahead in (1, 2):
            states, logits = head(embeddings[:, ahead:], states[:, :-1])
            loss += functional.cross_entropy(
                logits[..., head.t2d].mT, output.logits[:, ahead:, head.t2d].softmax(-1).mT
            )
        return loss

    train(target, target_loss, steps=500, rate=3e-3)
    train(head, head_loss, steps=400, rate=1e-2)
    target.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    prompts, flags = sentences(rules, 8, 4).tolist(), head.save(tmp_path / "head")

    with open_engine(tmp_path) as engine:
        plain = [reply["output_ids"] for reply in engine.generate(None, greedy(20), prompts)]
    with open_engine(tmp_path, **flags, speculative_num_steps=4, skip_server_warmup=True) as engine:
        replies, load = engine.generate(None, greedy(20), prompts), load_of(engine)
    assert [reply["output_ids"] for reply in replies] == plain
    assert sum(len(set(output)) for output in plain) > 6 * len(plain)  # the texts are no short loops
    assert load["avg_spec_accept_length"] > 2

    lengths = []
    for quantization in ("unquant", None):
        flags |= {"dtype": "bfloat16", "speculative_draft_model_quantization": quantization}
        with open_engine(tmp_path, **flags, speculative_num_steps=4, skip_server_warmup=True) as engine:
            engine.generate(None, greedy(20), prompts)
            lengths.append(load_of(engine)["avg_spec_accept_length"])
    print(lengths)
    assert lengths[1] > 0.97 * lengths[0]  # the default, int8, costs hardly a draft
