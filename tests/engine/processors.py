"""Logits processors for the tests to register."""

from headrace import LogitsProcessor


class Checksum(LogitsProcessor):
    """Favours a token that depends on the prompt and on every token since, so any slip in its state shows."""

    def init(self, params, prompt_ids):
        return params.get("strength", 1000), sum(prompt_ids) % 7

    def advance(self, state, token_id):
        return state[0], (state[1] * 3 + token_id) % 7

    def apply(self, state, logits):
        logits[97 + state[1] % 2] += state[0]
        return logits


class Faulty(LogitsProcessor):
    def init(self, params, prompt_ids):
        return params["method"], 0

    def advance(self, state, token_id):
        if state == ("advance", 2) or (state[0] == "on z" and token_id == ord("z")):
            raise RuntimeError("out of order")
        return state[0], state[1] + 1

    def apply(self, state, logits):
        if state == ("apply", 3):
            raise RuntimeError("out of order")
        if state == ("sparse", 3):
            return logits.to_sparse()
        return logits[:5] if state == ("shape", 3) else logits
