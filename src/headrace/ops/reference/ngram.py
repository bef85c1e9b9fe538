"""Reference n-gram drafting (prompt lookup)."""

import torch
from torch import Tensor


def ngram_propose(text: Tensor, drafts: int, shortest: int, longest: int) -> Tensor:
    """One row's proposal. `text` has space for the drafts at its end."""
    length = len(text) - drafts
    padded = torch.nn.functional.pad(text[:length], (longest, 0), value=-1)
    runs = padded.unfold(0, longest, 1)  # run i ends before token i
    sizes = (runs[:-1] == runs[-1]).flip(1).cumprod(1).sum(1)
    size, source = divmod(int((sizes * length + torch.arange(length, device=text.device)).max()), length)
    text[length:] = text[source + torch.arange(drafts, device=text.device) % (length - source)]
    return torch.cat([text.new_tensor([drafts * (size >= shortest)]), text[length:]])
