"""Stores what a file holds. The whole file is checked first, so a bad one changes nothing."""

import contextlib
import functools
import io
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

import sqlalchemy as sa

from session_store import codec, tables
from session_store.codec import EventRow
from session_store.errors import InvalidInputError
from session_store.legacy.bridge import require_settled
from session_store.operations.session_files import FileSession, SessionFile, State
from session_store.service import ColumnSessionService, limits_of, store_of
from session_store.storage import interrupts, reading, writing
from session_store.storage.records import Revision, hash_of, state_entry
from session_store.storage.state import SCOPES, first_ordinal
from session_store.storage.transaction import Transaction, where
from session_store.tracing import traced

_CHARACTERS_AT_ONCE = 8 * 2**20
_KEY_TIMES = {
    name: sa.select(scope.table.c.name_hash, scope.table.c.update_time).where(scope.owned).with_for_update()
    for name, scope in SCOPES.items()
}


@traced
async def import_sessions(service: ColumnSessionService, source: str | os.PathLike[str] | IO[bytes]) -> dict[str, int]:
    """Takes an export, or a session file of `adk web`. Returns how many `sessions` and `events` were new.

    What the store already has is skipped, so an import can be repeated.
    """
    counts = {"sessions": 0, "events": 0}
    with _opened(source) as stream:
        name = str(source) if isinstance(source, str | os.PathLike) else "The input"
        file = SessionFile(stream, name, limits_of(service))
        store = await store_of(service)
        await store.database.read(require_settled)
        seen = set()
        for item in file:
            if isinstance(item, FileSession):
                if (key_hash := hash_of("\0".join(item.key))) in seen:
                    raise file.refusal(f"the {item.key} stands in the file twice; import its copies one at a time")
                seen.add(key_hash)
                for after, rows, _ in _in_batches(item.events):
                    await store.database.read(functools.partial(_compare, session=item, after=after, rows=rows))
        for item in file:
            if isinstance(item, State):
                if item.values:
                    await store.database.write(functools.partial(_store_state, state=item))
                continue
            for after, rows, last in _in_batches(item.events):
                write = functools.partial(_store, session=item, after=after, rows=rows, last=last)
                created, events = await store.database.write(write)
                counts["sessions"] += created
                counts["events"] += events
    return counts


@contextlib.contextmanager
def _opened(source: str | os.PathLike[str] | IO[bytes]) -> Iterator[IO[str]]:
    """Something that can be read twice."""
    with contextlib.ExitStack() as stack:
        try:
            stream = stack.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
        except OSError as error:
            raise InvalidInputError(f"Cannot read {source}: {error.strerror}.") from None
        if stream is source or not stream.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            stream = copy
        yield stack.enter_context(io.TextIOWrapper(stream, "utf-8-sig"))


def _in_batches(events: Iterator[EventRow]) -> Iterator[tuple[int, list[EventRow], bool]]:
    """Each with the number of events before it, and whether it is the last. There is always one."""
    after, size = 0, 0
    rows: list[EventRow] = []
    for row in events:
        if len(rows) >= reading.EVENTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield after, rows, False
            after, size, rows = after + len(rows), 0, []
        rows.append(row)
        size += sum(map(len, codec.texts_of(row)))
    yield after, rows, True


def _compare(tx: Transaction, session: FileSession, after: int, rows: list[EventRow]) -> None:
    for (seq, stored), row in zip(reading.event_page(tx, session.key, after, len(rows)), rows, strict=False):
        # A file from `adk web` spells defaults out, and may differ from the row in nothing else.
        if not codec.same_event(stored, row) and codec.row_to_event(stored) != codec.row_to_event(row):
            raise InvalidInputError(
                f"The store already has {session.key}, and its event {seq} differs from the file's. "
                "Delete that session, or take it out of the file."
            )


def _store(tx: Transaction, session: FileSession, after: int, rows: list[EventRow], last: bool) -> tuple[bool, int]:
    require_settled(tx, hold=True)
    key, fresh = session.key, Revision(writing.new_incarnation(), 0)
    tx.upsert(tables.sessions, [writing.session_row(key, fresh, session.create_time, session.update_time)], ())
    head = writing.lock_head(tx, key)
    if head is None or head.revision.seq < after:
        raise InvalidInputError(f"The {key} was deleted during the import. Run the import again.")
    created = head.revision == fresh
    if not created:
        _compare(tx, session, after, rows)
    new = list(enumerate(rows, start=after + 1))[head.revision.seq - after :]
    if new:
        revision = head.revision._replace(seq=new[-1][0])
        updated = session.update_time if last else new[-1][1].timestamp
        row = writing.session_row(key, revision, session.create_time, updated)
        tx.upsert(tables.sessions, [row], ("seq", "update_time", "write_time"))
        tx.insert(tables.events, writing.event_rows(key, new))
        interrupts.track(tx, key, new)
    if last and (created or new):
        _store_state(tx, session.state)
    return created, len(new)


def _store_state(tx: Transaction, state: State) -> None:
    """A key that the store has set since the file was made keeps its value."""
    require_settled(tx, hold=True)
    scope, first = SCOPES[state.scope], first_ordinal(state.scope, 0)
    # A session's own state comes with its newest events. A key copied from ADK's tables has no time, and stays.
    dated = () if state.scope == "session" else tx.rows(_KEY_TIMES[state.scope], where(state.owner))
    stored = {name_hash: math.inf if when is None else when for name_hash, when in dated}
    entries = [state_entry(name, value, place) for place, (name, value) in enumerate(state.values.items())]
    rows = [
        row
        for entry, when in sorted(zip(entries, state.times, strict=True))
        if when >= stored.get(entry.name_hash, when)
        for row in scope.rows(state.owner, [entry], first, when)
    ]
    scope.store(tx, rows)
