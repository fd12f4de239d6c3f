"""The ways in which the SDKs write a time."""

import datetime
from typing import Any

# As seconds this is the year 5138, and as milliseconds 1973.
_MILLISECONDS_FROM = 1e11


def to_seconds(moment: Any) -> Any:
    """TypeScript, Java and Kotlin count milliseconds. Go and Vertex AI write RFC 3339."""
    if isinstance(moment, str):
        try:
            parsed = datetime.datetime.fromisoformat(moment)
        except ValueError:
            raise ValueError(f"the time {moment!r} is text, but not a date such as 2026-01-31T12:00:00Z") from None
        if parsed.tzinfo is None:
            raise ValueError(f"the time {moment!r} names no zone")
        return parsed.timestamp()
    if isinstance(moment, int | float) and moment >= 1000 * _MILLISECONDS_FROM:
        raise ValueError(f"the time {moment} is neither seconds nor milliseconds since 1970")
    return moment / 1000 if isinstance(moment, int | float) and moment >= _MILLISECONDS_FROM else moment


def from_protobuf(moment: Any) -> Any:
    """Java and Kotlin send Vertex AI `{"seconds": 1, "nanos": 5}`. Any other value is returned as it is."""
    if isinstance(moment, dict) and "seconds" in moment and moment.keys() <= {"seconds", "nanos"}:
        seconds, nanos = str(moment["seconds"]), str(moment.get("nanos", 0))
        if seconds.isdecimal() and nanos.isdecimal():
            return float(seconds) + float(nanos) / 1e9
    return moment
