from typing import Protocol

from torch import Tensor


class Drafter(Protocol):
    def propose(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """From each row's tokens, [R, n] and padded past `lengths`, to its drafts [R, k] and how many are promising [R].

        All k drafts must be in the vocabulary, promising or not. This runs on the device and must not wait for it.
        """
