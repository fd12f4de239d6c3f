"""The times in ADK's tables. Most are the writer's local time, and nothing in the row says so."""

import datetime
import math
import zoneinfo
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from session_store.errors import InvalidInputError

_QUARTER_HOUR = 900
_DAY = 86400
_EPOCH = datetime.datetime(1970, 1, 1)
_FIRST_EVENT_SECONDS = 90
# Two hosts' clocks may differ by this much without the clock having been put back.
_SKEW_SECONDS = 5


def zone_named(name: str | None) -> datetime.tzinfo:
    if name is None or name == "UTC":
        return datetime.UTC
    try:
        if name.startswith(("+", "-")):
            return datetime.timezone(datetime.datetime.strptime(name, "%z").utcoffset() or datetime.timedelta())
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidInputError(f"{name!r} is not a time zone. Use a name such as Europe/Berlin or UTC.") from None


def offset_name(seconds: float) -> str:
    minutes = round(seconds / 60)
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"


def readings(stored: Any, zone: datetime.tzinfo) -> tuple[float, ...]:
    """The epochs that a stored time can mean: two in the hour that repeats, none if it is not a time."""
    if isinstance(stored, int | float):
        return (float(stored),) if math.isfinite(stored) else ()
    try:
        moment = datetime.datetime.fromisoformat(stored) if isinstance(stored, str) else stored
        if moment.tzinfo is not None:
            return (moment.timestamp(),)
        if zone is datetime.UTC:
            return ((moment - _EPOCH).total_seconds(),)
        first, second = (moment.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    except (ValueError, AttributeError, OverflowError):
        return ()
    return (first, second) if second > first else (first,)


def resolve(in_stored_order: Sequence[tuple[float, ...]], not_before: float) -> list[float | None]:
    """One epoch for each event of a session. In a repeated hour, the second pass begins where time steps back."""
    chosen = [each[0] if each else None for each in in_stored_order]
    repeated_hours: dict[float, list[int]] = {}
    for place, each in enumerate(in_stored_order):
        if len(each) == 2:
            hour = next((known for known in repeated_hours if abs(known - each[0]) < _DAY), each[0])
            repeated_hours.setdefault(hour, []).append(place)
    for places in repeated_hours.values():
        times = [in_stored_order[place][0] for place in places]
        step, turn = max(((times[n - 1] - times[n], n) for n in range(1, len(times))), default=(0, 0))
        if step <= _SKEW_SECONDS:
            turn = 0 if times[0] + _SKEW_SECONDS < not_before <= in_stored_order[places[0]][1] else len(places)
        for place in places[turn:]:
            chosen[place] = in_stored_order[place][1]
    return chosen


def whole_offset(gaps: Iterable[float]) -> float | None:
    """The offset that the gaps between sessions' creation and their first events point to, if they do."""
    gaps = list(gaps)
    offsets = Counter(
        offset
        for gap in gaps
        if (offset := round(gap / _QUARTER_HOUR) * _QUARTER_HOUR)
        and abs(offset) <= 14 * 3600
        and -_SKEW_SECONDS <= gap - offset <= _FIRST_EVENT_SECONDS
    )
    # One in ten of the sessions that began late fits by chance.
    return offsets.most_common(1)[0][0] if offsets and 4 * offsets.total() >= len(gaps) else None


def for_column(epoch: float, column: Any, dialect: str, zone: datetime.tzinfo = datetime.UTC) -> Any:
    if isinstance(column, sa.Float):
        return epoch
    moment = datetime.datetime.fromtimestamp(epoch, zone)
    if dialect == "sqlite":
        return moment.replace(tzinfo=None).isoformat(" ", "microseconds")
    if _whole_seconds(column, dialect):
        moment = moment.replace(microsecond=0)
    return moment if getattr(column, "timezone", False) else moment.replace(tzinfo=None)


def next_update_time(stored: Any, now: float, column: Any, dialect: str) -> Any:
    """Always later than the stored one, which is how an old release sees that its handle is stale."""
    tick = 1 if _whole_seconds(column, dialect) else 1e-6
    return for_column(max([now, *(before + tick for before in readings(stored, datetime.UTC))]), column, dialect)


def _whole_seconds(column: Any, dialect: str) -> bool:
    return dialect == "mysql" and not getattr(column, "fsp", None)
