"""Paged attention, tested together with RoPE and the KV cache write, since each backend has its own cache layout."""

from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from headrace.contract.kv_cache import EngineLimits
from headrace.contract.kv_cache_spec import CrossAttentionSpec, PageLayout
from headrace.contract.step import SharedPrefix, Step
from headrace.ops import Batch, HeadNorm, Norm, Qkv, ReferenceOps, RopeCache, ScoreMod
from headrace.ops.custom.sparse_attention import SparseAttentionOps
from headrace.runner.input_buffers import Shape, StepInputs
from tests.ops.conftest import interpret_only, not_interpreted
from tests.support.rotation import slow_when

LONGEST = 704


class Case(NamedTuple):
    query_heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    page_size: int = 16
    head_norm: bool = False
    rotary_dim: int | None = None
    interleaved: bool = False
    chunked: bool = False
    sinks: bool = False
    latent: int = 0
    budget: int = 0  # of keys that are selected
    cap: float = 0.0
    sloped: bool = False
    sharpens_after: int = 0
    bidirectional: bool = False
    skips_first: bool = False
    image: int = 0  # each row begins with 2 tokens of text, then so many that see each other, and has its own angles
    short_rows: int = 1

    @property
    def width(self):
        """Of the rows that `Layer.step` takes."""
        return (self.query_heads + 2 * self.kv_heads) * self.head_size + (self.query_heads + 1) * self.latent


CASES = [
    Case(4, 1, 128, page_size=64, head_norm=True),
    Case(19, 1, 80, head_norm=True),
    Case(6, 2, 24, window=37),
    Case(1, 1, 6, window=200, page_size=48),
    Case(4, 2, 20, window=70, chunked=True, rotary_dim=0, sinks=True),
    Case(2, 1, 20, head_norm=True, rotary_dim=12, interleaved=True, sinks=True),
    Case(4, 2, 20, cap=0.9, sloped=True, sharpens_after=5),
    Case(18, 1, 12, rotary_dim=8, latent=40),
    Case(4, 1, 24, skips_first=True),
]
# Each step is a list of (slot, tokens).
STEPS = [[(0, 150), (2, 1), (1, 33)], [(1, 1), (0, 3), (2, 17)], [(0, 120), (1, 1)], [(0, 1)], [(2, 1), (0, 2), (1, 1)]]


