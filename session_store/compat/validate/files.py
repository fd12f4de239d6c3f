"""Validates every event and session in a file."""

import enum
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TextIO

from session_store.compat.schema.published import definitions, json_pointer
from session_store.compat.validate.cursor import BareConstant
from session_store.compat.validate.records import Record, UnreadableText, read_records
from session_store.compat.validate.spellings import event_violations, session_violations
from session_store.compat.validate.values import Violation, describe
from session_store.errors import InvalidInputError
from session_store.events.foreign import go, sessions, vertex

_SHOWN_ERROR_CHARACTERS = 500


class _RecordKind(enum.Enum):
    EVENT = enum.auto()
    SESSION = enum.auto()
    # What a server sends in place of an event when the run fails.
    ERROR_FRAME = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class FileFinding:
    file: str
    line: int
    pointer: str
    kind: Literal["invalid", "unreadable", "error-frame", "warning"]
    message: str


@dataclass
class FileTotals:
    events: int = 0
    sessions: int = 0
    invalid: int = 0
    unreadable: int = 0
    error_frames: int = 0

    @property
    def ok(self) -> bool:
        return not self.invalid and not self.unreadable


def validate_file(stream: TextIO, name: str, totals: FileTotals) -> Iterator[FileFinding]:
    """Yields findings as it reads, and adds what it has seen to `totals`."""
    is_empty = True
    try:
        for record in read_records(stream):
            is_empty &= isinstance(record, Record) and _kind_of(record) is _RecordKind.UNKNOWN
            if isinstance(record, UnreadableText):
                totals.unreadable += 1
                yield FileFinding(name, record.line, "", "unreadable", record.message)
            else:
                yield from _findings(record, name, totals)
    except UnicodeDecodeError:
        raise InvalidInputError(f"{name} is not UTF-8 text. Unpack it, or save it again as UTF-8.") from None
    if is_empty:
        totals.unreadable += 1
        yield FileFinding(name, 1, "", "unreadable", "holds no event or session, so nothing was checked.")


def _findings(record: Record, name: str, totals: FileTotals) -> Iterator[FileFinding]:
    kind = _kind_of(record)
    if kind is _RecordKind.ERROR_FRAME:
        totals.error_frames += 1
        yield FileFinding(name, record.line, record.pointer, "error-frame", _error_frame_message(record.value))
        return
    if kind is _RecordKind.SESSION:
        violations = []
        for keys, session in list(sessions.wrapped_sessions(record.value)) or [((), record.value)]:
            totals.sessions += 1
            events = sessions.fields_of(session).get("events") if isinstance(session, dict) else None
            totals.events += len(events) if isinstance(events, list) else 0
            violations += session_violations(session, keys)
    else:
        totals.events += 1
        violations = event_violations(record.value)
    if record.has_bare_constants:
        violations += _bare_constants(record.value)
    if violations:
        totals.invalid += 1
        lines = record.lines_of([violation.pointer for violation in violations])
        for line, violation in zip(lines, violations, strict=True):
            yield FileFinding(name, line, record.pointer + violation.pointer, "invalid", violation.message)
    elif kind is _RecordKind.UNKNOWN:
        message = "has none of an event's fields, so nothing in it was checked."
        yield FileFinding(name, record.line, record.pointer, "warning", message)


def _kind_of(record: Record) -> _RecordKind:
    if record.named_error:
        return _RecordKind.ERROR_FRAME
    if not isinstance(record.value, dict):
        return _RecordKind.EVENT
    keys = record.value.keys()
    event_keys = keys & definitions()["Event"]["properties"].keys()
    if not go.CAPITALISED.isdisjoint(keys - {"ID"}) or vertex.is_resource(record.value):
        return _RecordKind.EVENT
    if not record.in_session:
        fields = sessions.fields_of(record.value)
        # An exported event may name its application and user, so those alone do not make a session.
        if isinstance(fields.get("events"), list) or any(sessions.wrapped_sessions(record.value)):
            return _RecordKind.SESSION
        if event_keys <= {"id"} and (fields.keys() - {"id", "createTime"}) & sessions.FIELD_NAMES:
            return _RecordKind.SESSION
        if "error" in keys and not event_keys:
            return _RecordKind.ERROR_FRAME
    return _RecordKind.EVENT if event_keys else _RecordKind.UNKNOWN


def _error_frame_message(frame: Any) -> str:
    error = frame.get("error", frame) if isinstance(frame, dict) else frame
    if isinstance(error, dict):
        error = error.get("message", error)
    text = error if isinstance(error, str) else describe(error)
    ellipsis = "..." if len(text) > _SHOWN_ERROR_CHARACTERS else ""
    return f"the run failed: {text[:_SHOWN_ERROR_CHARACTERS]}{ellipsis}"


def _bare_constants(root: Any) -> Iterator[Violation]:
    unvisited = [("", root)]
    while unvisited:
        pointer, value = unvisited.pop()
        if isinstance(value, BareConstant):
            yield Violation(
                pointer, f"{json.dumps(value)} is not JSON, and browsers cannot parse it. Write null instead"
            )
        elif isinstance(value, dict | list):
            entries = list(value.items() if isinstance(value, dict) else enumerate(value))
            unvisited += [
                (pointer + json_pointer([key]), member)
                for key, member in reversed(entries)
                if isinstance(member, dict | list | BareConstant)
            ]
