"""Loads a session by its shortlist: the events that a turn needed when an earlier load worked that out.

The shortlist is a row of `store_journal`. Losing it costs only time, as the next load reads all events.
"""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import pydantic
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.session import Session

from session_store.database.base import Locked, Mode
from session_store.database.tasks.large import aside, building
from session_store.database.transaction import Transaction
from session_store.errors import DatabaseError, EncryptionError
from session_store.events.jsontext import dumps, loads
from session_store.storage.compacted import needs
from session_store.storage.owners import SessionKey
from session_store.storage.runs import journal_rows
from session_store.storage.runs.journal_rows import NO_RUN, SHORTLIST, JournalPage
from session_store.storage.sessions import reading
from session_store.storage.sessions.handles import to_event, to_session
from session_store.storage.sessions.loading import Selection, warn_of_a_gap
from session_store.storage.sessions.records import NumberedRow, StoredSession
from session_store.storage.sessions.writing import lock_head
from session_store.storage.store import Store

logger = logging.getLogger("session_store")
# A new shortlist is stored once it spares a load this many events.
_WORTH_A_WRITE = 20


class SinceCompaction(GetSessionConfig):
    """Loads only what ADK reads in a turn, so that a long, compacted session costs no more than a short one.

    Attributes:
        overlap_size: How many summarised invocations are loaded too. It must not be below that of the app's
            `EventsCompactionConfig`. A `DurableRunner` sees to that.
    """

    overlap_size: Annotated[int, pydantic.Field(ge=0)] = 5


class SomeEvents(list[Event]):
    """The events of a handle that lacks some of those before `first_seq`."""

    first_seq: int
    # Those that began before it. If one goes on, ADK's next summary reaches back to it.
    old_invocations: frozenset[str]


class _Shortlist(NamedTuple):
    origin: int
    # The number of the session's events when it was made.
    seq: int
    first_seq: int
    earlier: list[int]


async def load(store: Store, key: SessionKey, selection: Selection) -> Session | None:
    listed, earlier = await store.browse(lambda tx: _read(tx, store, key), key)
    for first_seq in (listed.first_seq, 1) if listed else (1,):
        part = Selection(up_to=selection.up_to, first_seq=first_seq)
        if (stored := await store.load(key, part)) is None:
            return None
        warn_of_a_gap(stored, part)
        rows = [*(earlier if first_seq > 1 else ()), *stored.events]
        events = await aside(reading.payload_bytes(row for _, row in rows), functools.partial(_built, store, key, rows))
        if first_seq > 1 and not (listed and _still_holds(listed, stored, events)):
            continue
        if needed := needs.needed(events, selection.overlap_size or 0, first_seq):
            break
    assert stored and needed
    wanted = set(needed.earlier)
    kept = [(seq, event) for seq, event in events if seq >= needed.first_seq or seq in wanted]
    is_outdated = bool(listed and listed.first_seq > first_seq)
    if selection.up_to is None and (is_outdated or len(events) - len(kept) >= _WORTH_A_WRITE):
        await _save(store, key, _Shortlist(stored.version.origin, stored.version.seq, *needed))
    session = to_session(store.codec, stored._replace(events=[]))
    session.events = [event for _, event in kept]
    if needed.first_seq > len(needed.earlier) + 1:
        session.events = some = SomeEvents(session.events)
        some.first_seq = needed.first_seq
        some.old_invocations = frozenset(event.invocation_id for seq, event in kept if seq < needed.first_seq)
    return session


def _built(store: Store, key: SessionKey, rows: Sequence[NumberedRow]) -> list[needs.Numbered]:
    return building(len(rows), lambda: [(seq, to_event(store.codec, key, seq, row)) for seq, row in rows])


def _read(tx: Transaction, store: Store, key: SessionKey) -> tuple[_Shortlist | None, list[NumberedRow]]:
    found = None
    with contextlib.suppress(EncryptionError):  # A missing key shows at the load itself.
        found = journal_rows.find(tx, store.codec, key, SHORTLIST)
    if found is None:
        return None, []
    listed = _Shortlist(*loads(found[1]))
    rows = reading.events_by_seq(tx, store.codec, [(key, seq) for seq in listed.earlier])
    if len(rows) < len(listed.earlier):
        return None, []
    return listed, [NumberedRow(seq, rows[key, seq]) for seq in listed.earlier]


def _still_holds(listed: _Shortlist, stored: StoredSession, events: Sequence[needs.Numbered]) -> bool:
    """A later rewind may have taken a summary away, or gone back to an invocation that is not on the list."""
    is_rewound = any(event.actions.rewind_before_invocation_id for seq, event in events if seq > listed.seq)
    return listed.origin == stored.version.origin and bool(events) and listed.seq <= events[-1][0] and not is_rewound


async def _save(store: Store, key: SessionKey, shortlist: _Shortlist) -> None:
    def write(tx: Transaction) -> None:
        if (head := lock_head(tx, key)) and head.version.origin == shortlist.origin:
            journal_rows.delete(tx, key, SHORTLIST, NO_RUN)
            journal_rows.write(tx, store.codec, key, SHORTLIST, NO_RUN, JournalPage.of(dumps(list(shortlist))))

    try:
        await store.database.run(write, Mode.ONE_TRY)
    except (Locked, DatabaseError, EncryptionError) as error:
        logger.info("The next load of the %s reads its old events again: %s", key, error)


async def complete_if_needed(store: Store, key: SessionKey, session: Session, new: Sequence[Event]) -> None:
    """For a handle with `SomeEvents`, which has just got the `new` ones."""
    some = session.events
    assert isinstance(some, SomeEvents)
    if any(event.invocation_id in some.old_invocations or event.actions.rewind_before_invocation_id for event in new):
        stored = await store.load(key, Selection(up_to=some.first_seq - 1))
        own = {event.id: event for event in some}
        rows = stored.events if stored else []
        old = [own.pop(row.id) if row.id in own else to_event(store.codec, key, seq, row) for seq, row in rows]
        some[:] = [*old, *own.values()]
        some.old_invocations, some.first_seq = frozenset(), 1
