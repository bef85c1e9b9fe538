"""A control call is one struct, from its route's body to the engine's process and back."""

import pytest
from msgspec import msgpack

from headrace.contract import control
from headrace.contract.messages import Command, ControlRequest, ControlResponse
from headrace.contract.stats import SchedulerStats
from headrace.errors import RequestError
from headrace.frontend.protocol.control import body_for
from headrace.frontend.protocol.fields import parse

GROUP = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
BROADCASTS = {"names": ["a"], "dtypes": ["float32"], "shapes": [[2, 3]]}
FIELDS = {
    control.UpdateFromDisk: {"model_path": "a"},
    control.UpdateFromTensors: {"named_tensors": [("a", 1)]},
    control.UpdateFromGroup: BROADCASTS,
    control.UpdateVersion: {"new_version": "2"},
    control.InitGroup: GROUP,
    control.StartProfile: {"profile_prefix": "हिंदी"},  # it has combining marks
    control.LoadLoRARequest: {"lora_name": "a", "lora_path": "b", "pinned": True},
    control.UnloadLoRARequest: {"lora_name": "a"},
}
CALLS = [each for each in vars(control).values() if isinstance(each, type) and control.ControlCall in each.__mro__[1:]]


@pytest.mark.parametrize("kind", CALLS)
def test_what_a_body_accepts_reaches_the_engines_process_unchanged(kind):
    given = FIELDS.get(kind, {})
    sent = ControlRequest(7, parse(body_for(kind), given | {"unknown": 1}).call())
    received = msgpack.decode(msgpack.encode(sent), type=Command)
    assert received == sent and type(received.call) is kind
    assert {name: getattr(received.call, name) for name in given} == given


@pytest.mark.parametrize(
    ("kind", "wrong", "cause"),
    [
        (control.InitGroup, {"master_port": 65536}, "master_port: .* 65535"),
        (control.InitGroup, {"world_size": 1}, "below world_size"),
        (control.UpdateFromGroup, {"shapes": [[-1]]}, r"shapes\.0\.0"),
        (control.UpdateFromGroup, {"selector": "draft"}, "selector is not supported"),
        (control.StartProfile, {"num_steps": 0}, "num_steps"),
        (control.StartProfile, {"profile_id": "../a"}, "profile_id"),
        (control.LoadLoRARequest, {"load_inplace": True}, "load_inplace is not supported"),
    ],
)
def test_a_body_has_the_bounds_and_refusals_of_its_struct(kind, wrong, cause):
    with pytest.raises(RequestError, match=cause):
        parse(body_for(kind), FIELDS[kind] | wrong).call()


def test_a_result_has_its_type_again_after_the_socket():
    counts = dict.fromkeys(("waiting", "used_tokens", "cached_tokens", "preemptions", "drafted_tokens"), 0)
    loads = {0: SchedulerStats(running=3, usage=0.5, accepted_drafts=0, **counts)}
    response = msgpack.decode(msgpack.encode(ControlResponse(7, loads)), type=ControlResponse)
    assert control.GetLoad().read_result(response.result) == loads
