"""`DPController` over scripted replicas, for sequences of events that real ones cannot be made to follow."""

import asyncio

import msgspec
import pytest

from headrace.config.server_args import Flags
from headrace.contract.control import GetExpertLoad, GetLoad, InitGroup, PauseGeneration, ReleaseMemory
from headrace.contract.kv_transfer import Bootstrap
from headrace.contract.messages import (
    Abort,
    ControlRequest,
    ControlResponse,
    EngineDead,
    EngineInfo,
    EngineOutputs,
    EngineRequest,
    EngineState,
    Finish,
    RequestOutput,
)
from headrace.contract.sampling import SamplingParams
from headrace.contract.stats import SchedulerStats
from headrace.router.dp_controller import DPController

READY = EngineInfo(
    device="cpu",
    dtype="float32",
    kernels="cpu",
    vocab_size=270,
    hidden_size=72,
    routed_experts=0,
    logits_processors=[],
    context_length=1024,
    page_size=16,
    max_total_tokens=4096,
    max_running_requests=32,
    chunked_prefill_size=256,
)
IDLE = SchedulerStats(
    running=0, waiting=0, used_tokens=0, cached_tokens=0, usage=0.0, preemptions=0, drafted_tokens=0, accepted_drafts=0
)


class Link(list):
    killed = False

    def send(self, commands):
        self.extend(commands)

    def kill(self):
        self.killed = True


class Harness:
    def __init__(self, replicas=2, ready=True, **flags):
        self.links, self.events = [Link() for _ in range(replicas)], []
        controller = DPController(Flags(model_path="", dp_size=replicas, **flags), self.links, self.events.append)
        self.send, self.receive = controller.send, controller.receive
        for index in range(replicas if ready else 0):
            self.receive(index, READY)

    def delivered(self, field):
        return [each for event in self.events if isinstance(event, EngineOutputs) for each in getattr(event, field)]

    def errors(self):
        return {
            each.id: each.finish.message for each in self.delivered("outputs") if each.finish and each.finish.status
        }


def request(number, **fields):
    return EngineRequest(id=number, packed_prompt=b"\0" * 256, sampling=SamplingParams(max_new_tokens=8), **fields)


def on_a_loop(test):
    return lambda: asyncio.run(test())


@on_a_loop
async def test_only_a_request_that_has_produced_nothing_and_is_not_pinned_moves_and_only_once():
    harness = Harness(replicas=3)
    harness.send([request(0), request(1), request(2), request(3, dp_rank=0), Abort(2)])
    harness.receive(0, EngineOutputs(outputs=[RequestOutput(id=1, tokens=[7])]))
    harness.receive(0, EngineDead("It was killed."))
    assert harness.links[0].killed and harness.links[1:] == [[request(0)], []]
    assert harness.errors() == dict.fromkeys([1, 2, 3], "Replica 0 has failed. It was killed.")
    harness.receive(1, EngineDead("So was this."))
    assert harness.links[2] == [] and "Replica 1" in harness.errors()[0]

    harness.send([request(4, dp_rank=1)])
    await asyncio.sleep(0)
    assert "routed_dp_rank 1 names a replica that has failed" in harness.errors()[4]
    assert not any(isinstance(event, EngineDead) for event in harness.events)
    harness.receive(2, EngineDead("And the last."))
    assert harness.events[-1] == EngineDead("Replica 2 has failed. And the last.")


@on_a_loop
async def test_samples_that_await_the_same_pages_stay_together_and_await_none_after_a_move():
    harness = Harness()
    harness.send([request(number, bootstrap=Bootstrap("127.0.0.1", 1, 2, "")) for number in range(20)])
    assert list(map(len, harness.links)) == [20, 0]
    harness.receive(0, EngineDead(""))
    assert harness.links[1] == list(map(request, range(20)))


@on_a_loop
async def test_a_silent_replica_is_given_up_but_an_idle_one_is_not():
    harness = Harness(watchdog_timeout=0.1)
    harness.send([request(0)])
    while not harness.links[1]:
        await asyncio.sleep(0.01)
    harness.receive(1, EngineOutputs(outputs=[RequestOutput(id=0, tokens=[7], finish=Finish("length"))]))
    await asyncio.sleep(0.2)
    assert [link.killed for link in harness.links] == [True, False] and not harness.errors()


