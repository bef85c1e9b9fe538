"""The arguments of the MoE ops, `route` and `experts`. E is the number of experts that a router scores."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from headrace.ops.activation import Activation

NO_EXPERT = -1


class Scoring(IntEnum):
    SOFTMAX = 0
    SIGMOID = 1
    ROOT_SOFTPLUS = 2


class RoutingRule(NamedTuple):
    """Experts are chosen by score plus correction bias, and weighted by score alone. Ties go to the lower id."""

    top_k: int
    scoring: Scoring = Scoring.SOFTMAX
    normalizes: bool = False  # the chosen weights are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    groups: int = 1  # the experts form so many equal runs,
    kept_groups: int = 1  # of which only the best few are chosen from,
    group_top: int = 1  # by the sum of a group's best one or two
    shared: int = 0  # every token also goes to so many experts from E on, with a weight of 1


class Routing(NamedTuple):
    rule: RoutingRule
    correction_bias: Tensor | None = None  # [E] float32
    table: Tensor | None = None  # [vocabulary, top_k] int32: the token's id chooses, and not the scores


class Routes(NamedTuple):
    """The top-k ids and weights. A route is one of a token's top-k choices."""

    ids: Tensor  # [T, top_k + shared] int32; padding has NO_EXPERT
    weights: Tensor  # likewise, in float32


class Gating(NamedTuple):
    """activation(slope * gate) / slope * (up + shift), with the gate below `limit` and `up` within it."""

    slope: float = 1.0
    limit: float = 0.0  # none
    shift: float = 0.0
    activation: Activation = Activation.SILU
    weighs_inputs: bool = False  # a route's weight multiplies gate and up, and not the expert's output
