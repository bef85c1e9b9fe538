import logging


def start_logging(level: str) -> None:
    logger = logging.getLogger("headrace")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():  # an application's own set-up comes first
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
