"""The Gloo KV transport, when the peer fails while the two connect or while pages are sent."""

import os
import re
import signal
from concurrent.futures import Future

import pytest
import torch

from headrace.contract.kv_transfer import TransferSpec
from headrace.distributed import GlooKVTransport
from tests.support.engines import wait_until
from tests.support.forks import CONTEXT
from tests.support.ranks import loopback_store

HUNG_UP = "Connection (was likely closed|closed by peer|reset by peer)|Broken pipe"


def carry(port, sends, page, timeout=30):
    transfer_spec, outcome = TransferSpec("127.0.0.1", port, "ticket", "127.0.0.1", sends, []), Future()
    GlooKVTransport("place", timeout).transfer(transfer_spec, [page], lambda: None, outcome)
    return outcome


def carry_a_large_page(port, sends, victim=None):
    """The side that receives kills the process `victim`, by default its own, once the page has begun to come."""
    page = torch.full([1 << 25], float(sends))
    outcome = carry(port, sends, page)
    if not sends:
        while not (page[0] or outcome.done()):
            pass
        os.kill(victim or os.getpid(), signal.SIGKILL)
    return outcome.result(15)


def test_a_transfer_leaves_nothing_in_the_store():
    store, received = loopback_store(), torch.zeros(5)
    outcomes = [carry(store.port, True, torch.arange(5.0)), carry(store.port, False, received)]
    assert [each.result(10) for each in outcomes] == [None, None] and received.tolist() == [0, 1, 2, 3, 4]
    wait_until(lambda: store.num_keys() == 0, seconds=10)


def test_a_side_that_nobody_joins_gives_up_at_the_timeout():
    store = loopback_store()
    assert carry(store.port, False, torch.zeros(5), timeout=0.3).result(10) == "the other side did not connect in time"


@pytest.mark.parametrize("waits", [False, True])
def test_a_store_that_goes_is_noticed_long_before_the_timeout(waits):
    stores = [loopback_store()]
    port = stores[0].port
    if not waits:
        stores.clear()
    outcome = carry(port, False, torch.zeros(5))
    wait_until(lambda: not stores or stores[0].num_keys())
    stores.clear()
    assert re.search(f"{HUNG_UP}|Connection refused" if waits else "Connection refused", outcome.result(10))


@pytest.mark.parametrize("sends", [False, True])
def test_a_peer_that_is_killed_halfway_through_a_page_is_noticed_long_before_the_timeout(sends):
    store = loopback_store()
    peer = CONTEXT.Process(target=carry_a_large_page, args=(store.port, not sends), daemon=True)
    peer.start()
    wait_until(store.num_keys, seconds=120)
    failure = carry_a_large_page(store.port, sends, peer.pid)
    assert failure is None or re.search(HUNG_UP, failure)  # on a busy machine, all may have passed first
    peer.join()
