"""Checks the token ids that a caller has given."""

from array import array
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from headrace.errors import RequestError


def check_token_ids(name: str, token_ids: Collection[int], vocab_size: int) -> bytes:
    """Checks that the ids are in the vocabulary, and returns them packed as 32 bits each."""
    with suppress(OverflowError):  # an id is negative or huge
        packed = array("I", token_ids).tobytes()
        if np.frombuffer(packed, np.uint32).max(initial=0) < vocab_size:  # thrice as fast as min and max
            return packed
    wrong = next(token_id for token_id in token_ids if not 0 <= token_id < vocab_size)
    raise RequestError(f"{name}: the token id {wrong} is outside the vocabulary, which is 0 to {vocab_size - 1}.")
