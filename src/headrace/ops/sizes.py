"""Integer rounding for sizes."""


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
