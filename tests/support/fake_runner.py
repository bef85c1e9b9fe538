"""A fake runner with no model. Its next token is a hash of what it reads through the page tables.

Each cache entry records whose prefix it belongs to, so a page that is stale, shared wrongly or given away too early
changes the tokens. A recurrent state is the tokens that have gone into it.
"""

import zlib
from array import array

from headrace.contract.extras import Extras
from headrace.contract.kv_cache import NULL_PAGE, FullGroup, SlidingWindowGroup, StateGroup
from headrace.contract.sampling import Logprob
from headrace.contract.step import StepResult

VOCAB = 5
FULL, STATE = FullGroup(), StateGroup()


def digest(*values):
    return zlib.crc32(repr(values).encode())


def entry(group, tokens, rope_length):
    return zlib.crc32(array("i", tokens), group) + rope_length


def scaled_length(scaling, prompt, tokens):
    """What the keys are scaled for, by the time that `tokens` are all computed."""
    if scaling is None:
        return 0
    return scaling.rope_length(len(tokens if scaling.recomputes else prompt))


def reach_of(group):
    """How many tokens' entries a token reads."""
    if isinstance(group, SlidingWindowGroup):
        return group.window
    return 1 if group == STATE else 10**9


def next_token(groups, entries_of, position, seed):
    reaches = map(reach_of, groups)
    seen = [[entries_of(group, at) for at in range(max(0, position - reach + 1), position + 1)]
            for group, reach in enumerate(reaches)]  # fmt: skip
    return digest(seen, seed) % VOCAB


def expected_next(groups, tokens, seed, rope_length=0):
    """What follows `tokens`, worked out with no cache at all."""
    return next_token(groups, lambda group, at: entry(group, tokens[: at + 1], rope_length), len(tokens) - 1, seed)


def expected_output(groups, prompt, sampling, scaling=None):
    tokens = list(prompt)
    while len(tokens) - len(prompt) < sampling.max_new_tokens:
        tokens.append(expected_next(groups, tokens, sampling.seed, scaled_length(scaling, prompt, tokens)))
        if tokens[-1] in sampling.stop_ids:
            break
    return tokens[len(prompt) :]


class Later:
    def __init__(self, result, ready):
        self.ready = lambda: ready
        self.wait = lambda: result


