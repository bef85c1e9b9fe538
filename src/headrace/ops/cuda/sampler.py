"""Top-k, top-p and min-p sampling with no sort, by Gumbel-max and rejection.

Every filter keeps a run of the best-ranked tokens. So sample the whole vocabulary; if a filter rejects the winner,
it rejects all that rank below it too, and the next candidate is the noisy best of those above it. Without filters this
is one pass, and with them it is a few, since each pass leaves about half of what remained.
"""

import triton
import triton.language as tl

from headrace.ops import interface
from headrace.ops.reference import noise

NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
GOLDEN = tl.constexpr(noise.GOLDEN)
BELOW_ONE = tl.constexpr(noise.BELOW_ONE)
FINITE = tl.constexpr(-3e38)  # a floor for maxima, in case all is masked
SERIES_BELOW = tl.constexpr(1 / 64)  # under this, 1 - u loses more digits than the series for log(1 - u)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    step = position.to(tl.uint32)
    inner = _mix(_mix(seed.to(tl.uint32)) ^ _mix(step + GOLDEN))
    outer = _mix(_mix((seed >> 32).to(tl.uint32) ^ inner) + step)
    words = _mix(_mix(tokens.to(tl.uint32) ^ inner) + outer)
    uniform = tl.minimum((words.to(tl.float32) + 0.5) * 2.0**-32, BELOW_ONE)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < SERIES_BELOW, series, -tl.log(1 - uniform)))


@triton.jit
def _filters(settings: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return (tl.load(settings + 1) < VOCAB) | (tl.load(settings + 2) < 1) | (tl.load(settings + 3) > 0)


@triton.jit
def sample_blocks_kernel(
    winners: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For each sample and block of the vocabulary: its winner, and [noisy score, maximum, mass below that maximum]."""
    sample = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    slot = tl.load(slots + sample)
    inverse_temperature = tl.load(settings + slot * 4)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + sample * VOCAB + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
    is_nan = scores != scores
    index = sample * tl.num_programs(1) + block
    if inverse_temperature > 0:
        scores *= inverse_temperature
        if _filters(settings + slot * 4, VOCAB):
            peak = tl.maximum(tl.max(scores), FINITE)
            tl.store(summaries + index * 3 + 1, peak)
            tl.store(summaries + index * 3 + 2, tl.sum(tl.exp(scores - peak)))
        scores += _gumbel(tl.load(seeds + slot), tl.load(positions + sample), tokens)
    scores = tl.where(is_nan, float("inf"), tl.minimum(scores, -FINITE))  # a NaN wins, and so is found
    score, winner = tl.max(scores, 0, return_indices=True)
    tl.store(summaries + index * 3, score)
    tl.store(winners + index, tl.minimum(block * BLOCK + winner, VOCAB - 1))


@triton.jit
def filter_kernel(
    output: tl.tensor,
    winners: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCKS_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For each sample: the best of the blocks' winners, then better-ranked candidates until one passes the filters."""
    sample = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + sample)
    inverse_temperature = tl.load(settings + slot * 4)
    top_k = tl.load(settings + slot * 4 + 1)
    top_p = tl.load(settings + slot * 4 + 2)
    min_p = tl.load(settings + slot * 4 + 3)
    blocks = tl.arange(0, BLOCKS_PADDED)
    summary = summaries + (sample * BLOCKS + blocks) * 3
    best_block = tl.argmax(tl.load(summary, blocks < BLOCKS, float("-inf")), 0)
    candidate = tl.load(winners + sample * BLOCKS + tl.minimum(best_block, BLOCKS - 1))
    row = logits + sample * VOCAB
    logit = tl.load(row + candidate).to(tl.float32)
    is_valid = logit == logit

    searching = is_valid & (inverse_temperature > 0) & _filters(settings + slot * 4, VOCAB)
    if searching:
        peaks = tl.load(summary + 1, blocks < BLOCKS, float("-inf"))
        peak = tl.max(peaks)
        mass = tl.sum(tl.load(summary + 2, blocks < BLOCKS, 0.0) * tl.exp(peaks - peak))
        seed = tl.load(seeds + slot)
        position = tl.load(positions + sample)
        while searching:
            threshold = tl.load(row + candidate).to(tl.float32) * inverse_temperature
            rank = 0
            mass_above = 0.0
            next_score = float("-inf")
            next_candidate = candidate
            for start in range(0, VOCAB, BLOCK):
                tokens = start + tl.arange(0, BLOCK)
                scores = tl.load(row + tokens, tokens < VOCAB, float("-inf")).to(tl.float32) * inverse_temperature
                above = (scores > threshold) | ((scores == threshold) & (tokens < candidate))
                count = tl.sum(above.to(tl.int32))
                if count > 0:
                    rank += count
                    mass_above += tl.sum(tl.where(above, tl.exp(scores - peak), 0.0))
                    noisy = tl.where(above, scores + _gumbel(seed, position, tokens), float("-inf"))
                    score, winner = tl.max(noisy, 0, return_indices=True)
                    next_candidate = tl.where(score > next_score, start + winner, next_candidate)
                    next_score = tl.maximum(score, next_score)
            rejected = (
                (rank >= top_k) | ((top_p < 1) & (mass_above > top_p * mass)) | (tl.exp(threshold - peak) < min_p)
            )
            searching = rejected & (next_candidate != candidate)
            candidate = tl.where(searching, next_candidate, candidate)
    tl.store(output + sample, tl.where(is_valid, candidate, NO_TOKEN))


@triton.jit
def mask_kernel(
    logits: tl.tensor, numbers: tl.tensor, bits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """For each sample and block of the vocabulary."""
    number = tl.load(numbers + tl.program_id(0)).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (tokens < VOCAB) & (number >= 0)
    words = tl.load(bits + number * ((VOCAB + 31) // 32) + tokens // 32, inside)
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB + tokens
    tl.store(row, tl.where((words >> (tokens % 32)) & 1 == 1, tl.load(row, inside), float("-inf")), inside)


@triton.jit
def log_softmax_kernel(output: tl.tensor, logits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64) * VOCAB
    peaks = tl.full([BLOCK], FINITE, tl.float32)
    masses = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + row + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
        new_peaks = tl.maximum(peaks, scores)
        masses = masses * tl.exp(peaks - new_peaks) + tl.exp(scores - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks)
    log_mass = tl.log(tl.sum(masses * tl.exp(peaks - peak)))
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + row + tokens, tokens < VOCAB).to(tl.float32)
        tl.store(output + row + tokens, scores - peak - log_mass, tokens < VOCAB)
