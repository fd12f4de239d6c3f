"""The times in ADK's tables. Most are the writer's local time, and nothing in the row says so."""

import datetime
import math
import time
import zoneinfo
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from session_store.errors import InvalidInputError
from session_store.events.foreign.times import to_seconds
from session_store.legacy.dialects import Dialect
from session_store.legacy.dialects.base import ServerZone, midwinter_and_midsummer

_QUARTER_HOUR = 900
_DAY = 86400
_EPOCH = datetime.datetime(1970, 1, 1)
# Most sessions get their first event within this time.
_FIRST_EVENT_SECONDS = 90
# Two hosts' clocks may differ by this much. Only a larger step back in time means that daylight saving has ended.
_SKEW_SECONDS = 5
# The likely zone for each common pair of winter and summer offsets, where a server has only an abbreviation.
_COMMON_ZONES = (
    *(f"America/{city}" for city in ("Los_Angeles", "Denver", "Chicago", "New_York")),
    *(f"Europe/{city}" for city in ("London", "Berlin", "Helsinki")),
    "Australia/Sydney",
)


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


def name_of(server: ServerZone, writers: str | None = None) -> str:
    """A name that `zone_named` takes. MySQL may only say `PST`. Then the `writers`' zone serves, if it is alike."""
    for name in filter(None, (server.name, writers, *_COMMON_ZONES)):
        try:
            zone = zone_named(name)
        except InvalidInputError:
            continue
        offsets = [zone.utcoffset(day) for day in midwinter_and_midsummer().values()]
        if offsets == [datetime.timedelta(seconds=each) for each in (server.in_january, server.in_july)]:
            return name
    return offset_name(min(server.in_january, server.in_july))


def possible_epochs(stored: Any, zone: datetime.tzinfo) -> tuple[float, ...]:
    """The epochs that a stored time can mean: two when daylight saving ends, none if it is not a time."""
    try:
        if isinstance(stored, (int, float)):
            return (float(to_seconds(stored)),) if math.isfinite(stored) else ()
        moment = datetime.datetime.fromisoformat(stored) if isinstance(stored, str) else stored
        if moment.tzinfo is not None:
            return (moment.timestamp(),)
        if zone is datetime.UTC:
            return ((moment - _EPOCH).total_seconds(),)
        first, second = (moment.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    except (ValueError, AttributeError, OverflowError):
        return ()
    return (first, second) if second > first else (first,)


def first_epoch(stored: Any, zone: datetime.tzinfo = datetime.UTC) -> float | None:
    return next(iter(possible_epochs(stored, zone)), None)


def earliest(possible: Iterable[tuple[float, ...]]) -> float | None:
    return min((each[0] for each in possible if each), default=None)


def follows_soon(gap: float) -> bool:
    """Whether a first event this many seconds after its session's creation rules out an offset between the two."""
    return -_SKEW_SECONDS <= gap < _QUARTER_HOUR


def creation_epoch(stored: Any, clocks: Sequence[datetime.tzinfo], first_event: float | None = None) -> float:
    """Reads `create_time` in the first of the `clocks`, unless only another puts it just before the first event."""
    now = time.time()
    readings = [epoch for clock in clocks for epoch in possible_epochs(stored, clock)] or [now]
    return next((epoch for epoch in readings if follows_soon((first_event or now) - epoch)), readings[0])


def resolve(in_stored_order: Sequence[tuple[float, ...]], not_before: float) -> list[float | None]:
    """Picks one of the possible epochs for each event of a session.

    When daylight saving ends, an hour of local time occurs twice. If the stored times step back within that hour, the
    events from the largest step onwards are in its second occurrence. If they do not, all are in the first, unless
    that would put them before `not_before`.
    """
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
    """The time zone offset, if any, that explains the gaps between sessions' creation and their first events."""
    gaps = list(gaps)
    offsets = Counter(
        offset
        for gap in gaps
        if (offset := round(gap / _QUARTER_HOUR) * _QUARTER_HOUR)
        and abs(offset) <= 14 * 3600
        and -_SKEW_SECONDS <= gap - offset <= _FIRST_EVENT_SECONDS
    )
    if not offsets:
        return None
    # One in ten long gaps looks like an offset by chance. So a quarter of all gaps must do so, or most of the long ones
    # must show the same offset, as London's do in summer.
    [(offset, count)] = offsets.most_common(1)
    long_gaps = sum(not follows_soon(gap) for gap in gaps)
    return offset if 4 * offsets.total() >= len(gaps) or (count >= 3 and 2 * count > long_gaps) else None


def for_column(epoch: float, column: Any, dialect: Dialect, zone: datetime.tzinfo = datetime.UTC) -> Any:
    if isinstance(column, sa.Float):
        return epoch
    return dialect.time_value(datetime.datetime.fromtimestamp(epoch, zone), column)


def next_update_time(stored: Any, now: float, column: Any, dialect: Dialect) -> Any:
    """Always later than the stored one, because an old release detects a stale handle by comparing the two."""
    tick = 1 if dialect.keeps_whole_seconds(column) else 1e-6
    return for_column(max([now, *(before + tick for before in possible_epochs(stored, datetime.UTC))]), column, dialect)
