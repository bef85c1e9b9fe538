"""The scheduler-runner interface: `Step` goes to the runner, and `StepResult` comes back."""

from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.config.lora import LoRAAdapter
from headrace.contract.extras import Extras, ExtrasQuery
from headrace.contract.messages import Finish
from headrace.contract.multimodal import MultiModalItem
from headrace.contract.sampling import SamplingParams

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


class NewRequest(Struct, frozen=True, kw_only=True, gc=False):
    """A new or resumed request, and its slot. After a preemption, `tokens` includes what it has generated."""

    slot: int
    packed_tokens: bytes  # int32, since a list of a long prompt takes milliseconds to convert
    prompt_length: int
    computed: int  # leading tokens whose keys and values its pages already hold
    sampling: SamplingParams
    extras: ExtrasQuery | None
    media: tuple[MultiModalItem, ...] = ()  # with their embeddings
    adapter: int = 0  # its LoRA slot; 0 is none
    rope_length: int = 0  # RoPE is scaled as if its sequence were at least so long
    num_type1_tokens: int = 0  # the prompt's last, with BERT's token type 1
    encoder_writes: dict[int, int] = {}  # by the first page of an `EncoderSequence`: the first row that is not cached

    @property
    def tokens(self) -> NDArray[np.int32]:
        return np.frombuffer(self.packed_tokens, np.int32)


class PageTableUpdate(Struct, frozen=True, array_like=True, gc=False):
    """Sets a run of entries in one slot's page table."""

    group: int
    slot: int
    first: int
    pages: list[int]


class PromptSpan(Struct, frozen=True):
    """The tokens of a row, counted from its start, that are not sampled after but have `Extras`."""

    row: int
    first: int
    count: int


class SharedPrefix(Struct, frozen=True):
    """A cascade attention group: decoding rows whose first `length` tokens are equal. A row is in at most one."""

    rows: list[int]
    length: int


class Step(Struct, frozen=True, kw_only=True):
    """Row i computes the next `query_lens[i]` tokens of `slots[i]`, and samples after the last `samples[i]`.

    A row with k + 1 samples verifies k drafts. A row's start position is omitted: only the device knows it.
    """

    slots: list[int]
    query_lens: list[int]
    samples: list[int]
    ends: list[int]  # an upper bound on the row's computed tokens after this step
    new_requests: list[NewRequest] = []
    page_table_updates: list[PageTableUpdate] = []
    prompt_spans: list[PromptSpan] = []
    drafts: dict[int, list[int]] = {}  # by row: jump-forward tokens, to verify in place of the drafter's
    shared: list[SharedPrefix] = []  # only a hint, so that attention can read those keys once
    finished_slots: list[int] = []  # freed slots of multimodal requests; handled before the new requests
    adapters: dict[int, LoRAAdapter] = {}  # by LoRA slot: those to load before the forward pass
    proposing: list[int] = []  # rows to draft for after sampling; their pages reach `depth` past their ends
    depth: int = 0  # draft tokens to propose for each of those
    padded: tuple[int, int, int, int] | None = None  # the largest extent over DP-attention ranks; rows may be empty
    id: int = 0  # the loop numbers its steps from 1

    @property
    def outputs(self) -> int:
        """The number of tokens whose final hidden state is needed."""
        return sum(self.samples) + sum(span.count for span in self.prompt_spans)

    @property
    def extent(self) -> tuple[int, int, int, int]:
        """(tokens, rows, longest query, outputs). A forward pass has at least one output."""
        return self.padded or (sum(self.query_lens), len(self.query_lens), max(self.query_lens), max(self.outputs, 1))


class StepResult(Struct, frozen=True, kw_only=True):
    """Lists have an entry for each row, and dictionaries are keyed by row."""

    tokens: list[list[int]]  # the accepted drafts and one token more; empty where nothing was sampled
    drafts: dict[int, list[int]] = {}  # the next `Step.depth` draft tokens, which are already on the device
    num_valid_drafts: dict[int, int] = {}  # how many of the drafts are worth verifying
    extras: dict[int, Extras] = {}
    failures: dict[int, Finish] = {}  # the row's request ends with this error, after its tokens


class Masks(NamedTuple):
    """Grammar bitmasks. Samples are numbered through the step, row after row."""

    samples: list[int]
    bits: NDArray[np.int32]  # a row for each of them: one bit a token, lowest first


class PendingResult(Protocol):
    def ready(self) -> bool: ...

    def wait(self) -> StepResult: ...


class Runner(Protocol):
    """`forward` and `sample` only enqueue work, and the device does it in order.

    A pipeline of n stages may be given n steps before the first of them is sampled.
    """

    mask_space: NDArray[np.int32]  # host buffer for a step's bitmasks, which the device reads with no further copy

    def forward(self, step: Step) -> None: ...

    def sample(self, step: Step, masks: Masks | None) -> PendingResult: ...

    def expert_load(self) -> dict[int, list[int]]:
        """For each MoE layer, the number of tokens routed to each expert."""