@on_a_loop
async def test_a_stats_request_is_answered_without_a_replica_that_dies_before_its_reply():
    harness = Harness(replicas=3)
    harness.send([ControlRequest(5, GetLoad()), ControlRequest(6, GetExpertLoad())])
    busy = msgspec.structs.replace(IDLE, running=3)
    harness.receive(2, EngineOutputs(replies=[ControlResponse(5, {0: busy}), ControlResponse(6, {0: [1, 2]})]))
    harness.receive(0, EngineOutputs(replies=[ControlResponse(5, {0: IDLE}), ControlResponse(6, {0: [10, 20]})]))
    assert not harness.delivered("replies")
    harness.receive(1, EngineDead(""))
    loads, experts = harness.delivered("replies")
    assert list(loads.result.items()) == [(0, IDLE), (2, busy)]
    assert experts == ControlResponse(6, {0: [11, 22]})


@on_a_loop
async def test_no_replica_releases_its_memory_unless_all_are_idle():
    harness = Harness()
    for call, running in enumerate((1, 0)):
        harness.send([ControlRequest(call, ReleaseMemory())])
        for index, load in enumerate((IDLE, msgspec.structs.replace(IDLE, running=running))):
            harness.receive(index, EngineOutputs(replies=[ControlResponse(call, {0: msgspec.to_builtins(load)})]))
    [refusal] = harness.delivered("replies")
    assert refusal.id == 0 and "cannot be released" in refusal.error
    assert [[each.id for each in link if each.call == ReleaseMemory()] for link in harness.links] == [[1], [1]]


@on_a_loop
async def test_tokens_arrive_under_the_version_of_their_own_replica():
    harness = Harness(weight_version="old")
    harness.send([request(0, dp_rank=0), request(1, dp_rank=1)])
    harness.receive(0, EngineOutputs(outputs=[RequestOutput(id=0, tokens=[1])], engine_state=EngineState("new")))
    for replica, token in ((0, 2), (1, 3), (0, 4)):
        harness.receive(replica, EngineOutputs(outputs=[RequestOutput(id=replica, tokens=[token])]))
    assert harness.events[-1].engine_state.weight_version == "old"
    harness.receive(1, EngineOutputs(outputs=[RequestOutput(id=1, tokens=[5])], engine_state=EngineState("new")))
    versions, current = {}, "old"
    for outputs in harness.events[1:]:  # as the front end reads them
        versions |= {output.tokens[0]: current for output in outputs.outputs}
        current = outputs.engine_state.weight_version
    assert (versions, current) == ({1: "old", 2: "new", 3: "old", 4: "new", 5: "old"}, "new")


@on_a_loop
async def test_replicas_take_consecutive_ranks_in_a_group_and_dp_ranks_pin_to_their_replica():
    harness = Harness(tp_size=4, attn_dp_size=2)
    for call, size in ((0, 8), (1, 9)):
        harness.send(
            [ControlRequest(call, InitGroup(master_address="127.0.0.1", master_port=1, rank_offset=1, world_size=size))]
        )
    await asyncio.sleep(0)
    assert harness.delivered("replies")[0].error == "The replicas take the ranks 1 to 8, but world_size is 8."
    assert [[each.call.rank_offset for each in link if isinstance(each, ControlRequest)] for link in harness.links] == [
        [1],
        [5],
    ]
    harness.send([request(rank, dp_rank=rank) for rank in range(4)])
    assert [[each.id for each in link if isinstance(each, EngineRequest)] for link in harness.links] == [[0, 1], [2, 3]]


@on_a_loop
async def test_a_control_request_that_only_some_refuse_says_so():
    harness = Harness()
    harness.send([ControlRequest(0, PauseGeneration())])
    harness.receive(0, EngineOutputs(replies=[ControlResponse(0)]))
    harness.receive(1, EngineOutputs(replies=[ControlResponse(0, error="No.")]))
    assert (
        harness.delivered("replies")[0].error
        == "The replicas now differ: [0] have applied this, but 1 has refused. No."
    )


@pytest.mark.parametrize("second", [msgspec.structs.replace(READY, context_length=512), EngineDead("No memory.")])
def test_it_starts_only_if_all_do_and_with_the_smallest_limits(second):
    harness = Harness(ready=False)
    harness.receive(0, READY)
    assert not harness.events
    harness.receive(1, second)
    assert harness.events[0] == (
        second if isinstance(second, EngineInfo) else EngineDead("Replica 1 has failed. No memory.")
    )
