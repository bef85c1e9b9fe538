"""The round-robin and cache-aware load balancing policies."""

import random
from collections import Counter

from headrace.router import policy as policies
from headrace.router.policy import Balance, CacheAware, RoundRobin

IDLE = {"a": 0, "b": 0, "c": 0}


def text(size, seed):
    return random.Random(seed).randbytes(size)


def test_round_robin_takes_turns_among_those_that_are_there():
    policy = RoundRobin()
    assert [policy.choose(b"same", IDLE) for _ in range(4)] == ["a", "b", "c", "a"]
    assert [policy.choose(b"same", {"a": 0, "c": 99}) for _ in range(3)] == ["c", "a", "c"]


def test_conversations_under_one_system_prompt_spread_out_and_each_keeps_its_worker():
    policy, system = CacheAware(Balance()), text(1000, "system")
    homes = [policy.choose(system + text(500, each), IDLE) for each in range(60)]
    assert min(Counter(homes)[worker] for worker in IDLE) >= 17
    for size in (1000, 5000, 300_000):  # a longer text of one seed begins with the shorter
        assert [policy.choose(system + text(size, each), IDLE) for each in reversed(range(60))] == homes[::-1]


def test_short_questions_on_a_long_document_stay_together():
    policy, document = CacheAware(Balance()), text(8000, "document")
    assert len({policy.choose(document + text(400, each), IDLE) for each in range(30)}) == 1


def test_a_prefix_yields_only_when_its_worker_exceeds_both_thresholds():
    def choice(load, others):
        policy = CacheAware(Balance(requests=8, factor=1.5))
        assert policy.choose(text(1000, 0), IDLE) == "a"
        return policy.choose(text(1000, 0), {"a": load, "b": others + 1, "c": others})

    assert [choice(8, 0), choice(9, 0), choice(150, 100), choice(151, 100)] == ["a", "c", "a", "c"]


def test_the_least_recently_used_prefix_is_forgotten(monkeypatch):
    monkeypatch.setattr(policies, "MAX_BLOCKS", 20)
    policy = CacheAware(Balance())
    for seed in ("kept", "lost", "kept", "new"):
        policy.choose(text(640, seed), {"a": 0})
    assert [policy.choose(text(640, seed), {"a": 1, "b": 0}) for seed in ("kept", "lost")] == ["a", "b"]


def test_a_prompt_is_forgotten_from_its_end(monkeypatch):
    monkeypatch.setattr(policies, "MAX_BLOCKS", 15)
    policy = CacheAware(Balance())
    for seed in ("old", "new"):
        policy.choose(text(640, seed), {"a": 0})  # 10 blocks
    assert policy.choose(text(640, "old"), {"a": 1, "b": 0}) == "a"
