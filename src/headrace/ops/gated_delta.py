"""The gated delta rule, as plain data."""

from typing import NamedTuple

from torch import Tensor

LENGTH_EPS = 1e-6  # added to the squared length that a query or key is divided by the root of


class DeltaRule(NamedTuple):
    """Each value head has a state S of [key size, value size], and shares its queries and keys with a group of others.

    A token's inputs for a key head are a query, a key and the group's values. They pass through a causal convolution
    and a SiLU, and then the query q and the key k are scaled to length 1. Its gates are a b for each head of the group,
    and then an a for each. The token does this, and its output is Sᵀq / sqrt(key size):

        S *= exp(-exp(log_rates) * softplus(a + bias))
        S += sigmoid(b) * k (v - Sᵀk)ᵀ
    """

    taps: Tensor  # [taps, key heads, inputs]; the last meets the token itself
    log_rates: Tensor  # [value heads] float32
    bias: Tensor  # likewise
    key_size: int
    value_size: int
