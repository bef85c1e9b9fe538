"""Cross-attention: how a prompt's encoder outputs lie in its page table, and which of them each token sees.

A token sees the last item at or before itself, and those directly before that one. Before the first item it sees them
all, padding included: Mllama was trained with a mask that is lifted where it would hide everything.

The order of keys does not matter to attention. So they are arranged in sequences, each starting a page, such that every
token sees the beginning of one.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from headrace.contract.multimodal import MultiModalItem


class EncoderSlice(NamedTuple):
    key: bytes  # of an item
    rows: range  # of its encoder's output


class EncoderSequence(NamedTuple):
    slices: tuple[EncoderSlice, ...]  # they alone determine what its pages hold
    pages: range  # its entries in the page table
    read_until: int  # no token from this position on sees it


class EncoderView(NamedTuple):
    """The tokens at `positions` see the first `length` rows of the sequence that starts at `first_page`."""

    positions: range
    first_page: int
    length: int
    after_item: bool  # they stand at or after the prompt's first item


class EncoderLayout(NamedTuple):
    sequences: list[EncoderSequence]
    views: list[EncoderView]  # one for every position, in order

    @classmethod
    def of(cls, media: Sequence[MultiModalItem], page_size: int) -> "EncoderLayout":
        """There is a sequence for each run of adjacent items, which must have their embeddings."""
        layout, first_page = cls([], []), 0
        starts = [*(item.span.start for item in media), sys.maxsize]
        real, padding = zip(*map(_slices, media), strict=True)
        for run in _adjacent_runs(media):
            slices = real[run.start : run.stop]
            if run.start == 0 and starts[0] > 0:  # the first run is the beginning of what the text before it sees
                slices = real + padding
                layout.views.append(EncoderView(range(starts[0]), first_page, _length(slices), after_item=False))
            for index in run:
                positions, length = range(starts[index], starts[index + 1]), _length(real[run.start : index + 1])
                layout.views.append(EncoderView(positions, first_page, length, after_item=True))
            pages = range(first_page, first_page + -(-_length(slices) // page_size))
            layout.sequences.append(EncoderSequence(slices, pages, read_until=starts[run.stop]))
            first_page = pages.stop
        return layout


def _slices(item: MultiModalItem) -> tuple[EncoderSlice, EncoderSlice]:
    """The item's real rows, and its padding."""
    assert item.embeds is not None
    length, real = item.embeds.cross_attn_length, item.embeds.cross_attn_length - item.embeds.padding
    return EncoderSlice(item.key, range(real)), EncoderSlice(item.key, range(real, length))


def _adjacent_runs(media: Sequence[MultiModalItem]) -> list[range]:
    """The indices of the items, split wherever text stands between two."""
    firsts = [0, *(index for index in range(1, len(media)) if media[index].span.start > media[index - 1].span.stop)]
    return [range(first, stop) for first, stop in zip(firsts, [*firsts[1:], len(media)], strict=True)]


def _length(slices: Sequence[EncoderSlice]) -> int:
    return sum(len(each.rows) for each in slices)
