"""The `headrace` command. Whatever is slow to import is imported only by the subcommand that needs it."""

import argparse
import signal
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from typing import Any

from headrace.bench.options import BenchOptions, add_bench_options
from headrace.cli.parser import Parser
from headrace.cli.terminal.options import add_batch_options, add_chat_options
from headrace.config.server_args import Flags
from headrace.errors import EngineError, RequestError, StartupError
from headrace.launch.args.resolve import (
    ALWAYS_ON,
    META_MODEL_FLAGS,
    TUNING,
    UNSUPPORTED,
    add_flag_options,
    resolve_flags,
    with_config,
)
from headrace.router.options import add_router_options, resolve_router_options
from headrace.version import __version__

SHOW_CURSOR = "\x1b[?25h"


def main(arguments: Sequence[str] | None = None) -> None:
    values = vars(_parser().parse_args(arguments))
    run = values.pop("run")
    try:
        if (model := values.pop("positional_model", None)) and values.setdefault("model_path", model) != model:
            raise StartupError(f"The model is named twice, as {model} and as {values['model_path']}.")
        if (path := values.pop("config", None)) is not None:  # now, since a command looks at what is given
            values = _read_flags(path, values.keys()) | values
        run(values)
    except (StartupError, EngineError, RequestError) as error:
        sys.exit(f"headrace: {error}")
    except KeyboardInterrupt:
        if sys.stderr.isatty():  # an engine that was ended as it loaded has left its progress bar's cursor hidden
            print(SHOW_CURSOR, file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _read_flags(path: str, given: Collection[str]) -> dict[str, Any]:
    """A command's own options are always among those given, since the parser has their defaults."""
    flags = with_config({"config": path})
    if own := flags.keys() & set(given).difference(Flags.__struct_fields__, TUNING, ALWAYS_ON, UNSUPPORTED):
        raise StartupError(
            f"{path} sets {min(own)}, but may hold only the engine's flags. Give it on the command line."
        )
    return flags


def _parser() -> argparse.ArgumentParser:
    parser = Parser("headrace", description="An LLM serving engine that speaks SGLang's APIs.")
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, description in (
        ("serve", _serve, "serve a model over HTTP"),
        ("chat", _chat, "chat in the terminal, with a model or with a running server"),
        ("bench", _bench, "measure speed"),
        ("check", _check, "compare a model's outputs with those of transformers"),
        ("tune", _tune, "tune a model's MoE GEMM configs on this GPU, and save the best"),
    ):
        command = commands.add_parser(
            name, help=description, description=description, usage=f"headrace {name} MODEL [options]"
        )
        command.set_defaults(run=run)
        command.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model-path")
        if run is _chat:
            add_chat_options(command)
        elif run is _bench:
            add_bench_options(command)
        add_flag_options(command, META_MODEL_FLAGS if run is _tune else None)
    description = "answer a file of requests in OpenAI's batch format"
    usage = "headrace batch IN.jsonl -o OUT.jsonl (--model MODEL | --url URL) [options]"
    command = commands.add_parser("batch", help=description, description=description, usage=usage)
    command.set_defaults(run=_batch)
    add_batch_options(command)
    add_flag_options(command)
    description = "load-balance requests over several servers"
    command = commands.add_parser(
        "route", help=description, description=description, usage="headrace route URL ... [options]"
    )
    command.set_defaults(run=_route)
    add_router_options(command)
    return parser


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

    chat(values)


def _batch(values: dict[str, Any]) -> None:
    from headrace.cli.terminal.batch.run import batch

    if status := batch(values):
        sys.exit(status)


def _bench(values: dict[str, Any]) -> None:
    from headrace.cli.bench import bench

    bench(BenchOptions(**{name: values.pop(name) for name in BenchOptions._fields}), values)


def _check(values: dict[str, Any]) -> None:
    from headrace.cli.check import check

    if not check(values):
        sys.exit(1)


def _tune(values: dict[str, Any]) -> None:
    from headrace.cli.tune import tune

    tune(values)
