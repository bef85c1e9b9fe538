"""Gumbel noise as a pure function of seed, position and token. The C and Triton samplers compute the same."""

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
GOLDEN = 0x9E3779B9
BELOW_ONE = 1 - 2.0**-24


def mix(word: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on 32-bit words held in int64."""
    word = (word ^ (word >> 16)) * 0x85EBCA6B & WORD
    word = (word ^ (word >> 13)) * 0xC2B2AE35 & WORD
    return word ^ (word >> 16)


def gumbel(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[S], [S] -> [S, vocabulary] float32"""
    low, high = seeds & WORD, (seeds >> 32) & WORD
    inner = mix(mix(low) ^ mix((positions + GOLDEN) & WORD))
    outer = mix(mix(high ^ inner) + positions & WORD)
    tokens = torch.arange(vocab_size, device=seeds.device)
    words = mix((mix(tokens ^ inner[:, None]) + outer[:, None]) & WORD)
    # Small uniforms make the large noise that decides a sample, and floats are densest there.
    uniform = ((words.float() + 0.5) * 2.0**-32).clamp(max=BELOW_ONE)
    return -torch.log(-torch.log1p(-uniform))
