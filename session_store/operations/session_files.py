"""Reads our own exports, and the session files of `adk web`, as a stream of things to store."""

import itertools
import json
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from session_store import codec
from session_store.codec import Document, EventRow
from session_store.errors import InvalidInputError
from session_store.flatten import Limits, flatten
from session_store.jsontext import loads
from session_store.operations import foreign
from session_store.operations.exporting import FORMAT, RECORD
from session_store.storage.records import SessionKey, split_state

# A session file is parsed whole; an export only a line at a time.
MAX_JSON_CHARACTERS = 2**30


class State(NamedTuple):
    scope: str
    owner: tuple[str, ...]
    values: Document
    # When each key was last set, in the order of `values`.
    times: list[float]


@dataclass
class FileSession:
    key: SessionKey
    create_time: float
    update_time: float
    state: State
    events: Iterator[EventRow]


class SessionFile:
    def __init__(self, stream: IO[str], name: str, limits: Limits) -> None:
        self._stream = stream
        self._name = name
        self._limits = limits
        self._line = 0

    def refusal(self, reason: object) -> InvalidInputError:
        place = f"{self._name}, line {self._line}" if self._line else self._name
        return InvalidInputError(f"{place}: {str(reason).rstrip('.')}. Nothing was imported.")

    def __iter__(self) -> Iterator[State | FileSession]:
        """Each session's events must be read to their end before the next item."""
        values, unfinished, empty = self._values(), False, True
        for value in values:
            empty = False
            try:
                if isinstance(value, dict) and RECORD in value:
                    unfinished = value[RECORD] != "end"
                    yield from self._record(value, values)
                else:
                    for session in value if isinstance(value, list) else [value]:
                        yield from self._foreign(session)
            except KeyError as missing:
                raise self.refusal(f"{missing} is missing") from None
            except (ValueError, TypeError, AttributeError, OverflowError) as error:
                raise self.refusal(error) from None
        if unfinished or empty:
            raise self.refusal("the file is empty" if empty else "the export is cut off: its last line is missing")

    def _values(self) -> Iterator[Any]:
        self._stream.seek(0)
        self._line, first, spans_lines = 0, True, False
        try:
            while text := self._stream.readline(MAX_JSON_CHARACTERS):
                self._line += 1
                if text.isspace():
                    continue
                try:
                    value = _parsed(text)
                except json.JSONDecodeError as error:
                    # A first line that only ends too soon begins one value over many lines.
                    if not (spans_lines := first and error.pos >= len(text.rstrip())):
                        raise
                    value = _parsed(text + self._stream.read(MAX_JSON_CHARACTERS))
                first = False
                yield value
        except UnicodeDecodeError:
            raise InvalidInputError(f"{self._name} is not UTF-8 text. Unpack it, or save it again as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            self._line += getattr(error, "lineno", 1) - 1 if spans_lines else 0
            raise self.refusal(f"not valid JSON ({getattr(error, 'msg', error)})") from None

    def _record(self, record: Document, following: Iterator[Any]) -> Iterator[State | FileSession]:
        kind = record[RECORD]
        if kind in ("app_state", "user_state"):
            scope = kind.removesuffix("_state")
            owner = (record["app_name"],) if scope == "app" else (record["app_name"], record["user_id"])
            yield self._state(scope, owner, record["state"], record["key_times"])
        elif kind == "session":
            key = SessionKey(record["app_name"], record["user_id"], record["id"])
            state = self._state("session", key, record["state"], record["key_times"])
            count = record["event_lines"]
            if not isinstance(count, int) or not 0 <= count <= sys.maxsize:
                raise ValueError("event_lines is not a count, such as 12")
            events = self._rows(itertools.islice(following, count), count, dict)
            yield FileSession(key, _time(record["create_time"]), _time(record["last_update_time"]), state, events)
        elif kind != "end" or record["format"] != FORMAT:
            raise ValueError("a later release of adk-session-store wrote this export; upgrade the package")

    def _foreign(self, session: Any) -> Iterator[State | FileSession]:
        if not isinstance(session, dict) or not (session.keys() & {"appName", "app_name"}):
            raise ValueError("this is neither a line of an export nor a session with an appName, a userId and an id")
        if RECORD in session:
            raise ValueError(
                "this is an export inside a JSON array. Import it as it was written, a record on each line"
            )
        fields = {name.replace("_", "").lower(): value for name, value in session.items() if value is not None}
        key = SessionKey(fields["appname"], fields.get("userid"), fields.get("id"))  # type: ignore[arg-type]
        updated = foreign.to_seconds(fields.get("lastupdatetime")) or None
        places = itertools.count(1)
        events = fields.get("events", [])
        rows = list(
            self._rows(iter(events), len(events), lambda e: foreign.to_document(e, f"imported-{next(places)}", updated))
        )
        updated = rows[-1].timestamp if rows else _time(updated or time.time())
        state = fields.get("state", {})
        for scope, owner in (("app", key[:1]), ("user", key[:2])):
            yield self._state(scope, owner, state, [updated] * len(state))
        own = self._state("session", key, state, [updated] * len(state))
        yield FileSession(key, rows[0].timestamp if rows else updated, updated, own, iter(rows))

    def _state(self, scope: str, owner: tuple[str, ...], state: Any, times: list[Any]) -> State:
        for field, value in zip(SessionKey._fields, owner, strict=False):
            codec.check_id(field, value)
        if not isinstance(state, dict):
            raise ValueError("state is not a JSON object")
        values = split_state(flatten(state, self._limits)).get(scope, {})
        # Keys that were added by hand count as old.
        return State(scope, tuple(owner), values, [*map(_time, times), *[0.0] * len(values)][: len(values)])

    def _rows(self, events: Iterator[Any], count: int, to_document: Any) -> Iterator[EventRow]:
        ids: set[str] = set()
        for event in events:
            try:
                if isinstance(event, dict) and RECORD in event:
                    break
                document = flatten(to_document(event), self._limits)
                codec.check_document(document)
                row = codec.document_to_row(document)
                self._limits.check_size(codec.texts_of(row))
                if row.id in ids:
                    raise ValueError(f"its id {row.id!r} is used twice")
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                raise self.refusal(f"event {len(ids) + 1} of the session: {error}") from None
            ids.add(row.id)
            yield row
        if len(ids) != count:
            raise self.refusal(f"the export is cut off: a session has {len(ids)} of its {count} events")


def _parsed(text: str) -> Any:
    if len(text) >= MAX_JSON_CHARACTERS:
        raise ValueError(f"one value has over {MAX_JSON_CHARACTERS:,} characters")
    return loads(text)


def _time(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError("a time is not a number of seconds")
    return float(value)
