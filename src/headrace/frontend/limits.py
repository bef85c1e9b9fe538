"""Request size limits. docs/deploy/limits.md lists all of them, and a test keeps the two in agreement."""

from headrace.errors import RequestError

# In any JSON that is read. An empty list takes three bytes to write, and 64 to hold.
MAX_CONTAINERS = 1 << 18
MAX_VALUES = 1 << 23
MAX_KEYS = 256  # in an object whose fields are known

# In one field
MAX_NAME_LENGTH = 4096  # such a string is copied for each sequence, or into each event
MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_TOOL_COPIES = 1 << 23  # bytes
MAX_CHOICES = 128
MAX_STOPS = 32
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 128
MAX_TOP_LOGPROBS = 128
MAX_LISTED_TOKENS = 4096  # in stop_token_ids, token_ids_logprob or logit_bias
MAX_GRAMMAR_LENGTH = 1 << 20

# In one call, in all. A small body can multiply, by its prompts and `n`, into gigabytes.
MAX_SEQUENCES = 4096
MAX_INPUT_VALUES = 1 << 25  # prompt tokens, and characters of grammars, salts and custom_params
MAX_LISTED_IN_CALL = 1 << 21  # biases and stop ids
MAX_STOP_PATTERNS = 256  # that differ
MAX_MEDIA = 16384
MAX_MEDIA_BYTES = 1 << 30
MAX_LOGPROBS = 1 << 23
MAX_HIDDEN_VALUES = 1 << 24
MAX_EXPERT_IDS = 1 << 26
MAX_TOKENIZED = 1 << 22  # tokens out of /tokenize, or into /detokenize


class Allowance:
    """A total that is checked as it grows, so that the work ends where the limit is passed."""

    def __init__(self, most: int, what: str, advice: str = "Split it") -> None:
        self._left = most
        self._refusal = f"The call has over {most} {what}. {advice}."

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise RequestError(self._refusal)
