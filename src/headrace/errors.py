"""The public exceptions. Each message names the cause and, where there is one, the remedy."""


class StartupError(ValueError):
    """The flags, the checkpoint or the machine do not allow an engine to start."""


class RequestError(ValueError):
    """One request was refused or failed. Others are not affected."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class EngineError(RuntimeError):
    """The engine has died, hangs or was shut down, and serves nothing more."""
