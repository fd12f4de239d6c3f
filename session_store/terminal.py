"""Keeps stored text as text when it is printed."""

import datetime

# Persian, Indic scripts and emoji need the two joiners, which cannot move the cursor or reorder text.
_JOINERS = "\u200c\u200d"


def printable(text: str) -> str:
    """One line in which control characters, terminal escapes among them, are spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in text)


def as_time(epoch: float) -> str:
    try:
        return f"{datetime.datetime.fromtimestamp(epoch, datetime.UTC):%Y-%m-%d %H:%M:%S}Z"
    except (ValueError, OverflowError, OSError):
        return str(epoch)


def shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[:characters]}... ({len(text):,} characters)"
