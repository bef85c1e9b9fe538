"""The keywords of strings and numbers, and the bounds of counts, within what llguidance takes."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal

from headrace.frontend.schemas.document import Schema
from headrace.frontend.schemas.keywords import values_of
from headrace.frontend.schemas.patterns import is_regular

LeaveOut = Callable[[str], None]

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
UUID_VERSIONS = {f"uuid{version}": f"^.{{14}}{version}.{{4}}[89abAB]" for version in range(1, 9)}  # pydantic's
LARGEST_COUNT = 2**31 - 1  # no output is that long
LARGEST_BOUND = 2**63 - 1024  # the last double that is an int64
SMALLEST_BOUND = 1e-30  # each leading zero nests a group in the number's pattern
MULTIPLE_DIGITS = 9


def count_keywords(parts: Sequence[Schema], lower: str, upper: str) -> Schema:
    plain = {}
    if (fewest := max(values_of(parts, lower), default=0)) > 0:
        plain[lower] = int(min(fewest, LARGEST_COUNT))
    if (most := min(values_of(parts, upper), default=LARGEST_COUNT)) < LARGEST_COUNT:
        plain[upper] = int(most)
    return plain


def string_keywords(parts: Sequence[Schema], leave_out: LeaveOut) -> Schema:
    """Any other `format` is an annotation."""
    plain = count_keywords(parts, "minLength", "maxLength")
    shapes: list[Schema] = []
    for name in dict.fromkeys(values_of(parts, "format")):
        if name in FORMATS:
            shapes.append({"format": name})
        elif name in UUID_VERSIONS:
            shapes.append({"format": "uuid", "pattern": UUID_VERSIONS[name]})
    for pattern in dict.fromkeys(values_of(parts, "pattern")):
        if is_regular(pattern):
            shapes.append({"pattern": pattern})
        else:
            leave_out("pattern")
    if len(shapes) > 1:
        plain["allOf"] = shapes
    elif shapes:
        plain |= shapes[0]
    return plain


def number_keywords(parts: Sequence[Schema], leave_out: LeaveOut) -> Schema:
    plain: Schema = {}
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if bounds := values_of(parts, keyword):
            upper = min(LARGEST_BOUND, *(sign * bound for bound in bounds))  # a lower bound is mirrored
            if upper < -LARGEST_BOUND or 0 < abs(upper) < SMALLEST_BOUND:
                leave_out(keyword)
            elif float(upper) > upper:  # llguidance reads a double, which must not be rounded outwards
                plain[keyword] = sign * int(math.nextafter(upper, -math.inf))
            else:
                plain[keyword] = sign * upper
    for multiple in dict.fromkeys(values_of(parts, "multipleOf")):
        is_short = multiple < 10**MULTIPLE_DIGITS and len(Decimal(str(multiple)).as_tuple().digits) <= MULTIPLE_DIGITS
        if is_short and multiple >= SMALLEST_BOUND and "multipleOf" not in plain:
            plain["multipleOf"] = multiple
        else:
            leave_out("multipleOf")
    return plain
