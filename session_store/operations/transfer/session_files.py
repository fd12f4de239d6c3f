"""Reads our own exports, and the session files of any SDK, as a stream of sessions and shared state."""

import dataclasses
import itertools
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from session_store.errors import InvalidInputError
from session_store.events.codec import Codec, NewEvent
from session_store.events.documents import Document
from session_store.events.flatten import flatten
from session_store.events.foreign import jvm, sessions
from session_store.events.foreign.documents import to_document, unknown_fields
from session_store.events.foreign.times import from_protobuf, to_seconds
from session_store.events.ids import check_id
from session_store.events.jsontext import loads
from session_store.events.state import Scope, split_state, without_temp
from session_store.operations.transfer import run_records
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.sessions.state import STATE_TABLES

RECORD = "session_store_record"
FORMAT = 1
# A session file is parsed whole; an export only a line at a time.
MAX_JSON_CHARACTERS = 2**30
_KEY_FIELDS = ("appName", "userId", "id")
_WHOLE_SESSIONS = "Save each session with all its events, or use `session-store export --service`"
_BOM = "\ufeff"
_NOT_SPACE = re.compile(rf"[^\s{_BOM}]")
_SAYS_NOTHING = {"id", "invocation_id", "timestamp", "actions"}
_SCOPE_BY_RECORD = {"app_state": Scope.APP, "user_state": Scope.USER}


class _RefusedFile(InvalidInputError):
    """Its message already names the place in the file."""


class FileState(NamedTuple):
    scope: Scope
    owner: Owner
    values: Document
    # When each key was last set, in the order of `values`.
    times: list[float]


@dataclass
class FileSession:
    key: SessionKey
    create_time: float
    update_time: float
    state: FileState
    length: int
    events: Iterator[NewEvent]
    # The ids of those that have no time in the file.
    undated_events: frozenset[str] = frozenset()
    runs: Sequence[run_records.RunRecord] = ()


