"""Property tests of the scheduler: under random traffic, each request gets its own tokens and no page leaks."""

import random
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.contract.control import FlushCache
from headrace.contract.extras import ExtrasQuery
from headrace.contract.kv_cache import CostModel, SlidingWindowGroup
from headrace.contract.messages import Abort, ControlRequest, EngineRequest
from headrace.contract.sampling import LogprobQuery, SamplingParams
from headrace.contract.step import LengthScaling
from tests.scheduler.harness import Harness, capacity, host_config
from tests.support.fake_runner import FULL, STATE, VOCAB, expected_next, expected_output, scaled_length
from tests.support.rotation import rotate, slow_except

capacities = st.builds(
    capacity,
    groups=st.sampled_from(
        [
            (FULL,),
            (SlidingWindowGroup(1),),
            (SlidingWindowGroup(5),),
            (FULL, SlidingWindowGroup(6)),
            (SlidingWindowGroup(3), SlidingWindowGroup(9)),
            (STATE,),
            (STATE, FULL),
            (SlidingWindowGroup(4), STATE),
        ]
    ),
    pages=st.integers(3, 14),
    page_size=st.sampled_from([1, 2, 4]),
    slots=st.integers(1, 6),
    step_tokens=st.integers(1, 24),
    drafts=st.sampled_from([0, 1, 3]),
    scarce_windows=st.booleans(),
)


def random_request(rng, request_id, context, earlier):
    """Most prompts begin like an earlier conversation."""
    length = rng.randint(1, context - 1)
    stem = rng.choice(earlier)[: rng.randint(0, context)] if earlier and rng.random() < 0.8 else []
    prompt = (stem + rng.choices(range(VOCAB), k=length))[:length]
    stop_ids = frozenset({0} if rng.random() < 0.3 else ())
    sampling = SamplingParams(max_new_tokens=rng.randint(0, context - length), seed=rng.randrange(3), stop_ids=stop_ids)
    extras = ExtrasQuery(logprobs=LogprobQuery(prompt_from=rng.randint(1, length))) if rng.random() < 0.3 else None
    priority = rng.choice([0, 0, 0, 1, 2])
    salt = rng.choice(["", "", "salt"])
    return EngineRequest(
        id=request_id,
        packed_prompt=array("i", prompt).tobytes(),
        sampling=sampling,
        extras=extras,
        cache_salt=salt,
        report_every=rng.randrange(3),
        priority=priority,
    )


def prompt_of(request):
    return array("i", request.packed_prompt).tolist()


def check_random_traffic(harness, rng, requests):
    groups, context = harness.runner.groups, harness.runner.capacity.context
    submitted, expected, aborted = [], [], set()
    while len(submitted) < requests:
        commands = []
        while rng.random() < 0.4:
            conversations = [prompt_of(each) + output for each, output in zip(submitted, expected, strict=True)]
            submitted.append(random_request(rng, len(submitted), context, conversations))
            expected.append(expected_output(groups, prompt_of(submitted[-1]), submitted[-1].sampling, harness.scaling))
            commands.append(submitted[-1])
        if submitted and rng.random() < 0.08:
            commands.append(Abort(rng.choice(submitted).id))
            aborted.add(commands[-1].id)
        if rng.random() < 0.02:
            commands.append(ControlRequest(0, FlushCache()))
        harness.step(*commands)
    harness.drain()
    check_outcomes(harness, submitted, expected, aborted)


def check_outcomes(harness, submitted, expected, aborted):
    groups = harness.runner.groups
    assert sorted(harness.finished) == list(range(len(submitted)))
    for each, output in zip(submitted, expected, strict=True):
        tokens, finish = harness.tokens(each.id), harness.outputs[each.id][-1].finish
        if finish.reason == "abort":
            assert each.id in aborted and tokens == output[: len(tokens)]
            continue
        assert tokens == output
        assert finish.reason == ("stop" if output and output[-1] in each.sampling.stop_ids else "length")
        scored = range(each.extras.logprobs.prompt_from, len(prompt_of(each))) if each.extras else ()
        extras = [output.extras for output in harness.outputs[each.id] if output.extras]
        scores = [score.logprob for part in extras for score in part.prompt_logprobs]
        prompt = prompt_of(each)
        rope_length = scaled_length(harness.scaling, prompt, prompt)
        assert scores == [expected_next(groups, prompt[:at], each.sampling.seed, rope_length) for at in scored]

    cache = harness.scheduler.cache
    assert all(pool.available == pool.size for pool in cache.pools + (cache.host.pools if cache.host else []))
    cache.flush()
    assert not cache.tree.root.children and not cache.tree.root.lock_ref


@pytest.mark.parametrize("part", slow_except(range(3), 0))
@settings(max_examples=200, deadline=None)
@given(capacities, st.sampled_from(["fcfs", "lpm"]), st.booleans(), st.sampled_from([0, 0, 0.5, 1]), st.integers())
def test_every_request_gets_its_own_tokens_and_every_page_comes_back(part, capacity, policy, reuse, readiness, seed):
    rng = random.Random(f"{part} {seed}")
    cost = rng.choice([None, CostModel(token=0.01, pair=0.001)])
    host = (
        host_config(capacity, rng.choice([1, 4, 40]), rng.choice([1, 3, 99])) if reuse and rng.random() < 0.7 else None
    )
    original = rng.randint(1, capacity.context)
    scalings = [LengthScaling(original, grows=True), LengthScaling(original, grows=False, recomputes=True)]
    scaling = rng.choice([None, None, *scalings])
    harness = Harness(
        capacity, policy, reuse, is_ready=lambda: rng.random() < readiness, cost=cost, host=host, scaling=scaling
    )
    check_random_traffic(harness, rng, requests=12)


@rotate()
@pytest.mark.parametrize("group", [SlidingWindowGroup(20), STATE])
@pytest.mark.parametrize("host_pages", [0, 60])
def test_nothing_leaks_from_200_mixed_requests_with_aborts_on_a_tiny_pool(group, host_pages):
    tiny = capacity(groups=(FULL, group), pages=5, page_size=16, step_tokens=24, drafts=2)
    harness = Harness(tiny, host=host_config(tiny, host_pages, step_pages=2) if host_pages else None)
    check_random_traffic(harness, random.Random(0), requests=200)
    assert harness.scheduler.load().preemptions > 0
    assert any(outputs[-1].host_tokens for outputs in harness.outputs.values()) == bool(host_pages)
    assert not list(harness.scheduler.requests)
