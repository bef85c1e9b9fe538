"""A test harness: the real engine loop and scheduler over the fake runner."""

from array import array
from collections import defaultdict

from headrace.contract.kv_cache import EngineLimits, fewest_window_pages
from headrace.contract.kv_transfer import HostCacheConfig
from headrace.contract.messages import EngineRequest
from headrace.contract.sampling import SamplingParams
from headrace.engine import EngineLoop, WeightVersion
from headrace.grammar import GrammarCompiler
from headrace.scheduler import Scheduler
from tests.support.fake_runner import FULL, FakeRunner


def capacity(groups=(FULL,), pages=64, page_size=4, slots=8, step_tokens=64, drafts=0, scarce_windows=False):
    sizes = (page_size, slots, step_tokens)
    if not scarce_windows:
        return EngineLimits(tuple(groups), pages, *sizes, pages * page_size, drafts, step_drafts=8)
    fewest = fewest_window_pages(groups, page_size, step_tokens)
    return EngineLimits(tuple(groups), fewest + pages, *sizes, (fewest + pages) * page_size, drafts, 8, fewest)


def host_config(capacity, pages, step_pages=1000, keeps=True):
    return HostCacheConfig((pages,) * len(capacity.groups), step_pages, keeps)


def submit(request_id, prompt, new_tokens=1, **fields):
    return EngineRequest(
        id=request_id,
        packed_prompt=array("i", prompt).tobytes(),
        sampling=SamplingParams(max_new_tokens=new_tokens),
        **fields,
    )


class Harness:
    """The real loop and scheduler over the fake runner. Page ownership is audited after every step."""

    def __init__(
        self, capacity, policy="fcfs", reuse_prefixes=True, overlap=True, is_ready=lambda: False, cost=None, host=None,
        kv_connector=lambda *_: None, scaling=None, lora_slots=None, encoder=None,
    ):  # fmt: skip
        self.runner = FakeRunner(capacity, is_ready)
        self.scheduler = Scheduler(
            capacity,
            lora_slots=lora_slots,
            policy=policy,
            reuse_prefixes=reuse_prefixes,
            cost=cost,
            host=host,
            offloader=self.runner,
            length_scaling=scaling,
        )
        self.scaling = scaling
        self.outputs = defaultdict(list)
        self.finished = []
        weight_version = WeightVersion()
        self.kv_connector = kv_connector([self.scheduler], weight_version)
        self.loop = EngineLoop(
            self.scheduler,
            self.runner,
            GrammarCompiler(None),
            self.receive,
            overlap=overlap,
            encoder=encoder,
            kv_connector=self.kv_connector,
            weight_version=weight_version,
        )

    def receive(self, outputs):
        for output in outputs.outputs:
            assert output.id not in self.finished
            self.outputs[output.id].append(output)
            if output.finish:
                self.finished.append(output.id)

    def step(self, *commands):
        self.loop.step(commands)
        transfers = self.kv_connector.pages_in_transfer() if self.kv_connector else ()
        self.scheduler.cache.audit(
            (allocation.request_pages for allocation in self.scheduler.running.values()), transfers
        )

    def drain(self, *commands):
        self.step(*commands)
        for _ in range(20_000):
            if self.scheduler.idle:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def tokens(self, request_id):
        return [token for output in self.outputs[request_id] for token in output.tokens]

    def cached(self, request_id):
        return self.outputs[request_id][-1].cached_tokens
