"""JSON has neither Infinity nor NaN, so they are written in forms that are JSON and still read back exactly."""

import re

# Every other reader takes this for null. No JSON string can hold a bare tab, and we write no other white space.
NAN = "null\t \t"
_STRING_OR_WORD = re.compile(r'"(?:[^"\\]++|\\.)*+"|Infinity|NaN')


def finite(text: str, nan: str = "null") -> str:
    """JSON text with 1e999, which parses to infinity, for each bare Infinity, and with `nan` for each bare NaN."""
    if "Infinity" not in text and "NaN" not in text:
        return text
    forms = {"Infinity": "1e999", "NaN": nan}
    return _STRING_OR_WORD.sub(lambda match: forms.get(match[0], match[0]), text)
