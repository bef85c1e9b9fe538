"""A runner with no model. Its next token is a hash of what it reads through the page tables.

Each cache entry records whose prefix it belongs to, so a page that is stale, shared wrongly or given away too early
changes the tokens.
"""

import zlib

from headrace.contract.sampling import Score
from headrace.contract.step import StepResult

VOCAB = 5


def digest(*values):
    return zlib.crc32(repr(values).encode())


def next_token(windows, entries_of, position, seed):
    seen = [[entries_of(group, at) for at in range(max(0, position - (window or 10**9) + 1), position + 1)]
            for group, window in enumerate(windows)]  # fmt: skip
    return digest(seen, seed) % VOCAB


def expected_next(windows, tokens, seed):
    """What follows `tokens`, worked out with no cache at all."""
    return next_token(windows, lambda group, at: digest(group, tokens[: at + 1]), len(tokens) - 1, seed)


def expected_output(windows, prompt, sampling):
    tokens = list(prompt)
    while len(tokens) - len(prompt) < sampling.max_new_tokens:
        tokens.append(expected_next(windows, tokens, sampling.seed))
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
        self.windows = capacity.windows
        self.is_ready = is_ready
        self.steps = []
        self.tokens, self.computed, self.seeds = {}, {}, {}
        self.tables = {}  # (group, slot, index) -> page
        self.memory = {}  # (group, page, offset) -> entry

    def address(self, group, slot, position):
        index, offset = divmod(position, self.capacity.page_size)
        return group, self.tables[group, slot, index], offset

    def predict(self, slot, position):
        return next_token(
            self.windows, lambda group, at: self.memory[self.address(group, slot, at)], position, self.seeds[slot]
        )

    def forward(self, step):
        self.steps.append(step)
        assert sum(step.counts) <= self.capacity.step_tokens
        assert len(set(step.slots)) == len(step.slots) and max(step.slots) < self.capacity.slots
        for join in step.joins:
            self.tokens[join.slot] = join.tokens.tolist()
            self.computed[join.slot] = join.computed
            self.seeds[join.slot] = join.sampling.seed
        for write in step.page_writes:
            for index, page in enumerate(write.pages, write.first):
                assert 1 <= page <= self.capacity.pool(self.windows[write.group])
                self.tables[write.group, write.slot, index] = page
        sharing = [row for prefix in step.shared for row in prefix.rows]
        assert len(set(sharing)) == len(sharing)
        assert sum(step.counts[row] for row in sharing) <= len(step.slots) + self.capacity.step_drafts
        for prefix in step.shared:
            slots = [step.slots[row] for row in prefix.rows]
            assert min(self.computed[slot] for slot in slots) >= prefix.length
            assert len({tuple(self.tokens[slot][: prefix.length]) for slot in slots}) == 1
        # As in a real layer, all rows write before any reads.
        for slot, count, end in zip(step.slots, step.counts, step.ends, strict=True):
            for position in range(self.computed[slot], self.computed[slot] + count):
                assert position < min(len(self.tokens[slot]), end, self.capacity.context)
                for group in range(len(self.windows)):
                    self.memory[self.address(group, slot, position)] = digest(group, self.tokens[slot][: position + 1])
            self.computed[slot] += count

    def sample(self, step, masks):
        result = StepResult([], {}, {}, {}, {})
        for span in step.prompt_spans:
            slot = step.slots[span.row]
            first = self.computed[slot] - step.counts[span.row] + span.first
            result.prompt_scores[span.row] = [
                Score(self.predict(slot, at), [], []) for at in range(first, first + span.count)
            ]
        for row, (slot, samples) in enumerate(zip(step.slots, step.samples, strict=True)):
            result.tokens.append(self.verify(slot, samples) if samples else [])
            if samples and self.capacity.drafts:
                result.drafts[row] = self.draft(slot)
                result.promising[row] = digest(self.tokens[slot]) % (self.capacity.drafts + 1)
        return Later(result, self.is_ready())

    def verify(self, slot, samples):
        tokens, drawn = self.tokens[slot], []
        first = self.computed[slot] - samples
        for position in range(first, first + samples):
            drawn.append(self.predict(slot, position))
            if tokens[position + 1 : position + 2] != drawn[-1:]:
                break
        tokens[first + 1 :] = drawn
        self.computed[slot] = len(tokens) - 1
        return drawn

    def draft(self, slot):
        """Right about two times in three."""
        tokens = self.tokens[slot]
        for _ in range(self.capacity.drafts):
            tokens.append(expected_next(self.windows, tokens, self.seeds[slot]) if digest(tokens) % 3 else 0)
        return tokens[-self.capacity.drafts :]
