"""`encrypted_content`: reasoning in an opaque string that clients send back, so that the server stores nothing.

It is encoded and not encrypted: the same client could have asked for the plain text.
"""

from base64 import b64decode, b64encode

PREFIX = "headrace:"


def pack(reasoning: str) -> str:
    return PREFIX + b64encode(reasoning.encode()).decode()


def unpack(packed: str) -> str:
    """Another provider's string gives nothing, so that a conversation begun there can go on here."""
    try:
        return b64decode(packed.removeprefix(PREFIX)).decode() if packed.startswith(PREFIX) else ""
    except ValueError:
        return ""