class FakeRunner:
    mask_space = None

    def __init__(self, capacity, is_ready=lambda: False):
        self.capacity = capacity
        self.groups = capacity.groups
        self.is_ready = is_ready
        self.steps = []
        self.tokens, self.computed, self.seeds, self.rope_lengths = {}, {}, {}, {}
        self.tables = {}  # (group, slot, index) -> page
        self.memory = {}  # (group, page, offset) -> entry
        self.states = {}  # page -> the state at its end
        self.host = {}  # (group, host page) -> its entries and its state
        self.outputs = {}  # (slot, position) -> what the recurrent group gave in the last step

    def address(self, group, slot, position):
        index, offset = divmod(position, self.capacity.page_size)
        return group, self.tables[group, slot, index], offset

    def move(self, moves):
        offsets = range(self.capacity.page_size)
        for group, offloads in enumerate(moves.offloads):
            for copy, page in offloads.items():
                state = self.states.get(page) if self.groups[group] == STATE else None
                self.host[group, copy] = [self.memory[group, page, offset] for offset in offsets], state
        for group, loads in enumerate(moves.loads):
            for page, copy in loads.items():
                entries, state = self.host[group, copy]
                self.memory.update(zip([(group, page, offset) for offset in offsets], entries, strict=True))
                if self.groups[group] == STATE:
                    self.states[page] = state

    def predict(self, slot, position):
        def read(group, at):
            recurs = self.groups[group] == STATE
            return self.outputs[slot, at] if recurs else self.memory[self.address(group, slot, at)]

        return next_token(self.groups, read, position, self.seeds[slot])

    def resume(self, group, slot):
        start = self.computed[slot]
        boundary = start - start % self.capacity.page_size
        state = self.states[self.address(group, slot, boundary - 1)[1]] if boundary else []
        return state + [self.memory[self.address(group, slot, at)] for at in range(boundary, start)]

    def gated_delta_rule(self, group, step):
        """As in a real layer, rows run in no order, so none may depend on what another writes."""
        self.outputs, written = {}, []
        states = [self.resume(group, slot) for slot in step.slots]
        for slot, count, state in zip(step.slots, step.query_lens, states, strict=True):
            pages = set()
            for position in range(self.computed[slot], self.computed[slot] + count):
                state = [*state, self.tokens[slot][position]]
                self.outputs[slot, position] = entry(group, state, self.rope_lengths[slot])
                _, page, offset = address = self.address(group, slot, position)
                if page != NULL_PAGE:
                    pages.add(page)
                    self.memory[address] = state[-1]
                    if offset == self.capacity.page_size - 1:
                        self.states[page] = state
            written += pages
        assert len(set(written)) == len(written)
        assert states == [self.resume(group, slot) for slot in step.slots]

    def forward(self, step):
        self.steps.append(step)
        assert sum(step.query_lens) <= self.capacity.step_tokens
        assert len(set(step.slots)) == len(step.slots) and max(step.slots) < self.capacity.slots
        for new in step.new_requests:
            self.tokens[new.slot] = new.tokens.tolist()
            self.computed[new.slot] = new.computed
            self.seeds[new.slot] = new.sampling.seed
            self.rope_lengths[new.slot] = new.rope_length
        for write in step.page_table_updates:
            for index, page in enumerate(write.pages, write.first):
                kind = self.groups[write.group]
                assert (kind != STATE) <= page <= self.capacity.pool(kind)
                self.tables[write.group, write.slot, index] = page
        sharing = [row for prefix in step.shared for row in prefix.rows]
        assert len(set(sharing)) == len(sharing)
        assert sum(step.query_lens[row] for row in sharing) <= len(step.slots) + self.capacity.step_drafts
        for prefix in step.shared:
            slots = [step.slots[row] for row in prefix.rows]
            assert min(self.computed[slot] for slot in slots) >= prefix.length
            assert len({tuple(self.tokens[slot][: prefix.length]) for slot in slots}) == 1
        if STATE in self.groups:
            self.gated_delta_rule(self.groups.index(STATE), step)
        # As in a real layer, all rows write before any reads.
        for slot, count, end in zip(step.slots, step.query_lens, step.ends, strict=True):
            for position in range(self.computed[slot], self.computed[slot] + count):
                assert position < min(len(self.tokens[slot]), end, self.capacity.context)
                for group in (group for group, kind in enumerate(self.groups) if kind != STATE):
                    written = entry(group, self.tokens[slot][: position + 1], self.rope_lengths[slot])
                    self.memory[self.address(group, slot, position)] = written
            self.computed[slot] += count

    def sample(self, step, masks):
        result = StepResult(tokens=[])
        for span in step.prompt_spans:
            slot = step.slots[span.row]
            first = self.computed[slot] - step.query_lens[span.row] + span.first
            logprobs = [Logprob(self.predict(slot, at), [], []) for at in range(first, first + span.count)]
            result.extras[span.row] = Extras(prompt_logprobs=logprobs)
        for row, (slot, samples) in enumerate(zip(step.slots, step.samples, strict=True)):
            result.tokens.append(self.verify(slot, samples) if samples else [])
            if row in step.proposing:
                result.drafts[row] = self.draft(slot, step.depth)
                result.num_valid_drafts[row] = digest(self.tokens[slot]) % (step.depth + 1)
        return Later(result, self.is_ready())

    def verify(self, slot, samples):
        tokens, sampled = self.tokens[slot], []
        first = self.computed[slot] - samples
        for position in range(first, first + samples):
            sampled.append(self.predict(slot, position))
            if tokens[position + 1 : position + 2] != sampled[-1:]:
                break
        tokens[first + 1 :] = sampled
        self.computed[slot] = len(tokens) - 1
        return sampled

    def draft(self, slot, depth):
        """Right about two times in three. Like a draft model, it writes to the cache at each token that it reads."""
        tokens = self.tokens[slot]
        for _ in range(depth):
            for group in range(len(self.groups)):
                self.memory[self.address(group, slot, len(tokens) - 1)] = "a drafter's"
            right = expected_next(self.groups, tokens, self.seeds[slot], self.rope_lengths[slot])
            tokens.append(right if digest(tokens) % 3 else 0)
        return tokens[-depth:]
