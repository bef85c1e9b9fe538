"""What goes down from the scheduler to the runner, and what comes back."""

from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.config.lora import LoRAAdapter
from headrace.contract.messages import Finish
from headrace.contract.multimodal import MultiModalItem
from headrace.contract.sampling import Logprob, LogprobQuery, SamplingParams

NOT_A_NUMBER = Finish(
    "abort", "The model's output for this request is NaN. If it runs in float16, try --dtype bfloat16.", 500
)


class LengthScaling(Struct, frozen=True):
    """Dynamic RoPE or LongRoPE. As in transformers, a token is scaled for the sequence that it is first computed in.

    That is the whole prompt, and for a later token the sequence that ends with it.
    """

    original: int  # up to this length, all sequences are scaled alike
    grows: bool  # each further length has a scaling of its own; otherwise they share one
    recomputes: bool = False  # a sequence that outgrows the original length is computed again, like a new prompt

    def rope_length(self, prompt_length: int) -> int:
        """Prompts for which this is equal can share pages."""
        if prompt_length <= self.original:
            return 0
        return prompt_length if self.grows else self.original + 1


class NewRequest(Struct, frozen=True):
    """A request takes a slot. After a preemption, `tokens` includes what it has generated."""

    slot: int
    packed_tokens: bytes  # int32, since a list of a long prompt takes milliseconds to convert
    prompt_length: int
    computed: int  # leading tokens whose keys and values its pages already hold
    sampling: SamplingParams
    logprobs: LogprobQuery | None
    media: tuple[MultiModalItem, ...] = ()  # with their features
    adapter: int = 0  # its place on the device; 0 is none
    rope_length: int = 0  # RoPE is scaled as if its sequence were at least so long

    @property
    def tokens(self) -> NDArray[np.int32]:
        return np.frombuffer(self.packed_tokens, np.int32)


class PageTableUpdate(Struct, frozen=True, array_like=True):
    """Sets a run of entries in one slot's page table."""

    group: int
    slot: int
    first: int
    pages: list[int]


class PromptSpan(Struct, frozen=True):
    """Tokens of a row, counted from the row's start, at which the prompt's next token is to be scored."""

    row: int
    first: int
    count: int


class SharedPrefix(Struct, frozen=True):
    """Rows that decode, and whose first `length` tokens are the same. A row is in at most one."""

    rows: list[int]
    length: int


class Step(Struct, frozen=True):
    """Row i computes the next `counts[i]` tokens of `slots[i]`, and samples after its last `samples[i]` of them.

    A row with k + 1 samples verifies k drafts. Where a row starts is not said, since only the device knows.
    """

    slots: list[int]
    counts: list[int]
    samples: list[int]
    ends: list[int]  # the row will have no more tokens computed than this
    joins: list[NewRequest] = []
    page_writes: list[PageTableUpdate] = []
    prompt_spans: list[PromptSpan] = []
    drafts: dict[int, list[int]] = {}  # by row: drafts from the host, to verify in place of the drafter's
    shared: list[SharedPrefix] = []  # only a hint, so that attention can read those keys once
    finished_slots: list[int] = []  # slots whose requests had media, and left before these joins
    adapters: dict[int, LoRAAdapter] = {}  # by place: those to bring to the device first
    proposing: list[int] = []  # rows to draft for once they have sampled; their pages reach `depth` past their ends
    depth: int = 0
    padded: tuple[int, int, int, int] | None = None  # the largest extent of all lanes; this one may then have no rows

    @property
    def outputs(self) -> int:
        """The tokens whose last hidden state is needed."""
        return sum(self.samples) + sum(span.count for span in self.prompt_spans)

    @property
    def extent(self) -> tuple[int, int, int, int]:
        """Its tokens, its rows, the tokens of the widest row, and its outputs, of which a pass has at least one."""
        return self.padded or (sum(self.counts), len(self.counts), max(self.counts), max(self.outputs, 1))


class StepResult(Struct, frozen=True):
    """Lists have an entry for each row, and dictionaries are keyed by row."""

    tokens: list[list[int]]  # the accepted drafts and one token more; empty where nothing was sampled
    drafts: dict[int, list[int]] = {}  # what now follows those tokens on the device, `Step.depth` of them
    num_valid_drafts: dict[int, int] = {}  # how many of the drafts are worth verifying
    scores: dict[int, list[Logprob]] = {}  # one for each token
    prompt_scores: dict[int, list[Logprob]] = {}
    failures: dict[int, Finish] = {}  # the row's request cannot go on after its tokens


class Masks(NamedTuple):
    """The tokens that grammars allow. Samples are numbered through the step, row after row."""

    samples: list[int]
    bits: NDArray[np.int32]  # a row for each of them: one bit a token, lowest first


class PendingResult(Protocol):
    def ready(self) -> bool: ...

    def wait(self) -> StepResult: ...


class Runner(Protocol):
    """`forward` and `sample` only enqueue work, and the device does it in order.

    A pipeline of n stages may be given n steps before the first of them is sampled.
    """

    mask_space: NDArray[np.int32]  # host memory for a step's masks, which the device can read without a further copy

    def forward(self, step: Step) -> None: ...

    def sample(self, step: Step, masks: Masks | None) -> PendingResult: ...

    def expert_load(self) -> dict[int, list[int]]:
        """For each layer that has experts, the tokens that each has had."""
