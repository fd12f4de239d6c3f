"""Imports an export or a session file. The whole file is checked first, so a bad one changes nothing."""

import contextlib
import functools
import io
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.errors import InvalidInputError
from session_store.events.codec import Codec, NewEvent
from session_store.events.ids import hash_of
from session_store.events.state import Scope
from session_store.operations.transfer.session_files import FileSession, FileState, SessionFile
from session_store.service import ColumnSessionService, store_of
from session_store.storage import tables
from session_store.storage.interrupts.index import Histories
from session_store.storage.owners import where
from session_store.storage.sessions import reading, writing
from session_store.storage.sessions.records import SessionVersion
from session_store.storage.sessions.state import STATE_TABLES, first_ordinal
from session_store.telemetry.progress import OnProgress, Progress
from session_store.telemetry.tracing import traced

_CHARACTERS_AT_ONCE = 8 * 2**20
_KEY_TIMES = {
    scope: sa.select(state.table.c.name_hash, state.table.c.update_time).where(state.owned).with_for_update()
    for scope, state in STATE_TABLES.items()
}


class _EventBatch(NamedTuple):
    """Some of one session's events."""

    session: FileSession
    events_before: int
    events: list[NewEvent]
    is_last: bool


@traced("import_sessions")
async def import_sessions(
    service: ColumnSessionService, source: str | os.PathLike[str] | IO[bytes], *, progress: OnProgress | None = None
) -> dict[str, int]:
    """Stores an export, or a session file of `adk web`. It skips what is stored already, so it can be repeated.

    Args:
        service: The store.
        source: A path or a binary stream.
        progress: Called with the name of the current step, how many sessions are done, and their total.

    Returns:
        How many `sessions` and `events` were new.

    Raises:
        InvalidInputError: The file is faulty, or a stored session differs from the file's. Nothing was imported.
        UpgradeError: An upgrade or a rollback is unfinished.
    """
    counts = {"sessions": 0, "events": 0}
    with _opened(source) as stream:
        store = await store_of(service)
        await store.require_settled()
        codec = store.codec
        file = SessionFile(stream, str(source) if isinstance(source, str | os.PathLike) else "The input", codec)
        seen = set()
        histories: Histories = {}
        step = Progress(progress).begin("Checking")
        for item in file:
            if isinstance(item, FileSession):
                if (key_hash := hash_of("\0".join(item.key))) in seen:
                    raise file.refusal(f"the {item.key} is in the file twice; import its copies one at a time")
                seen.add(key_hash)
                for batch in _in_batches(item):
                    await store.database.read(functools.partial(_compare, codec=codec, batch=batch))
                step.advance(1)
        step.begin("Importing", len(seen))
        for item in file:
            if isinstance(item, FileState):
                if item.values:
                    await store.write(functools.partial(_store_state, codec=codec, state=item))
                continue
            for batch in _in_batches(item):
                created, events = await store.write(
                    functools.partial(_store, codec=codec, batch=batch, histories=histories)
                )
                counts["sessions"] += created
                counts["events"] += events
            step.advance(1)
    return counts


@contextlib.contextmanager
def _opened(source: str | os.PathLike[str] | IO[bytes]) -> Iterator[IO[str]]:
    """The source as a stream that can be read twice: once to check it, and once to store it."""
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


def _in_batches(session: FileSession) -> Iterator[_EventBatch]:
    """A session without events has one empty batch."""
    before, size = 0, 0
    events: list[NewEvent] = []
    for event in session.events:
        if len(events) >= reading.EVENTS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield _EventBatch(session, before, events, is_last=False)
            before, size, events = before + len(events), 0, []
        events.append(event)
        size += sum(map(len, [*event.row.texts(), *event.row.attachments.values()]))
    yield _EventBatch(session, before, events, is_last=True)


def _compare(tx: Transaction, codec: Codec, batch: _EventBatch) -> None:
    key = batch.session.key
    page = reading.event_page(tx, codec, key, batch.events_before, len(batch.events))
    for (seq, stored), event in zip(page, batch.events, strict=False):
        # A file from `adk web` spells default values out, so its rows can differ where the events do not.
        if not codec.same_event(stored, event.row) and codec.to_event(stored) != codec.to_event(event.row):
            raise InvalidInputError(
                f"The store already has {key}, and its event {seq} differs from the file's. "
                "Delete that session, or take it out of the file."
            )


def _store(tx: Transaction, codec: Codec, batch: _EventBatch, histories: Histories) -> tuple[bool, int]:
    """Returns whether the session was created, and how many events were new."""
    session, fresh = batch.session, SessionVersion.new()
    key = session.key
    tx.upsert(tables.sessions, [writing.session_row(key, fresh, session.create_time, session.update_time)], ())
    head = writing.lock_head(tx, key)
    if head is None or head.version.seq < batch.events_before:
        raise InvalidInputError(f"The {key} was deleted during the import. Run the import again.")
    created = head.version == fresh
    if not created:
        _compare(tx, codec, batch)
    if new := batch.events[head.version.seq - batch.events_before :]:
        version = head.version.after(codec, (event.row for event in new))
        updated = session.update_time if batch.is_last else new[-1].row.timestamp
        row = writing.session_row(key, version, session.create_time, updated)
        tx.upsert(tables.sessions, [row], writing.ADVANCING)
        writing.insert_events(tx, codec, {key: list(enumerate(new, start=head.version.seq + 1))}, histories=histories)
    if batch.is_last and (created or new):
        _store_state(tx, codec, session.state)
    return created, len(new)


def _store_state(tx: Transaction, codec: Codec, state: FileState) -> None:
    """A `user:` or `app:` key keeps its stored value if that is newer than the file's."""
    table, first = STATE_TABLES[state.scope], first_ordinal(state.scope, 0)
    # A session's state is only written when the file has its newest events, so there the file always wins.
    dated = () if state.scope is Scope.SESSION else tx.rows(_KEY_TIMES[state.scope], where(state.owner))
    # A key that was copied from ADK's tables has no update time, and is kept.
    stored = {row.name_hash: math.inf if row.update_time is None else row.update_time for row in dated}
    rows = [
        row
        for entry, when in sorted(zip(codec.encode_state(state.values), state.times, strict=True))
        if when >= stored.get(entry.name_hash, when)
        for row in table.rows(state.owner, [entry], first, when)
    ]
    table.store(tx, codec, rows)
