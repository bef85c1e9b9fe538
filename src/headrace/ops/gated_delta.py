"""The parameters of Gated DeltaNet's gated delta rule."""

from typing import NamedTuple

from torch import Tensor

LENGTH_EPS = 1e-6  # the epsilon of the L2 norm of queries and keys, added under the root


class DeltaRule(NamedTuple):
    """Each value head has a state S of [key size, value size], and shares its queries and keys with a group of others.

    A token's inputs for a key head are a query, a key and the group's values. They pass through a causal convolution
    and a SiLU, and then the query q and the key k are scaled to length 1. Its gates are a b for each head of the group,
    and then an a for each. The token does this, and its output is Sᵀq / sqrt(key size):

        S *= exp(-exp(log_rates) * softplus(a + bias))
        S += sigmoid(b) * k (v - Sᵀk)ᵀ
    """

    conv_weight: Tensor  # [conv width, key heads, inputs]; the last row multiplies the current token
    log_rates: Tensor  # [value heads] float32: `A_log`
    bias: Tensor  # [value heads] float32: `dt_bias`
    key_size: int
    value_size: int
