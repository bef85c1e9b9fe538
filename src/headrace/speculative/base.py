"""The interfaces of speculative decoding: a drafter, and the draft model that it may run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from headrace.layers import KVCacheLayer, MatrixWeight, MoE, Shardable, Weight
from headrace.ops import Batch, Ops


class Drafter(Protocol):
    def warm_up(self, capture: bool) -> None: ...

    def propose(self, slots: Sequence[int], depth: int) -> Tensor:
        """Writes at least `depth` drafts after each slot's newest token, in the token table.

        Returns [slots, 1 + depth]: how many drafts are valid, and then the drafts. All must be in the vocabulary,
        valid or not. This runs on the device and must not wait for it.
        """


class DraftModel(ABC):
    """Its layers keep their KV in the target's pages. What they store at a position depends on no later token.

    So a page is right for every request that has its tokens, and the scheduler need not know of them.
    """

    ops: Ops
    weights: list[Weight]  # without those that it borrows from the target
    blocks: Sequence[Shardable]  # likewise
    kv_layers: Sequence[KVCacheLayer]
    moes: Sequence[MoE]
    head: MatrixWeight
    aux_layers: tuple[int, ...] = ()  # it reads the target's hidden states after so many layers

    @abstractmethod
    def extend(self, token_ids: Tensor, aux_hidden: Tensor, batch: Batch) -> None:
        """Draft extend: fills its KV cache for a batch that the target has just run.

        `aux_hidden` is the target's hidden states at `aux_layers`, concatenated.
        """

    @abstractmethod
    def predict(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Logits by the target's ids, after one more token in each row. `extend` overwrites the KV that this stores."""

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def token_macs(self) -> int:
        """MACs for one draft token."""
        matrices = (each for each in self.weights if isinstance(each, MatrixWeight) and each is not self.head)
        gemms = [each for each in matrices if "embed_tokens" not in next(iter(each.shapes))]
        return sum(each.used * each.outputs * each.inputs for each in (*gemms, self.head))
