"""The options of `headrace chat` and `headrace batch`. `headrace --help` imports this, so it imports nothing slow."""

from pathlib import Path
from typing import Annotated

from msgspec import Struct

from headrace.config.options import About
from headrace.errors import StartupError

URL = About("a running server to use instead, with its --api-key or $OPENAI_API_KEY", metavar="URL")
IMAGE_HELP = "a file or URL to send with the first message; it may be given several times"
OUTPUT_HELP = "gets a row for each request; if it has some already, the batch resumes"


class ChatOptions(Struct, frozen=True, kw_only=True):
    url: Annotated[str | None, URL] = None
    system: Annotated[str | None, About("a system prompt", metavar="TEXT")] = None
    image: Annotated[list[str], About(IMAGE_HELP, nargs=1, metavar="FILE")] = []
    adapter: Annotated[str | None, About("one of the server's LoRA adapters", metavar="NAME")] = None


class SamplingOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Fields of each request that `headrace chat` sends."""

    max_tokens: Annotated[int | None, About("the longest reply; by default it may fill the context")] = None
    temperature: Annotated[
        float | None, About("0 always takes the likeliest token; these default to the model's own settings")
    ] = None
    top_p: Annotated[float | None, About("sample from the likeliest tokens that add up to this")] = None
    top_k: Annotated[int | None, About("sample from so many of the likeliest tokens")] = None
    min_p: Annotated[float | None, About("leave out tokens less likely than this share of the likeliest")] = None
    repetition_penalty: Annotated[float | None, About("above 1, it discourages tokens that have occurred")] = None
    seed: Annotated[int | None, About("makes replies repeatable")] = None
    reasoning_effort: Annotated[str | None, About("low, medium or high; none turns reasoning off")] = None


class BatchOptions(Struct, frozen=True, kw_only=True):
    input: Annotated[Path, About("requests, in OpenAI's batch format", positional=True, metavar="IN.jsonl")]
    output: Annotated[Path, About(OUTPUT_HELP, short="-o", required=True, metavar="OUT.jsonl")]
    url: Annotated[str | None, URL] = None
    concurrency: Annotated[
        int | None, About("requests in flight; by default twice what the server runs at once", metavar="N")
    ] = None
    retry_seconds: Annotated[float, About("how long to retry a server that is busy or gone", metavar="SECONDS")] = 60

    def __post_init__(self) -> None:
        if self.concurrency is not None and self.concurrency < 1:
            raise StartupError(f"--concurrency is {self.concurrency}, but must be at least 1.")
        if not self.retry_seconds >= 0:
            raise StartupError(f"--retry-seconds is {self.retry_seconds:g}, but must be at least 0.")
