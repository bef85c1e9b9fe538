"""Logging setup: text lines or JSON (--log-format)."""

import json
import logging
from datetime import UTC, datetime

from headrace.config.server_args import LogFormat


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        severity = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        return f"[{self.formatTime(record, '%H:%M:%S')}] {severity}{record.message}"


class JsonFormatter(logging.Formatter):
    """A record's `fields` become keys. Its `event`, if it has one, stands for a message that only repeats them."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": getattr(record, "event", None) or record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def start_logging(level: str, log_format: LogFormat = "text") -> None:
    logging.getLogger("headrace").setLevel(level.upper())
    for logger in map(logging.getLogger, ("headrace", "uvicorn")):
        if not logger.hasHandlers():  # an application's own set-up comes first
            logger.addHandler(logging.StreamHandler())
            logger.handlers[0].set_name(__name__)
        for handler in logger.handlers:
            if handler.name == __name__:
                handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
