"""Reasoning inside an opaque string that clients send back unread, so that the server has nothing to store.

It is encoded and not encrypted: the same client could have asked for the plain text.
"""

from base64 import b64decode, b64encode

PREFIX = "headrace:"


def pack(reasoning: str) -> str:
    return PREFIX + b64encode(reasoning.encode()).decode()


def unpack(receipt: str) -> str:
    """Another provider's receipt gives nothing, so that a conversation begun there can go on here."""
    try:
        return b64decode(receipt.removeprefix(PREFIX)).decode() if receipt.startswith(PREFIX) else ""
    except ValueError:
        return ""
