"""Changes of a session's checksum that no event has made. Each leaves a note, so that `doctor` can follow it."""

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.events.codec import Codec
from session_store.events.ids import hash_of
from session_store.storage import tables
from session_store.storage.owners import SessionKey
from session_store.storage.runs import journal_rows
from session_store.storage.sessions.reading import THIS_SESSION
from session_store.storage.sessions.records import SessionVersion

_SET = tables.sessions.update().where(THIS_SESSION).values(incarnation=sa.bindparam("new_incarnation"))
_NOTES = sa.select(tables.journal.c.part).where(journal_rows.OF_SESSION, tables.journal.c.run == journal_rows.NO_RUN)


def store(tx: Transaction, key: SessionKey, version: SessionVersion) -> None:
    """The caller has locked the session."""
    tx.execute(_SET, key.where | {"new_incarnation": version.incarnation})


def make_handles_stale(tx: Transaction, codec: Codec, key: SessionKey, version: SessionVersion) -> None:
    """The caller has locked the session, which is at this version."""
    store(tx, key, version.disowned())
    if version.is_verifiable:
        journal_rows.write(tx, codec, key, _note_of(version), journal_rows.NO_RUN, journal_rows.JournalPage.of("true"))


def notes_of(tx: Transaction, key: SessionKey) -> set[str]:
    return {row.part for row in tx.rows(_NOTES, key.where)}


def after_noted_changes(version: SessionVersion, notes: set[str]) -> SessionVersion:
    for _ in notes:
        if _note_of(version) not in notes:
            break
        version = version.disowned()
    return version


def _note_of(version: SessionVersion) -> str:
    return f"checksum:{hash_of(version.marker())}"
