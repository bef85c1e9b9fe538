"""Logits processors, custom and built in."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from headrace import RequestError, StartupError
from tests.engine.processors import Checksum, Faulty
from tests.support.engines import greedy, load_of, open_engine
from tests.support.tiny import BOS, EOS, VOCAB, random_ids, random_model

REGISTERED = {"checksum": "tests.engine.processors:Checksum", "faulty": Faulty()}


@pytest.fixture(scope="module")
def engine(tiny_llama, device):
    flags = {"speculative_algorithm": "NGRAM", "max_total_tokens": 192, "reasoning_parser": "qwen3"}
    with open_engine(tiny_llama, device=device, logits_processors=REGISTERED, **flags) as engine:
        yield engine


def run(engine, names, params, prompt="a", tokens=20, **sampling):
    return engine.generate(prompt, greedy(tokens, custom_params=params, **sampling), custom_logit_processor=names)


@pytest.mark.usefixtures("results_arrive_late")
def test_state_stays_right_under_batching_n_preemption_overlap_and_rejected_drafts(engine):
    prompts = [random_ids(5 + index, seed=index) for index in range(4)]
    before = load_of(engine)
    replies = engine.generate(input_ids=prompts, sampling_params=greedy(80, n=2), custom_logit_processor="checksum")

    for index, reply in enumerate(replies):
        checksum, expected = sum(prompts[index // 2]) % 7, []
        for _ in range(80):
            expected.append(97 + checksum % 2)
            checksum = (checksum * 3 + expected[-1]) % 7
        assert reply["output_ids"] == expected
    grown = {name: count - before[name] for name, count in load_of(engine).items()}
    assert grown["preemptions"] > 0 and 0 < grown["accepted_drafts"] < grown["drafted_tokens"]


def test_each_prompt_picks_its_own_processors_and_several_apply_in_order(engine):
    sampling = [greedy(9), greedy(9, custom_params={"token_ids": [97, 98]}), greedy(9)]
    replies = engine.generate(
        ["a"] * 3, sampling, custom_logit_processor=["checksum", ["checksum", "banned_tokens"], None]
    )
    assert set(replies[0]["output_ids"]) <= {97, 98}
    assert replies[1]["output_ids"] == replies[2]["output_ids"] == engine.generate("a", greedy(9))["output_ids"]


@pytest.mark.parametrize(
    ("params", "status", "message"),
    [
        ({}, 400, "faulty failed in init: KeyError"),
        ({"method": "advance"}, 500, "faulty failed in advance: RuntimeError: out of order"),
        ({"method": "apply"}, 500, "faulty failed in apply: RuntimeError: out of order"),
        ({"method": "sparse"}, 500, "faulty failed in apply"),
        ({"method": "shape"}, 500, f"must return a tensor of {VOCAB} logits"),
    ],
)
def test_a_processor_that_raises_fails_only_its_own_request(engine, forward_hook, params, status, message):
    expected = run(engine, "checksum", {}, tokens=60)["output_ids"]
    forward_hook.delay = 0.002
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(run, engine, "checksum", {}, tokens=60)
        with pytest.raises(RequestError, match=message) as failure:
            run(engine, "faulty", params)
        assert failure.value.status == status and bystander.result()["output_ids"] == expected


def test_raising_on_a_draft_that_is_rejected_fails_nothing(engine):
    before = load_of(engine)["drafted_tokens"]
    reply = run(engine, "faulty", {"method": "on z"}, prompt="aazaaz", logit_bias={97: 100})
    assert reply["text"] == "a" * 20 and load_of(engine)["drafted_tokens"] > before


def test_a_request_that_names_no_processor_calls_none(engine, monkeypatch):
    monkeypatch.setattr("headrace.sampling.logits_processor.Processors._call", None)
    assert len(engine.generate("a", greedy(5))["output_ids"]) == 5


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("nope", {}, "must name registered processors: .*banned_tokens, banned_words, checksum"),
        ("banned_tokens", {}, "token_ids"),
        ("banned_tokens", {"token_ids": [-1]}, "token_ids"),
        ("banned_tokens", {"token_ids": [VOCAB]}, "outside the vocabulary"),
        ("banned_words", {"words": [""]}, "words"),
        ("allowed_token_ids", {"allowed_token_ids": [VOCAB]}, "outside the vocabulary"),
        ("bad_words_ids", {"bad_words_ids": [[]]}, "bad_words_ids"),
        ("no_repeat_ngram", {"ngram_size": 0}, "ngram_size"),
        ("thinking_budget", {"thinking_budget": "much"}, "thinking_budget"),
    ],
)
def test_a_bad_name_or_parameter_is_refused(engine, name, params, message):
    with pytest.raises(RequestError, match=message) as failure:
        run(engine, name, params)
    assert failure.value.status == 400


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_equals_transformers(engine, size):
    prompt, bias = [BOS, 97, 98, 97], {97: 9.0, 98: 8.0, 99: 7.0}
    options = {"no_repeat_ngram_size": size, "sequence_bias": [[[token], value] for token, value in bias.items()]}
    expected = random_model().generate(
        torch.tensor([prompt]), max_new_tokens=30, do_sample=False, eos_token_id=None, **options
    )
    reply = run(engine, "no_repeat_ngram", {"ngram_size": size}, prompt="aba", tokens=30, logit_bias=bias)
    assert reply["output_ids"] == expected[0, 4:].tolist()


@pytest.mark.usefixtures("results_arrive_late")
def test_allowed_tokens_and_bad_words_equal_transformers_beside_a_request_without_them(engine):
    allowed, words = [97, 98, 99, 100], ["d", "aa", "cc", "bb", "abab", "cac"]

    def of_transformers(**options):
        ids = torch.tensor([[BOS, 120]])
        return random_model().generate(ids, max_new_tokens=30, do_sample=False, eos_token_id=None, **options)[0, 2:]

    others = [token for token in range(VOCAB) if token not in allowed]
    free = of_transformers().tolist()
    narrow = of_transformers(suppress_tokens=others).tolist()
    clean = of_transformers(suppress_tokens=others, bad_words_ids=[list(word.encode()) for word in words]).tolist()
    assert free != narrow != clean

    sampling = [
        greedy(30),
        greedy(30, allowed_token_ids=allowed),
        greedy(30, allowed_token_ids=allowed, bad_words=words),
    ]
    assert [reply["output_ids"] for reply in engine.generate(["x"] * 3, sampling)] == [free, narrow, clean]


def test_sampling_gives_every_allowed_token_and_no_other(engine):
    sampling = {"allowed_token_ids": [97, 98, 99], "bad_words": ["c"], "temperature": 2, "sampling_seed": 0}
    assert set(engine.generate("x", sampling | {"max_new_tokens": 60})["output_ids"]) == {97, 98}


def test_a_banned_word_is_kept_out_however_it_is_split(engine):
    sampling = {"regex": "[onetw ]{100}", "temperature": 2, "sampling_seed": 0, "n": 8, "max_new_tokens": 150}
    words = ["one", "wo", "t t"]
    free = " | ".join(reply["text"] for reply in engine.generate("a", sampling))
    banning = engine.generate(
        "a", sampling | {"custom_params": {"words": words}}, custom_logit_processor="banned_words"
    )
    kept = " | ".join(reply["text"] for reply in banning)
    assert all(word in free and word not in kept for word in words) and "on" in kept


@pytest.mark.parametrize(
    ("prompt", "start", "expected"),
    [
        ("<think>", "", "xxx</think>x"),
        ("a", "<think>", "<think>xxx</think>x"),
        ("<think>a</think>", "", "x" * 12),
        ("<think></s>", "", "x" * 12),
    ],
)
def test_a_thinking_budget_closes_reasoning_that_is_open(engine, prompt, start, expected):
    reply = run(
        engine,
        "thinking_budget",
        {"thinking_budget": 3},
        prompt,
        30,
        regex=f"{start}[ -~]*",
        logit_bias={ord("x"): 100},
    )
    assert reply["text"].startswith(expected)


def test_a_banned_word_does_not_ban_the_eos_token_that_spells_it(engine):
    sampling = {"logit_bias": {EOS: 100}, "custom_params": {"words": ["s"]}}
    assert engine.generate("a", sampling, custom_logit_processor="banned_words")["output_ids"] == [EOS]


def test_an_entry_point_registers_a_processor(tiny_llama, tmp_path, monkeypatch, caplog):
    metadata = tmp_path / "plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    entries = "[headrace.logits_processors]\nplugged = tests.engine.processors:Checksum\nbroken = nowhere:Class\n"
    (metadata / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    with open_engine(tiny_llama) as engine:
        assert set(run(engine, "plugged", {})["text"]) <= set("ab")
    assert "broken cannot be made" in caplog.text


@pytest.mark.parametrize(("given", "message"), [("nowhere:Class", "cannot be made"), (dict, "is not a headrace")])
def test_what_is_not_a_processor_stops_the_start(tiny_llama, given, message):
    with pytest.raises(StartupError, match=message):
        open_engine(tiny_llama, logits_processors={"mine": given, "fine": Checksum})
