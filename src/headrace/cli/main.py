"""The `headrace` command. Whatever is slow to import is imported only by the subcommand that needs it."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from msgspec import Struct

from headrace.bench.options import BenchOptions
from headrace.cli.parser import Parser
from headrace.cli.terminal.options import BatchOptions, ChatOptions, SamplingOptions
from headrace.config.options import OptionError, option, options_of, pop_options
from headrace.config.server_args import Flags
from headrace.errors import EngineError, RequestError, StartupError
from headrace.launch.args.resolve import (
    ALIASES,
    ALWAYS_ON,
    META_MODEL_FLAGS,
    TUNING,
    UNSUPPORTED,
    resolve_flags,
    with_config,
)
from headrace.router.options import RouterOptions, resolve_router_options
from headrace.version import __version__

SHOW_CURSOR = "\x1b[?25h"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    values = vars(parser.parse_args(arguments))
    run, own_options = values.pop("run"), values.pop("own_options")
    try:
        if (model := values.pop("positional_model", None)) and values.setdefault("model_path", model) != model:
            raise StartupError(f"The model is named twice, as {model} and as {values['model_path']}.")
        if (path := values.pop("config", None)) is not None:  # now, since a command looks at what is given
            values = _read_flags(path, own_options) | values
        run(values)
    except (StartupError, EngineError, RequestError) as error:
        if isinstance(error, OptionError) and error.name in own_options:  # an engine's flag may come from --config
            parser.error(str(error))
        sys.exit(f"headrace: {error}")
    except KeyboardInterrupt:
        if sys.stderr.isatty():  # an engine that was ended as it loaded has left its progress bar's cursor hidden
            print(SHOW_CURSOR, file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _read_flags(path: str, own_options: set[str]) -> dict[str, Any]:
    flags = with_config({"config": path})
    if own := flags.keys() & own_options:
        raise StartupError(
            f"{path} sets {min(own)}, but may hold only the engine's flags. Give it on the command line."
        )
    return flags


def _parser() -> Parser:
    parser = Parser("headrace", description="An LLM serving engine that speaks SGLang's APIs.")
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parser.commands = commands.choices

    def add(name: str, usage: str, about: str, run: Callable[[dict[str, Any]], None], *structs: type[Struct]) -> Parser:
        command = commands.add_parser(name, help=about, description=about, usage=f"headrace {name} {usage} [options]")
        own = [each for struct in structs for each in options_of(struct).values()]
        command.add_options(own)
        command.set_defaults(run=run, own_options={each.name for each in own})
        return command

    serve = add("serve", "MODEL", "serve a model over HTTP", _serve)
    about = "chat in the terminal, with a model or with a running server"
    chat = add("chat", "MODEL", about, _chat, ChatOptions, SamplingOptions)
    bench = add("bench", "MODEL", "measure speed", _bench, BenchOptions)
    check = add("check", "MODEL", "compare a model's outputs with those of transformers", _check)
    tune = add("tune", "MODEL", "tune a model's GEMM configs on this GPU, and save the best", _tune)
    usage = "IN.jsonl -o OUT.jsonl (--model MODEL | --url URL)"
    batch = add("batch", usage, "answer a file of requests in OpenAI's batch format", _batch, BatchOptions)
    add("route", "URL ...", "load-balance requests over several servers", _route, RouterOptions)

    for command in (serve, chat, bench, check, tune):
        command.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model-path")
    for command in (serve, chat, bench, check, batch):
        _add_flags(command)
    tune.add_options([each for each in options_of(Flags).values() if each.name in META_MODEL_FLAGS], ALIASES)
    return parser


def _add_flags(command: Parser) -> None:
    command.add_argument("--config", metavar="FILE", help="a YAML file of flags, which the command line overrides")
    command.add_options(options_of(Flags).values(), ALIASES)
    for name, default in (TUNING | UNSUPPORTED | dict.fromkeys(ALWAYS_ON, False)).items():
        action = "store_true" if default is False else "store"
        command.add_argument(option(name), action=action, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def _serve(values: dict[str, Any]) -> None:
    from headrace.launch.process_client import EngineProcess

    flags = resolve_flags(values)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # uvicorn raises it again once it has drained
    if flags.node_rank:
        from headrace.launch.cluster.node import run_node

        run_node(flags, values.keys())
        return
    with ExitStack() as stack:
        processes = [stack.enter_context(closing(EngineProcess())) for _ in range(flags.dp_size)]
        from headrace.launch.serve import serve

        serve(flags, processes)


def _route(values: dict[str, Any]) -> None:
    from headrace.cli.route import route

    options = resolve_router_options(values)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    route(options)


def _chat(values: dict[str, Any]) -> None:
    from headrace.cli.terminal.chat import chat

    chat(pop_options(ChatOptions, values), pop_options(SamplingOptions, values), values)


def _batch(values: dict[str, Any]) -> None:
    from headrace.cli.terminal.batch.run import batch

    if status := batch(pop_options(BatchOptions, values), values):
        sys.exit(status)


def _bench(values: dict[str, Any]) -> None:
    from headrace.cli.bench import bench

    bench(pop_options(BenchOptions, values), values)


def _check(values: dict[str, Any]) -> None:
    from headrace.cli.check import check

    if not check(values):
        sys.exit(1)


def _tune(values: dict[str, Any]) -> None:
    from headrace.cli.tune import tune

    tune(values)
