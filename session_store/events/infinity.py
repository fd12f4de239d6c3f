"""JSON has no Infinity, but 1e999 is JSON and parses to it."""

import re

_STRING_OR_INFINITY = re.compile(r'("(?:[^"\\]++|\\.)*+")|Infinity')


def finite(text: str) -> str:
    """JSON text with 1e999 for each bare Infinity."""
    return _STRING_OR_INFINITY.sub(lambda match: match[1] or "1e999", text) if "Infinity" in text else text
