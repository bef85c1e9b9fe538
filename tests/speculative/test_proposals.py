"""Draft proposals against references. A broken drafter leaves the output as it is, so these look at the drafts."""

import pytest
import torch
from safetensors.torch import load_file

from headrace.errors import StartupError
from headrace.ops.reference.noise import gumbel
from tests.speculative.heads import CASES
from tests.support.engines import greedy, load_of, open_engine
from tests.support.rotation import slow_when
from tests.support.tiny import VOCAB, edit_json, random_ids, save_tiny

DEPTH = 3
SHARED = random_ids(32, seed=99)
# One is so short that a key at position 0 would outweigh the rest. Others resume at the edge of a page.
PROMPTS = [[5, 6], *(SHARED + random_ids(1 + 7 * index, seed=index) for index in range(4))]
SAMPLING = [greedy(34, temperature=0.7 * (index % 2), sampling_seed=index) for index in range(len(PROMPTS))]
SMALL_POOL = {"chunked_prefill_size": 23, "max_total_tokens": 128, "max_running_requests": 5}


def sampler_for(sampling):
    def sample(logits, position):
        noise = gumbel(torch.tensor([sampling.seed]), torch.tensor([position]), VOCAB)[0]
        return int((logits + sampling.temperature * noise).argmax())

    return sample


@slow_when(lambda name: name in ("standalone", "eagle3", "glm-4.5"))  # the other cases run their code too
@pytest.mark.usefixtures("results_arrive_late")
@pytest.mark.parametrize("name", CASES)
def test_drafts_equal_the_references_through_chunks_hits_and_preemption(name, device, tmp_path, proposals):
    flags, propose = CASES[name](tmp_path)
    with open_engine(tmp_path, device=device, skip_server_warmup=True, **SMALL_POOL) as engine:
        plain = engine.generate(None, SAMPLING, PROMPTS)
    with open_engine(tmp_path, device=device, **SMALL_POOL, **flags, speculative_num_steps=DEPTH) as engine:
        proposals.clear()
        replies = engine.generate(None, SAMPLING, PROMPTS)
        load = load_of(engine)

    assert [reply["output_ids"] for reply in replies] == [reply["output_ids"] for reply in plain]
    assert any(reply["meta_info"]["cached_tokens"] for reply in replies) and load["preemptions"] > 0
    assert len(proposals) > 40
    for sampling, tokens, drafts in proposals[::3]:
        assert drafts == propose(tokens, DEPTH, sampler_for(sampling)), f"after {len(tokens)} tokens"


@pytest.mark.parametrize(("name", "held"), [("deepseek-v3", False), ("qwen3-next", True)])
def test_an_update_of_the_weights_reaches_the_mtp_layer(name, held, tmp_path, proposals):
    flags, propose = CASES[name](tmp_path)
    with open_engine(tmp_path, load_format="dummy", **flags, speculative_num_steps=DEPTH) as engine:
        if held:
            result = engine.update_weights_from_tensor(list(load_file(tmp_path / "model.safetensors").items()))
        else:
            result = engine.update_weights_from_disk(str(tmp_path), load_format="auto")
        assert result[0], result[1]
        proposals.clear()
        engine.generate(None, greedy(8), PROMPTS[1])
    assert proposals
    for sampling, tokens, drafts in proposals:
        assert drafts == propose(tokens, DEPTH, sampler_for(sampling))


def test_a_model_that_drafts_for_itself_is_always_right_even_when_it_samples(tiny_llama, device):
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny_llama}
    with open_engine(tiny_llama, device=device, **flags, speculative_num_steps=4, skip_server_warmup=True) as engine:
        sampling = greedy(41, temperature=1.2, top_p=0.9, top_k=50, sampling_seed=3)
        meta, load = engine.generate(None, sampling, SHARED)["meta_info"], load_of(engine)
    assert (meta["spec_verify_ct"], meta["spec_num_proposed_drafts"], meta["spec_num_correct_drafts"]) == (8, 32, 32)
    assert (meta["spec_accept_rate"], meta["spec_accept_length"], load["avg_spec_accept_length"]) == (1, 41 / 8, 5)


def test_a_head_with_a_sliding_window_drafts_exactly_within_it(tmp_path, proposals):
    flags, propose = CASES["eagle3"](tmp_path)
    edit_json(tmp_path / "draft/config.json", layer_types=["sliding_attention"], sliding_window=64)
    with open_engine(tmp_path, **flags, speculative_num_steps=DEPTH) as engine:
        proposals.clear()
        engine.generate(None, greedy(8), PROMPTS[1])
    assert proposals
    for sampling, tokens, drafts in proposals:
        assert drafts == propose(tokens, DEPTH, sampler_for(sampling))


def test_the_experts_that_are_reported_stay_the_same_when_a_drafter_reads_the_last_layer(tmp_path):
    flags, _ = CASES["glm-4.5"](tmp_path)
    routes = []
    for drafter in ({}, flags):
        with open_engine(tmp_path, **drafter) as engine:
            replies = engine.generate(None, SAMPLING, PROMPTS, return_routed_experts=True, routed_experts_start_len=1)
            routes.append([reply["meta_info"]["routed_experts"] for reply in replies])
    assert routes[0] == routes[1]


@pytest.mark.parametrize(
    ("name", "flags", "config", "message"),
    [
        ("eagle3", {"speculative_algorithm": "EAGLE"}, {}, "holds an EAGLE3 head"),
        ("eagle", {"speculative_algorithm": "EAGLE3"}, {}, "reads before the layers"),
        ("eagle", {}, {"hidden_size": 96}, "is for a model with"),
        ("eagle", {"model_impl": "transformers"}, {}, "Transformers backend"),
        ("standalone", {}, {"vocab_size": 400}, "share a tokenizer"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(tmp_path, name, flags, config, message):
    own_flags, _ = CASES[name](tmp_path)
    edit_json(tmp_path / "draft/config.json", **config)
    with pytest.raises(StartupError, match=message):
        open_engine(tmp_path, **own_flags | flags)


@pytest.mark.parametrize(("model_type", "message"), [("llama", "has no MTP layer"), ("qwen2", "without its MTP layer")])
def test_nextn_is_refused_where_there_is_no_such_layer(tmp_path, model_type, message):
    save_tiny(tmp_path, model_type)
    if model_type == "qwen2":
        edit_json(tmp_path / "config.json", architectures=["MiMoForCausalLM"])
    with pytest.raises(StartupError, match=message):
        open_engine(tmp_path, speculative_algorithm="NEXTN")
