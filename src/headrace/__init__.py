"""An LLM serving engine that speaks SGLang's APIs and installs with torch alone."""

from typing import TYPE_CHECKING, Any

from headrace.errors import EngineError, RequestError, StartupError
from headrace.version import __version__

if TYPE_CHECKING:
    from headrace.launch.engine import Engine
    from headrace.sampling import LogitsProcessor

__all__ = ["Engine", "EngineError", "LogitsProcessor", "RequestError", "StartupError", "__version__"]


def __getattr__(name: str) -> Any:
    # Imported on first use: the command line and the engine's own process start sooner without them.
    if name == "Engine":
        from headrace.launch.engine import Engine

        return Engine
    if name == "LogitsProcessor":
        from headrace.sampling import LogitsProcessor

        return LogitsProcessor
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")