class Layer:
    """One attention layer over a cache that starts out full of NaN, with its pages in random order."""

    def __init__(self, ops, case, put, slots, longest=LONGEST):
        self.ops, self.put, self.case = ops, put, case
        generator = torch.Generator().manual_seed(1)
        width = -(-longest // case.page_size)
        table = 1 + torch.randperm(slots * width, generator=generator, dtype=torch.int32).view(slots, width)
        layout = PageLayout(
            case.kv_heads, case.head_size, case.latent or case.head_size, values_in_keys=case.latent > 0,
            window=case.window, chunked=case.chunked, bidirectional=case.bidirectional, skips_first=case.skips_first,
        )  # fmt: skip
        self.cache = ops.new_cache(layout, 1 + table.numel(), case.page_size, put(table))
        self.cache.keys.fill_(torch.nan)
        self.cache.values.fill_(torch.nan)
        angles = (
            torch.rand(
                longest, (case.head_size if case.rotary_dim is None else case.rotary_dim) // 2, generator=generator
            )
            * 7
        )
        self.rope_cache = RopeCache(torch.cat([angles.cos(), angles.sin()], 1).to(ops.device), case.interleaved)
        self.sinks = (2 + torch.randn(case.query_heads, generator=generator)).to(ops.device) if case.sinks else None
        gains = (1 + torch.randn(2, case.head_size, generator=generator) / 4).bfloat16().float()
        self.norm = HeadNorm(put(gains[0]), put(gains[1]), 0.01) if case.head_norm else None
        self.slopes = (0.1 / 3 ** torch.arange(case.query_heads)).to(ops.device) if case.sloped else None
        self.lengths = [0] * slots
        self.inputs = StepInputs(ops, EngineLimits((), 0, 0, slots, 2048, longest, step_drafts=2048))

    def fork(self, slot, parent, length):
        """As a cache hit does. What is left of the last page is copied, which no scheduler needs."""
        whole, table = length // self.case.page_size, self.cache.table
        table[slot, :whole] = table[parent, :whole]
        for pool in (self.cache.keys, self.cache.values):
            pool[table[slot, whole].long()] = pool[table[parent, whole].long()]
        self.lengths[slot] = length

    def rotate_and_store(self, qkv, batch, attend):
        """Triton's has a program for each token, so in the interpreter a long step takes seconds and shows no more."""
        interpreted = (self.ops.name, self.ops.device.type) == ("cuda", "cpu")
        bits_matter = attend and self.ops.batch_invariant
        same_layout = not self.case.rotary_dim  # they order the dimensions of a partly rotated head differently
        arguments = (qkv, self.rope_cache, self.norm, self.cache, batch)
        if interpreted and len(qkv.queries) > 32 and same_layout and not bits_matter:
            return ReferenceOps.rotate_and_store(self.ops, *arguments).contiguous()
        return self.ops.rotate_and_store(*arguments)

    def step(self, rows, qkv, shared=(), attend=True):
        slots, counts = zip(*rows, strict=True)
        ends = [self.lengths[slot] + count for slot, count in rows]
        step = Step(slots=slots, query_lens=counts, samples=[0] * len(rows), ends=ends, shared=shared)
        shape = Shape.of(step)
        self.inputs.write(step, shape)
        inputs = self.inputs.sections(shape)
        positions = self.put(torch.tensor(self.lengths))[inputs.token_slots] + inputs.token_offsets
        indices = (inputs.token_slots, positions, inputs.row_starts, inputs.row_order, inputs.live_rows)
        batch = Batch(*indices, inputs.shared, shape.widest, short_rows=self.case.short_rows)
        if self.case.image:
            ahead = torch.cat([(self.case.image + 1 - torch.arange(count)).clamp(0) for count in counts])
            ahead[torch.cat([torch.arange(count) for count in counts]) < 2] = 0
            batch = batch._replace(ahead=self.put(ahead), angles=self.rope_cache.angles[3 * positions % LONGEST])
        case, fused, latent_queries = self.case, self.put(qkv), None
        ordinary = (case.query_heads + 2 * case.kv_heads) * case.head_size
        parts = Qkv.split(fused[:, :ordinary], self.cache.layout)
        if case.latent:
            parts = parts._replace(values=fused[:, None, -case.latent :])
            latent_queries = self.put(qkv[:, ordinary : -case.latent].contiguous())
        queries = self.rotate_and_store(parts, batch, attend)
        scale, extras = (case.head_size + case.latent) ** -0.5, {"latent_queries": latent_queries, "sinks": self.sinks}
        output = None
        if case.budget and attend:  # the queries are the indexer's too, and what would be values are its weights
            weights = self.put(qkv[:, ordinary - case.query_heads : ordinary].contiguous())
            sparse = self.ops.custom(SparseAttentionOps)
            selected = sparse.select_keys(queries, weights, case.budget, self.cache, batch)
            output = sparse.attend(queries, scale, self.cache, batch, selected=selected, **extras)
        elif attend:
            score_mod = ScoreMod(case.cap, self.slopes, case.sharpens_after)
            output = self.ops.attend(queries, scale, self.cache, batch, score_mod=score_mod, **extras)
        for slot, count in rows:
            self.lengths[slot] += count
            if self.case.window:  # as when the scheduler gives the pages away
                self.cache.table[slot, : max(0, self.lengths[slot] - self.case.window + 1) // self.case.page_size] = 0
        return output


def compare(kernels, case, steps, slots):
    own = Layer(kernels.ops, case, kernels.put, slots)
    reference = Layer(kernels.reference, case, torch.clone, slots)
    for rows in steps:
        qkv = kernels.random(sum(count for _, count in rows), case.width)
        kernels.assert_close(own.step(rows, qkv), reference.step(rows, qkv), kernels.ops.cache_dtype)


@interpret_only("short_rows", 13)
@pytest.mark.parametrize("short_rows", [5, 13])
def test_attention_equals_the_reference_with_tiles_for_rows_that_verify_drafts(kernels, short_rows):
    steps = [[(0, 150), (1, 2)], [(0, short_rows)], [(1, 40), (0, short_rows - 1)]]
    compare(kernels, Case(4, 1, 24, short_rows=short_rows), steps, slots=2)


@interpret_only("case", *CASES[4:7], CASES[8])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_attention_equals_the_reference_through_chunks_and_decoding(kernels, case):
    compare(kernels, case, STEPS, slots=3)


@pytest.mark.parametrize(
    "case", [Case(10, 2, 20, head_norm=True, rotary_dim=12, interleaved=True), Case(2, 1, 24, image=3)], ids=str
)
def test_queries_that_are_rotated_alone_attend_as_those_that_come_with_keys(kernels, monkeypatch, case):
    rotate_and_store = kernels.ops.rotate_and_store

    def rotate_apart(qkv, rope_cache, norm, cache, batch):
        rotate_and_store(qkv._replace(queries=qkv.queries[:, :0]), rope_cache, norm, cache, batch)
        return kernels.ops.rotate_queries(qkv.queries, rope_cache, norm and Norm(norm.query_weight, norm.eps), batch)

    monkeypatch.setattr(kernels.ops, "rotate_and_store", rotate_apart)
    compare(kernels, case, [[(0, 19), (1, 5)]], slots=2)


def compare_cross_attention(kernels, query_heads, size, lengths, rows):
    """`lengths` has each sequence's keys, by its first page, and `rows` each row's first page, tokens and keys.

    As in the runner, the page table's rows overlap, a row's positions end at its last key, and empty rows follow.
    """
    ops, put = kernels.ops, kernels.put
    width = max(first + -(-length // 16) for first, length in lengths.items())
    table = put(1 + torch.randperm(2 * width, dtype=torch.int32)).unfold(0, width, 1)
    cache = ops.new_cache(CrossAttentionSpec(2, size).layout, 1 + 2 * width, 16, table)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    no_rope = RopeCache(torch.empty(0, 0, device=ops.device))

    def batch(rows):
        counts = torch.tensor([count for _, count, _ in rows])
        slots = torch.tensor([slot for slot, _, _ in rows]).repeat_interleave(counts)
        positions = torch.cat([torch.arange(keys - count, keys) for _, count, keys in rows])
        starts = functional.pad(counts, (1, 2)).cumsum(0)
        indices = (slots, positions, starts, functional.pad(torch.arange(len(rows)), (0, 2)))
        return Batch(*map(put, indices), put(torch.tensor([len(rows)])), None, int(counts.max()))

    states = {first: kernels.random(length, 4, size) for first, length in lengths.items()}
    for slot, each in states.items():
        qkv = Qkv.split(put(each.flatten(1)), cache.layout)
        ops.rotate_and_store(qkv, no_rope, None, cache, batch([(slot, len(each), len(each))]))
    counts = [count for _, count, _ in rows]
    queries, expected = kernels.random(sum(counts), query_heads, size), []
    for own, (slot, _, keys) in zip(queries.split(counts), rows, strict=True):
        parts = (each.transpose(0, 1) for each in (own, *states[slot][:keys].chunk(2, dim=1)))
        expected.append(functional.scaled_dot_product_attention(*parts, enable_gqa=True).transpose(0, 1).flatten(1))
    rotated = ops.rotate_queries(put(queries), no_rope, None, batch(rows))
    kernels.assert_close(ops.attend(rotated, size**-0.5, cache, batch(rows)), torch.cat(expected))


def test_cross_attention_reads_from_any_page_on_for_rows_longer_than_their_keys_too(kernels):
    compare_cross_attention(kernels, 4, 24, {0: 40, 3: 21}, [(0, 3, 40), (0, 30, 17), (3, 1, 21), (3, 2, 1)])


def test_attention_without_a_causal_mask_equals_the_reference(kernels):
    compare(kernels, Case(2, 2, 32, rotary_dim=0, bidirectional=True), [[(0, 150), (2, 1), (1, 9), (3, 64)]], slots=4)


@pytest.mark.parametrize(
    "case", [Case(2, 1, 32, image=140), Case(6, 2, 24, window=37, image=90), Case(2, 2, 16, image=3)], ids=str
)
def test_attention_within_an_image_equals_the_reference(kernels, case):
    length = case.image + 2
    compare(kernels, case, [[(0, length + 70), (1, length)], [(1, length + 1), (0, 1)]], slots=2)


@not_interpreted
def test_attention_equals_the_reference_with_many_rows(kernels):
    prompts = [(slot, 1 + slot % 11) for slot in range(140)]
    compare(kernels, Case(2, 1, 16), [prompts, [(slot, 1) for slot in range(0, 140, 9)]], slots=140)


@pytest.mark.slow
def test_one_very_long_row_equals_the_reference(kernels):
    qkv = kernels.random(5001, 5 * 16, scale=2)

    def last_step(ops, put):
        layer = Layer(ops, Case(3, 1, 16), put, slots=1, longest=len(qkv))
        for chunk in qkv[:-1].split(2000):
            layer.step([(0, len(chunk))], chunk, attend=False)
        return layer.step([(0, 1)], qkv[-1:])

    kernels.assert_close(
        last_step(kernels.ops, kernels.put), last_step(kernels.reference, torch.clone), kernels.ops.cache_dtype
    )


@pytest.mark.parametrize("budget", [5, 140])
def test_attention_to_selected_keys_equals_the_reference_also_where_they_tie(kernels, budget):
    case = Case(3, 1, 12, rotary_dim=0, latent=24, budget=budget)
    own, reference = Layer(kernels.ops, case, kernels.put, 3), Layer(kernels.reference, case, torch.clone, 3)
    earlier, qkv = (
        torch.randint(-2, 3, (tokens, case.width)) / 2 for tokens in (152, 12)
    )  # so every indexer score is exact
    for layer in (own, reference):
        layer.step([(0, 150), (1, 2)], earlier, attend=False)
    rows = [(1, 7), (0, 4), (2, 1)]
    kernels.assert_close(own.step(rows, qkv), reference.step(rows, qkv), kernels.ops.cache_dtype)


def extreme_rows(kernels, case, tokens, key_gain, value_gain):
    """Queries undo the gain of keys. Every third token is smaller, so that a block has several exponents."""
    queries, keys, values, latent_queries, latents = kernels.random(tokens, case.width).split(
        [case.query_heads * case.head_size, *[case.kv_heads * case.head_size] * 2, case.query_heads * case.latent,
         case.latent], dim=1,
    )  # fmt: skip
    for part in (keys, values, latents):
        part[::3] /= 8
    parts = (queries / key_gain, keys * key_gain, values * value_gain, latent_queries / key_gain, latents * key_gain)
    return torch.cat(parts, dim=1)


@pytest.mark.parametrize(("key_gain", "value_gain"), [(2.0**16, 2.0**90), (2.0**-30, 2.0**17), (2.0**60, 2.0**-40)])
@pytest.mark.parametrize("case", [Case(6, 2, 24, window=37), Case(4, 2, 20, cap=0.9), CASES[-2]], ids=str)
def test_the_c_kernels_keep_keys_and_values_beyond_the_range_of_float16(kernels, case, key_gain, value_gain):
    if (kernels.ops.name, kernels.ops.weight_dtype) != ("cpu", torch.bfloat16):
        pytest.skip("only there is the cache's range smaller than the model's")
    qkv = extreme_rows(kernels, case, 150, key_gain, value_gain)
    whole = Layer(kernels.ops, case, kernels.put, 1).step([(0, 150)], qkv)
    kernels.assert_close(whole, Layer(kernels.reference, case, torch.clone, 1).step([(0, 150)], qkv), torch.float16)
    layer = Layer(kernels.ops, case, kernels.put, 1)
    pieces = [layer.step([(0, len(piece))], piece) for piece in qkv.split([1, 126, 1, 1, 21])]
    assert torch.equal(torch.cat(pieces), whole)


def test_the_c_kernels_select_among_keys_beyond_the_range_of_float16(kernels):
    if (kernels.ops.name, kernels.ops.weight_dtype) != ("cpu", torch.bfloat16):
        pytest.skip("only there is the cache's range smaller than the model's")
    case = Case(3, 1, 12, rotary_dim=0, latent=24, budget=5)
    qkv = torch.randint(-2, 3, (60, case.width)) / 2  # so every indexer score is exact
    gains = 2.0 ** torch.randint(15, 19, (60, 1))
    qkv[:, 36:48] *= gains
    qkv[:, -24:] *= gains
    qkv[:, :36] /= 2**18
    qkv[:, 60:-24] /= 2**18
    own, reference = Layer(kernels.ops, case, kernels.put, 1), Layer(kernels.reference, case, torch.clone, 1)
    kernels.assert_close(own.step([(0, 60)], qkv), reference.step([(0, 60)], qkv), torch.float16)


@pytest.fixture
def float8_kernels(kernels, monkeypatch):
    for ops in kernels:
        monkeypatch.setattr(ops, "cache_dtype", torch.float8_e4m3fn)
    return kernels


def test_a_float8_cache_rounds_as_torch_does_and_saturates(float8_kernels):
    kernels = float8_kernels
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    magnitudes = torch.cat(
        [codes, ties, ties * (1 + 2**-6), ties * (1 - 2**-6), torch.tensor([470, 1e4, 1e-5] + [0] * 4)]
    )
    values = kernels.put(torch.cat([magnitudes, -magnitudes])).float().cpu().view(-1, 64)
    layer = Layer(kernels.ops, Case(1, 1, 64), kernels.put, slots=len(values))
    # A row of one token attends to itself alone, and so gets its own value back.
    output = layer.step([(slot, 1) for slot in range(len(values))], torch.nn.functional.pad(values, (128, 0)))
    assert torch.equal(output.float().cpu(), values.clamp(-448, 448).to(torch.float8_e4m3fn).float())


@slow_when(lambda kernels, case: "interpreted" in kernels and case.latent)
@pytest.mark.parametrize("case", [Case(4, 2, 24, rotary_dim=0), Case(2, 1, 12, rotary_dim=0, latent=40)], ids=str)
def test_attention_over_a_float8_cache_equals_the_reference(float8_kernels, case):
    kernels = float8_kernels  # there is no RoPE, so that both round the same keys
    own, reference = Layer(kernels.ops, case, kernels.put, 3), Layer(kernels.reference, case, torch.clone, 3)
    for rows in STEPS[:2]:
        qkv = kernels.random(sum(count for _, count in rows), case.width)
        kernels.assert_close(own.step(rows, qkv), reference.step(rows, qkv))


def test_queries_beyond_the_range_of_float16_meet_a_float8_cache(float8_kernels):
    kernels, case = float8_kernels, Case(2, 1, 32, rotary_dim=0)
    if kernels.ops.weight_dtype == torch.float16:
        pytest.skip("the queries could not be so large")
    own, reference = Layer(kernels.ops, case, kernels.put, 1), Layer(kernels.reference, case, torch.clone, 1)
    for tokens in (20, 1):
        qkv = kernels.random(tokens, case.width)
        qkv[:, :32] *= 2**17
        kernels.assert_close(own.step([(0, tokens)], qkv), reference.step([(0, tokens)], qkv))


def scaled_layer(ops, case, put, slots):
    layer = Layer(ops, case, put, slots)
    scales = torch.tensor([[0.003, 0.003]] if case.latent else [[0.003, 70.0], [0.4, 0.011]])
    layer.cache = layer.cache._replace(scales=scales.to(ops.device))
    return layer


@pytest.mark.parametrize(
    "case", [Case(4, 2, 24, rotary_dim=0, sinks=True), Case(18, 1, 12, rotary_dim=0, latent=24)], ids=str
)
def test_attention_over_a_float8_cache_with_scales_equals_the_reference(float8_kernels, case):
    """Prefill rows, decode rows whose keys are split, and a shared prefix."""
    kernels = float8_kernels
    values = kernels.random(220, case.width)

    def steps(ops, put):
        layer = scaled_layer(ops, case, put, slots=4)
        layer.step([(0, 190)], values[:190], attend=False)
        yield layer.step([(0, 1)], values[190:191])
        for slot in (1, 2, 3):
            layer.fork(slot, 0, 150)
        yield layer.step([(0, 1), (1, 9), (2, 1), (3, 1)], values[-12:], [SharedPrefix([0, 1, 2, 3], 150)])

    for actual, expected in zip(steps(kernels.ops, kernels.put), steps(kernels.reference, torch.clone), strict=True):
        kernels.assert_close(actual, expected)


@interpret_only("page_size", 5)
@pytest.mark.parametrize("page_size", [1, 5])
def test_attention_takes_any_page_size_that_the_kernels_allow(kernels, page_size):
    compare(kernels, Case(2, 2, 16, 50, page_size * kernels.ops.page_multiple), STEPS[:2], slots=3)


def step_with_shared_prefixes(ops, put, case, values, hinted):
    """Two groups that branch off at different positions, and unrelated rows. Some rows decode and some prefill."""
    layer = Layer(ops, case, put, slots=24)
    layer.step([(0, 650), (1, 210), (2, 30)], values[:890], attend=False)
    for slot in range(3, 24):
        layer.fork(slot, *((0, 590 + slot) if slot % 4 else (1, 200)))
    rows = [(slot, {5: 3, 6: 35, 8: 20}.get(slot, 1)) for slot in reversed(range(24))]
    groups = [[0, *(slot for slot in range(3, 22) if slot % 4)], [8, 4, 1, 12]]
    shared = [
        SharedPrefix([23 - slot for slot in group], length) for group, length in zip(groups, (590, 200), strict=True)
    ]
    if hinted and ops.name == "cuda" and not case.skips_first:
        # Triton's kernels read the prefix through its group's first row, and only there. Hopper's take the prefill row.
        prefill_rows = {6} if ops.gpu.wgmma and not ops.batch_invariant else set()
        layer.cache.table[[slot for slot in groups[0][1:] if slot not in prefill_rows], :2] = 0
    return layer.step(rows, values[-sum(count for _, count in rows) :], shared if hinted else ())


@slow_when(lambda kernels, case: "interpreted" in kernels and not case.sinks)
@pytest.mark.parametrize("case", [CASES[0], Case(6, 2, 24, sinks=True), Case(2, 1, 12, latent=24)], ids=str)
def test_rows_that_share_a_prefix_get_what_they_would_get_apart(kernels, case):
    values = kernels.random(1000, case.width)
    expected = step_with_shared_prefixes(kernels.reference, torch.clone, case, values, hinted=False)
    actual = step_with_shared_prefixes(kernels.ops, kernels.put, case, values, hinted=True)
    kernels.assert_close(actual, expected, kernels.ops.cache_dtype)


@not_interpreted
@pytest.mark.parametrize("case", [*CASES[:2], *CASES[-2:]], ids=str)
@pytest.mark.usefixtures("batch_invariant")
def test_attention_does_not_depend_on_whether_a_prefix_is_shared(kernels, case):
    values = kernels.random(1000, case.width)
    assert torch.equal(
        *(step_with_shared_prefixes(kernels.ops, kernels.put, case, values, each) for each in (False, True))
    )


@interpret_only("case", CASES[-1])
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.usefixtures("batch_invariant")
def test_attention_does_not_depend_on_where_a_prompt_is_cut(kernels, case):
    sizes = [1, 126, 1, 1, 7, 14] if kernels.emulated else [1, 126, 1, 1, 300, 7, 267, 1]
    qkv = kernels.random(sum(sizes), case.width)
    whole = Layer(kernels.ops, case, kernels.put, 1).step([(0, len(qkv))], qkv)
    layer = Layer(kernels.ops, case, kernels.put, 1)
    pieces = [layer.step([(0, len(piece))], piece) for piece in qkv.split(sizes)]
    assert torch.equal(torch.cat(pieces), whole)
