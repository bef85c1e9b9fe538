from typing import Protocol

from torch import Tensor


class Drafter(Protocol):
    def propose(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """From tokens [R, n], padded past `lengths`, to drafts [R, k] and how many of them are promising [R].

        All k drafts must be in the vocabulary, promising or not. This runs on the device and must not wait for it.
        """
