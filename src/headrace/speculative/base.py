"""What the runner needs of a drafter, and of the layers that one may have."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from headrace.layers import KVCacheLayer, MatrixWeight, MoE, Shardable, Weight
from headrace.ops import Batch, Ops


class Drafter(Protocol):
    def warm_up(self, records: bool) -> None: ...

    def propose(self, slots: Sequence[int], depth: int) -> Tensor:
        """Writes at least `depth` drafts after each slot's newest token, in the token table.

        Returns [slots, 1 + depth]: how many are promising, and then the drafts. All must be in the vocabulary,
        promising or not. This runs on the device and must not wait for it.
        """


class DraftModel(ABC):
    """Its layers are more readers of the target's pages. What they keep at a position depends on no later token.

    So a page is right for every request that has its tokens, and the scheduler need not know of them.
    """

    ops: Ops
    weights: list[Weight]  # without those that it borrows from the target
    blocks: Sequence[Shardable]  # likewise
    kv_layers: Sequence[KVCacheLayer]
    moes: Sequence[MoE]
    head: MatrixWeight
    taps: tuple[int, ...] = ()  # the depths at which it reads the target's hidden states, as in `Batch.taps`

    @abstractmethod
    def follow(self, token_ids: Tensor, tapped: Tensor, batch: Batch) -> None:
        """Fills its caches for a batch that the target has just run. `tapped` has the taps side by side."""

    @abstractmethod
    def predict(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Logits, by the target's ids, after one further token in each row. `follow` will overwrite what this keeps."""

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def token_multiplies(self) -> int:
        """For one draft."""
        matrices = (each for each in self.weights if isinstance(each, MatrixWeight) and each is not self.head)
        products = [each for each in matrices if "embed_tokens" not in next(iter(each.shapes))]
        return sum(each.used * each.outputs * each.inputs for each in (*products, self.head))
