"""What is still to be done for an open question: to tell the user's hook of it, and to answer it at its deadline.

Each is a part of the journal of the run that asked, so it is encrypted, exported and deleted with that.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.lookups import ForKeys
from session_store.database.transaction import DatabaseClock, Transaction
from session_store.events.codec import Codec
from session_store.events.ids import hash_of
from session_store.events.jsontext import dumps, loads
from session_store.storage import tables
from session_store.storage.interrupts import index, questions
from session_store.storage.interrupts.history import OPEN
from session_store.storage.owners import SessionKey, matching
from session_store.storage.runs import journal_rows
from session_store.storage.runs.journal_rows import JournalPage
from session_store.storage.runs.run_rows import Lease

_c = tables.journal.c
_ANY_RUN = 2**62
_NOW = sa.select(DatabaseClock().label("now"))
_PART = (_c.app_name, _c.user_id, _c.session_id, _c.part)
_PRESENT = ForKeys(sa.select(*_PART), *_PART)
DUE_ORDER = [_c.due_time, _c.user_id, _c.session_id, _c.part]
# An app's questions that have something coming.
COMING = sa.select(_c.app_name, *DUE_ORDER, (_c.due_time - DatabaseClock()).label("seconds_left")).where(
    matching(_c.app_name), _c.due_time.is_not(None)
)


@dataclasses.dataclass
class Announcement:
    """Times are by the database's clock."""

    interrupt_id: str
    asked_seq: int
    ask_time: float
    # The `run_config` of the run that asked, as its journal has it.
    arguments: dict[str, Any]
    # When a replica is next to look at it. While one is at work on it, that is the end of a lease.
    due: float | None
    # Of calling the hook, and once that has returned, of sending the deadline's answer.
    tries: int = 0
    error: str | None = None
    deadline: float | None = None
    response: Any = None


class OfARun(NamedTuple):
    run: int
    announcement: Announcement


def part_of(interrupt_id: str) -> str:
    return f"{journal_rows.QUESTION}:{hash_of(interrupt_id)}"


def clock(tx: Transaction) -> float:
    return float(tx.rows(_NOW)[0].now)


def track(tx: Transaction, codec: Codec, lease: Lease, events: index.NumberedEvents) -> None:
    """For the events of a run whose runner has a hook, once they are indexed."""
    key, signals = lease.key, [event.signals for _, event in events if event.signals]
    for id in (id for each in signals for id in (*each.ends, *(reply["id"] for reply in each.replies))):
        forget(tx, key, part_of(id))
    for id in dict.fromkeys(id for each in signals for id in each.asks):
        entry = index.find(tx, key, id)
        if entry and entry.answered_seq == OPEN and not if_open(tx, codec, key, part_of(id)):
            now = clock(tx)
            new = Announcement(id, entry.asked_seq, now, lease.arguments_to_keep, due=now)
            save(tx, codec, key, OfARun(lease.number, new))


def if_open(tx: Transaction, codec: Codec, key: SessionKey, part: str) -> OfARun | None:
    """None if its question is answered, gone, or has made way for another under the same id."""
    if (found := journal_rows.find(tx, codec, key, part)) is None:
        return None
    own = Announcement(**loads(found[1]))
    entry = index.find(tx, key, own.interrupt_id)
    if (
        entry
        and entry.answered_seq == OPEN
        and questions.is_same(tx, codec, key, own.interrupt_id, own.asked_seq, entry)
    ):
        return OfARun(found[0], own)
    return None


def of_interrupts(
    tx: Transaction, codec: Codec, interrupts: Sequence[tuple[SessionKey, str]]
) -> list[Announcement | None]:
    parts = [(key, part_of(id)) for key, id in interrupts]
    present = set(map(tuple, _PRESENT.rows(tx, [(*key, part) for key, part in parts])))
    found = (if_open(tx, codec, key, part) if (*key, part) in present else None for key, part in parts)
    return [each.announcement if each else None for each in found]


def save(tx: Transaction, codec: Codec, key: SessionKey, stored: OfARun) -> None:
    """The caller has locked the session."""
    part, text = part_of(stored.announcement.interrupt_id), dumps(vars(stored.announcement))
    forget(tx, key, part)
    journal_rows.write(tx, codec, key, part, stored.run, JournalPage.of(text), stored.announcement.due)


def forget(tx: Transaction, key: SessionKey, part: str) -> None:
    journal_rows.delete(tx, key, part, _ANY_RUN)