class SessionFile:
    def __init__(self, stream: IO[str], name: str, codec: Codec) -> None:
        self._stream = stream
        self._name = name
        self._codec = codec
        # Base64 makes an attachment larger in the file, so allow more here. `_rows` checks the real size.
        room = codec.limits.max_event_bytes * (2 if codec.min_attachment_bytes else 1)
        self._with_base64 = dataclasses.replace(codec.limits, max_event_bytes=room)
        self._line = 0
        # The fields of sessions that are not stored, and those of events that a loaded event goes without.
        self.dropped_fields: set[str] = set()
        self.unknown_fields: set[str] = set()

    def refusal(self, reason: object) -> InvalidInputError:
        place = f"{self._name}, line {self._line}" if self._line else self._name
        return _RefusedFile(f"{place}: {str(reason).rstrip('.')}. Nothing was imported.")

    def __iter__(self) -> Iterator[FileState | FileSession]:
        """Each session's events must be read to their end before the next item."""
        values, unfinished, empty = self._values(), False, True
        for value in values:
            empty = False
            try:
                if isinstance(value, dict) and RECORD in value:
                    unfinished = value[RECORD] != "end"
                    yield from self._record(value, values)
                else:
                    for reply in value if isinstance(value, list) else [value]:
                        for session in _sessions_in(reply):
                            yield from self._foreign(session)
            except _RefusedFile:
                raise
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
                # Files that were joined with `cat` can each start with a BOM.
                if not (text := text.removeprefix(_BOM)).strip():
                    continue
                try:
                    values: Iterable[Any] = [loads(_within_the_limit(text))]
                except json.JSONDecodeError as error:
                    # If the first line is only incomplete, the file's values each take many lines.
                    if not (spans_lines := first and error.pos >= len(text.rstrip())):
                        raise
                    values = _one_after_another(text + self._stream.read(MAX_JSON_CHARACTERS))
                first = False
                yield from values
        except UnicodeDecodeError:
            raise InvalidInputError(f"{self._name} is not UTF-8 text. Unpack it, or save it again as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            self._line += getattr(error, "lineno", 1) - 1 if spans_lines else 0
            hint = ". Look for a comment, a header or a stray comma" if isinstance(error, json.JSONDecodeError) else ""
            raise self.refusal(f"not valid JSON ({getattr(error, 'msg', error)}){hint}") from None

    def _record(self, record: Document, following: Iterator[Any]) -> Iterator[FileState | FileSession]:
        kind = record[RECORD]
        if kind in ("app_state", "user_state"):
            scope = _SCOPE_BY_RECORD[kind]
            owner = tuple(record[name] for name in STATE_TABLES[scope].owner_names)
            yield self._state(scope, owner, record["state"], record["key_times"])
        elif kind == "session":
            key = SessionKey(record["app_name"], record["user_id"], record["id"])
            state = self._state(Scope.SESSION, key, record["state"], record["key_times"])
            count = record["event_lines"]
            if not isinstance(count, int) or not 0 <= count <= sys.maxsize:
                raise ValueError("event_lines is not a count, such as 12")
            events = self._rows(itertools.islice(following, count), count, dict)
            times = _time(record["create_time"]), _time(record["last_update_time"])
            undated, runs = frozenset(record.get("undated_events", ())), record.get("runs", [])
            yield FileSession(key, *times, state, count, events, undated, run_records.parse(runs, count))
        elif kind != "end" or record["format"] != FORMAT:
            raise ValueError("a later release of adk-session-store wrote this export; upgrade the package")

    def _foreign(self, session: Any) -> Iterator[FileState | FileSession]:
        fields = _session_fields(session)
        self.dropped_fields |= fields.keys() - sessions.FIELD_NAMES
        key = SessionKey(*(fields[name] for name in _KEY_FIELDS))
        # Some SDKs write a time that is not set as 0, or as the year 1.
        created, given = (
            max(_time(to_seconds(from_protobuf(fields.get(name) or 0))), 0.0)
            for name in ("createTime", "lastUpdateTime")
        )
        places, moment, undated = itertools.count(1), given or time.time(), set()

        def with_id_and_time(event: Any) -> Document:
            document, place = _refusing_blanks(to_document(event)), next(places)
            document["id"] = document.get("id") or f"imported-{place}"
            if "timestamp" not in document:
                undated.add(str(document["id"]))
            return {"timestamp": moment} | document

        events, state = fields.get("events", []), jvm.without_removed(fields.get("state", {}))
        rows = list(self._rows(iter(events), len(events), with_id_and_time))
        times = [new.row.timestamp for new in rows if new.row.timestamp > 0] or [moment]
        # Not the time of the import, or a second one would overwrite values that were set after the first.
        state_time = max([given, *(new.row.timestamp for new in rows if new.row.id not in undated)])
        for scope in Scope.APP, Scope.USER:
            yield self._state(scope, STATE_TABLES[scope].owner_of(key), state, [state_time] * len(state))
        own = self._state(Scope.SESSION, key, state, [state_time] * len(state))
        yield FileSession(key, created or times[0], times[-1], own, len(rows), iter(rows), frozenset(undated))

    def _state(self, scope: Scope, owner: Owner, state: Any, times: list[Any]) -> FileState:
        for field, value in zip(SessionKey._fields, owner, strict=False):
            check_id(field, value)
        if not isinstance(state, dict):
            raise ValueError("state is not a JSON object")
        self.dropped_fields |= {f"state.{name}" for name in state.keys() - without_temp(state).keys()}
        values = split_state(flatten(state, self._codec.limits)).get(scope, {})
        # A key that was added to the file by hand has no time, and counts as old.
        return FileState(scope, tuple(owner), values, [*map(_time, times), *[0.0] * len(values)][: len(values)])

    def _rows(self, events: Iterator[Any], count: int, read: Callable[[Any], Document]) -> Iterator[NewEvent]:
        ids: set[str] = set()
        for event in events:
            try:
                if isinstance(event, dict) and RECORD in event:
                    break
                encoded = self._codec.encode_document(document := flatten(read(event), self._with_base64))
                self.unknown_fields.update(unknown_fields(document))
                self._codec.check_size(row := encoded.row)
                if row.id in ids:
                    raise ValueError(f"its id {row.id!r} is used twice")
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                raise self.refusal(f"event {len(ids) + 1} of the session: {error}") from None
            ids.add(row.id)
            yield encoded
        if len(ids) != count:
            raise self.refusal(f"the export is cut off: a session has {len(ids)} of its {count} events")


def _sessions_in(reply: Any) -> list[Any]:
    wrapped = list(sessions.wrapped_sessions(reply))
    listed = [session for keys, session in wrapped if "sessions" in keys and isinstance(session, dict)]
    if listed and not any(sessions.fields_of(session).get("events") for session in listed):
        raise ValueError(f"this is a listing of sessions, which leaves their events out. {_WHOLE_SESSIONS}")
    return [session for _, session in wrapped] or [reply]


def _session_fields(session: Any) -> Document:
    if not sessions.is_session(session):
        raise ValueError(
            "this is neither a line of an export nor a session with an appName, a userId and an id. If it holds "
            'events, put them into one: {"appName": "shop", "userId": "alice", "id": "s1", "events": [...]}'
        )
    if RECORD in session:
        raise ValueError("this is an export inside a JSON array. Import it as it was written, a record on each line")
    fields = sessions.fields_of(session)
    for name in _KEY_FIELDS:
        if fields.get(name, "") == "":
            raise ValueError(f'the session\'s {name} is missing. Add one, as in "{name}": "example"')
    if fields.get("nextPageToken") or (sessions.is_vertex_resource(session) and "events" not in fields):
        raise ValueError(f"this is a session of Vertex AI with no events, or one page of them. {_WHOLE_SESSIONS}")
    if not isinstance(fields.get("events", []), list):
        raise ValueError("events is not a JSON array")
    if not isinstance(fields.get("state", {}), dict):
        raise ValueError("state is not a JSON object")
    return fields


def _refusing_blanks(document: Document) -> Document:
    """An event in a form that we do not know would otherwise be stored, and load with nothing in it."""
    others = document.keys() - _SAYS_NOTHING
    if others and not document["actions"] and others <= set(unknown_fields(document)):
        found = ", ".join(map(repr, sorted(others)[:5]))
        raise ValueError(f"it would load blank: it has {found}, and no field of an event such as author or content")
    return document


def _within_the_limit(text: str) -> str:
    if len(text) >= MAX_JSON_CHARACTERS:
        raise ValueError(f"one value has over {MAX_JSON_CHARACTERS:,} characters")
    return text


def _one_after_another(text: str) -> Iterator[Any]:
    """As `jq` prints them."""
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(_within_the_limit(text), end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _time(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError("a time is not a number of seconds")
    return float(value)
