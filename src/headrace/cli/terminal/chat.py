"""`headrace chat`: an interactive or piped chat with a model or a running server."""

import asyncio
import base64
import io
import mimetypes
import os
import re
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from headrace.cli.terminal.chat_output import Reply
from headrace.cli.terminal.options import ChatOptions, SamplingOptions
from headrace.cli.terminal.target import check_target, open_endpoint
from headrace.client.endpoint import Endpoint
from headrace.client.printable import one_line
from headrace.config.text_file import decode_user_text, whole_text
from headrace.errors import RequestError, StartupError
from headrace.frontend.protocol.fields import CommonSampling, Count, Seed, parse

PROMPT = ">>> "
COMMAND = re.compile(r"/([a-z?]+)(?: +(.*))?")  # a message may well begin with a path or a comment
HELP = """\
/clear         forget the conversation, but for the system prompt
/image FILE    send a file or a URL with the next message
/exit          leave, as Ctrl-D does
Ctrl-C stops a reply. Pasted lines are one message."""

Json = dict[str, Any]


class Sampling(CommonSampling):
    """Checked at the start, or a model would load only to refuse every message."""

    max_tokens: Count | None = None
    seed: Seed | None = None


def chat(options: ChatOptions, sampling: SamplingOptions, values: dict[str, Any]) -> None:
    fields = msgspec.to_builtins(sampling)
    parse(Sampling, fields)
    check_target(options.url, values)
    images = list(map(_image_part, options.image))
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    piped = None if sys.stdin.isatty() else _piped_message()
    with open_endpoint(options.url, values) as endpoint:
        fields["model"] = asyncio.run(endpoint.model_cards())[0]["id"]
        if options.adapter:
            fields["lora_path"] = options.adapter
        conversation = ChatSession(endpoint, fields, options.system, images)
        try:
            conversation.converse() if piped is None else conversation.say(piped)
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush would fail too
            sys.exit(128 + signal.SIGPIPE)


class ChatSession:
    def __init__(self, endpoint: Endpoint, fields: Json, system: str | None, images: list[Json]) -> None:
        self._endpoint = endpoint
        self._fields = fields
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[Json] = []
        self._images = images  # for the next message
        self._console = Console(stderr=True, highlight=False)

    def converse(self) -> None:
        _enable_line_editing()
        self._console.out(one_line(f"Chatting with {self._fields['model']}. /help lists the commands."), style="dim")
        while True:
            try:
                self._handle_line(input(PROMPT).strip())
            except EOFError:
                print()
                return
            except KeyboardInterrupt:
                print()
            except RequestError as error:
                too_long = self._turns and "context length" in str(error)
                self._console.out(f"{error} /clear starts afresh." if too_long else str(error), style="red")

    def say(self, text: str) -> None:
        """A message that gets no answer is forgotten, with its images, so that it cannot spoil the next."""
        images, self._images = self._images, []
        message = {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
        reply = Reply(self._console)
        try:
            asyncio.run(
                reply.stream(self._endpoint, self._fields | {"messages": [*self._opening, *self._turns, message]})
            )
        finally:
            if reply.content:
                reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
                self._turns += [message, {"role": "assistant", "content": reply.content, **reasoning}]
        self._console.out(reply.summary(), style="dim")

    def _handle_line(self, line: str) -> None:
        match command.groups() if (command := COMMAND.fullmatch(line)) else line:
            case "":
                pass
            case str(text):
                self.say(text)
            case "exit" | "quit", None:
                raise EOFError
            case "clear", None:
                self._turns, self._images = [], []
                self._console.out("The conversation is forgotten.", style="dim")
            case "image", str(source):
                self._images.append(_image_part(source))
                self._console.out("It goes with your next message.", style="dim")
            case _:
                self._console.out(HELP, style="dim")


def _enable_line_editing() -> None:
    with suppress(ImportError):
        import readline  # which is all that `input` needs

        if "GNU" in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")


def _piped_message() -> str:
    assert isinstance(sys.stdin.buffer, io.BufferedReader)
    if message := whole_text(decode_user_text(sys.stdin.buffer), "the input").strip():
        return message
    raise StartupError("The input is empty. Pipe a message in, or run this in a terminal.")


def _image_part(source: str) -> Json:
    """A file is read here, since the server may be elsewhere."""
    if not source.startswith(("http://", "https://")):
        try:
            path = _typed_path(source)
            kind = mimetypes.guess_type(path)[0] or "image/png"
            source = f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
        except OSError as error:
            raise RequestError(one_line(f"Cannot read {source}: {error.strerror}.")) from None
    return {"type": "image_url", "image_url": {"url": source}}


def _typed_path(text: str) -> Path:
    """Dropping a file on a terminal types its name with quotes or backslashes."""
    with suppress(ValueError):
        if not Path(text).exists():
            [text] = shlex.split(text)
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)
