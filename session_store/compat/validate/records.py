"""Splits a file into events and sessions: JSON, JSON Lines or a captured SSE stream."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from session_store.compat.schema.published import json_pointer
from session_store.compat.validate.cursor import BrokenJson, JsonCursor
from session_store.events.foreign.sessions import holds_events

_SSE_FIELDS = ("data:", "event:", "id:", "retry:", ":")


@dataclass(frozen=True)
class ValueStart:
    """Where a value starts in the file. `text` is kept only if the value has several lines."""

    line: int
    text: str


@dataclass
class Record:
    """One event, session or error frame. A session's events come before it, as records of their own."""

    value: Any
    line: int
    pointer: str = ""
    in_session: bool = False
    # The value came in an SSE frame marked `event: error`.
    named_error: bool = False
    has_bare_constants: bool = False
    starts: dict[str, ValueStart] = field(default_factory=dict)

    def lines_of(self, pointers: list[str]) -> list[int]:
        """The line of the file on which each pointer's value starts."""
        wanted = {p.rsplit("/", up)[0] for p in pointers for up in range(p.count("/"))}
        lines = {"": self.line}
        for key, start in self.starts.items():
            if (pointer := json_pointer([key])) in wanted:
                lines[pointer] = start.line
                if start.text:
                    _locate(JsonCursor(start.text, start.line), pointer, wanted, lines)
        return [lines.get(p) or lines["/".join(p.split("/")[:2])] for p in pointers]


@dataclass
class UnreadableText:
    line: int
    message: str


def _locate(cursor: JsonCursor, pointer: str, wanted: set[str], lines: dict[str, int]) -> None:
    """Reads the next value, and notes in `lines` where each wanted pointer inside it starts."""
    first = cursor.peek()
    if pointer in wanted:
        lines[pointer] = cursor.line
        if first in "[{":
            for key in cursor.items() if first == "[" else cursor.members():
                _locate(cursor, pointer + json_pointer([key]), wanted, lines)
            return
    cursor.value()


def read_records(stream: TextIO) -> Iterator[Record | UnreadableText]:
    cursor = JsonCursor(read=stream.read)
    is_sse = cursor.peek(max(map(len, _SSE_FIELDS))).startswith(_SSE_FIELDS)
    return _sse_records(cursor) if is_sse else _json_records(cursor)


def _json_records(cursor: JsonCursor) -> Iterator[Record | UnreadableText]:
    is_first = True
    while cursor.peek():
        start = cursor.line
        try:
            if is_first and cursor.peek() == "[":
                for index in cursor.items():
                    yield from _record(cursor, f"/{index}")
                # More text follows, so this is JSON Lines, where an array is not a valid line. Have it reported.
                if cursor.peek():
                    yield Record([], start)
            else:
                yield from _record(cursor, "")
                cursor.one_record_per_line = cursor.line == start
        except BrokenJson as broken:
            line, last = broken.line or start, cursor.skip_to_record(start)
            unchecked = f" Lines up to {last} were not checked." if last > line else ""
            yield UnreadableText(line, f"cannot be read as JSON: {broken}.{unchecked}")
        is_first = False


def _record(cursor: JsonCursor, pointer: str, in_session: bool = False) -> Iterator[Record]:
    is_object = cursor.peek() == "{"
    record = Record({}, cursor.line, pointer, in_session)
    if not is_object:
        record.value, _text = cursor.value()
        yield record
        return
    for key in cursor.members():
        if cursor.peek() == "[" and holds_events(key) and not in_session:
            record.value[key] = []
            for index in cursor.items():
                yield from _record(cursor, f"{pointer}/{key}/{index}", in_session=True)
        else:
            line, constants_before = cursor.line, cursor.bare_constants
            record.value[key], text = cursor.value()
            record.starts[key] = ValueStart(line, text)
            record.has_bare_constants |= cursor.bare_constants > constants_before
    yield record


def _sse_records(cursor: JsonCursor) -> Iterator[Record | UnreadableText]:
    data: list[str] = []
    start, name, late_name = 0, "", ""
    while True:
        line = cursor.line
        try:
            text = cursor.rest_of_line()
        except BrokenJson as broken:
            yield UnreadableText(line, f"cannot be read: {broken}. The rest was not checked.")
            return
        label, _, value = (part.strip() for part in text.partition(":"))
        is_blank = not text or text.isspace()
        # JSON never has `{` after `}`, so frames can be told apart in a capture that lost its blank lines.
        starts_frame = bool(data) and data[-1].endswith("}") and label == "data" and value.startswith("{")
        if is_blank or starts_frame:
            # A frame's fields come in any order. Without blank lines, a name is taken to stand before its data.
            names = (name, late_name) if starts_frame else (late_name or name, "")
            if any(data):
                yield from _frame("\n".join(data), start, names[0])
            data, name, late_name = [], names[1], ""
        if not text:
            return
        if label == "data":
            start = start if data else line
            data.append(value)
        elif label == "event":
            name, late_name = (name, value) if data else (value, "")
        elif not is_blank and not text.lstrip().startswith(_SSE_FIELDS):
            yield UnreadableText(line, "is not a line of an SSE stream. Expected `data:` at its start.")


def _frame(text: str, line: int, name: str) -> Iterator[Record | UnreadableText]:
    cursor = JsonCursor(text, line)
    try:
        records = list(_record(cursor, ""))
        if cursor.peek():
            raise BrokenJson("more text follows the value", cursor.line)
    except BrokenJson as broken:
        if name != "error":
            yield UnreadableText(broken.line or line, f"cannot be read as JSON: {broken}.")
            return
        records = [Record(text, line)]
    records[-1].named_error = name == "error"
    yield from records
