"""Escapes control characters, so that text from a model, a server or a file cannot drive the terminal."""

# The C0 and C1 controls are shown as escapes, but for tab and newline. A carriage return, as in CRLF, is left out.
ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}
ESCAPES[ord("\r")] = ""
LONGEST_LINE = 600


def printable(text: str) -> str:
    """It works on single characters, so it does not matter where a stream is cut."""
    return text.translate(ESCAPES)


def one_line(text: str) -> str:
    return printable(" ".join(text.split())[:LONGEST_LINE])
