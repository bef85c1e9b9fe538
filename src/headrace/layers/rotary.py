"""Rotary position embeddings (RoPE): the cos/sin cache, M-RoPE, and the scalings that extend the context length."""

import math
from typing import Annotated, Literal, NamedTuple

import torch
from msgspec import Meta, Struct
from torch import Tensor

from headrace.ops import RopeCache

Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The fields of transformers' `rope_parameters`. Any other could change the numbers, so it is refused."""

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = "default"
    rope_theta: Positive
    original_max_position_embeddings: int
    factor: Positive = 1.0
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # LongRoPE, which also has `attention_factor`
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    # M-RoPE: how many pairs are rotated by the time, height and width positions
    mrope_section: tuple[int, ...] = ()
    mrope_interleaved: bool = False

    @property
    def stretched_length(self) -> int:
        stretches = self.rope_type in ("linear", "dynamic", "yarn")
        return int(self.original_max_position_embeddings * (self.factor if stretches else 1))

    @property
    def mla_score_gain(self) -> float:
        """YaRN's mscale for MLA, which rotates only part of each head and so applies it to the softmax scale."""
        return self._yarn_gain(self.mscale_all_dim or 0) ** 2

    def angles(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        """[positions, head size] in float32: the cosines, then the sines."""
        radians = positions[:, None] * frequencies
        return torch.cat([radians.cos(), radians.sin()], dim=1).mul_(self._amplitude())

    def frequencies(self, head_size: int, lengths: Tensor) -> Tensor:
        """Inverse frequencies on the host: [lengths, pairs], or [pairs] if they do not depend on the length."""
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        powers = torch.pow(self.rope_theta, exponents)
        plain, trained = 1.0 / powers, self.original_max_position_embeddings
        match self.rope_type:
            case "default":
                return plain
            case "linear":
                return plain / self.factor
            case "dynamic":
                growth = self.factor * lengths[:, None] / trained - (self.factor - 1)
                base = self.rope_theta * growth ** (head_size / (head_size - 2))
                return torch.where(lengths[:, None] > trained, 1.0 / base**exponents, plain)
            case "longrope":
                short, long = torch.tensor([self.short_factor, self.long_factor])
                return 1.0 / (torch.where(lengths[:, None] > trained, long, short) * powers)
            case "llama3":
                rotations = trained * plain / (2 * math.pi)
                kept = (rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
            case "yarn":
                first, last = (self._pair_that_rotates(times, head_size) for times in (self.beta_fast, self.beta_slow))
                if self.truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, head_size - 1)
                kept = 1 - (torch.arange(head_size // 2) - first) / ((last - first) or 0.001)
        # Fast pairs keep their frequency, slow ones are divided by the factor, and those between are blended.
        return torch.lerp(plain / self.factor, plain, kept.clamp(0, 1))

    def _pair_that_rotates(self, times: float, head_size: int) -> float:
        wavelength = self.original_max_position_embeddings / times
        return head_size / 2 * math.log(wavelength / (2 * math.pi), self.rope_theta)

    def _amplitude(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return self._yarn_gain(self.mscale) / self._yarn_gain(self.mscale_all_dim)
        return self._yarn_gain(1)

    def _yarn_gain(self, mscale: float) -> float:
        return 1 + mscale * (0.1 * math.log(max(self.factor, 1)))


class Rotary(NamedTuple):
    """One layer's RoPE."""

    rope: Rope
    size: int  # rotary_dim: the leading elements of a head that are rotated; may be 0
    interleaved: bool = False
    recomputes: bool = False  # as in `LengthScaling`

    @property
    def axes(self) -> list[int]:
        """For each pair, the M-RoPE axis (0 to 2) whose position rotates it. Empty without M-RoPE."""
        sections = self.rope.mrope_section
        if not self.rope.mrope_interleaved:
            return [axis for axis, pairs in enumerate(sections) for _ in range(pairs)]
        return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(sum(sections))]

    @property
    def depends_on_length(self) -> bool:
        """Past the original length, a token's frequencies depend on how long its sequence is."""
        return self.size > 0 and self.rope.rope_type in ("dynamic", "longrope")

    @property
    def by_token(self) -> bool:
        """Whether a position alone does not determine the angles, which then come from `Batch.angles`."""
        return self.depends_on_length or bool(self.rope.mrope_section)

    def rope_cache(self, length: int, device: torch.device) -> RopeCache:
        """The cos/sin cache. A length-dependent scaling treats each position as the last of its sequence."""
        if not self.size:
            return RopeCache(torch.empty(length, 0, device=device), self.interleaved)
        frequencies = self.rope.frequencies(self.size, torch.arange(1, length + 1)).to(device)
        return RopeCache(self.rope.angles(torch.arange(length, device=device), frequencies), self.interleaved)
