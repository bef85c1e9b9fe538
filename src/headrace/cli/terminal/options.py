"""The options of `headrace chat` and `headrace batch`. `headrace --help` imports this, so it imports nothing slow."""

import argparse
from pathlib import Path
from typing import NamedTuple

URL_HELP = "a running server to use instead, with its --api-key or $OPENAI_API_KEY"
SAMPLING = {
    "max_tokens": (int, "the longest reply; by default it may fill the context"),
    "temperature": (float, "0 always takes the likeliest token; these default to the model's own settings"),
    "top_p": (float, "sample from the likeliest tokens that add up to this"),
    "top_k": (int, "sample from so many of the likeliest tokens"),
    "min_p": (float, "leave out tokens less likely than this share of the likeliest"),
    "repetition_penalty": (float, "above 1, it discourages tokens that have occurred"),
    "seed": (int, "makes replies repeatable"),
    "reasoning_effort": (str, "low, medium or high; none turns reasoning off"),
}


class ChatOptions(NamedTuple):
    url: str | None
    system: str | None
    images: list[str]
    adapter: str | None


class BatchOptions(NamedTuple):
    url: str | None
    input: Path
    output: Path
    concurrency: int | None
    retry_seconds: float


def add_chat_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=URL_HELP)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument(
        "--image", dest="images", action="append", default=[], metavar="FILE",
        help="a file or URL to send with the first message; it may be given several times",
    )  # fmt: skip
    parser.add_argument("--adapter", metavar="NAME", help="one of the server's LoRA adapters")
    for name, (kind, about) in SAMPLING.items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind, metavar="VALUE", help=about)


def add_batch_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.jsonl", help="requests, in OpenAI's batch format")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.jsonl",
        help="gets a row for each request; if it has some already, the batch resumes",
    )  # fmt: skip
    parser.add_argument("--url", help=URL_HELP)
    parser.add_argument(
        "--concurrency", type=int, metavar="N", help="requests in flight; by default twice what the server runs at once"
    )
    parser.add_argument(
        "--retry-seconds", type=float, default=60.0, metavar="SECONDS",
        help="how long to retry a server that is busy or gone (default: 60)",
    )  # fmt: skip
