"""The rows of `store_decisions`: an index of every answer and dismissal. The events hold what was said."""

from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.events.codec import Codec, EventRow
from session_store.events.encryption import EncryptionKey, Keyring
from session_store.events.ids import hash_of
from session_store.events.interrupts import SENDER_KEY, sender_of
from session_store.storage import key_list, tables
from session_store.storage.interrupts.history import Decision
from session_store.storage.owners import SessionKey, matching

_c = tables.decisions.c
OF_SESSION = matching(_c.app_name, _c.user_id, _c.session_id)
_OF_EVENT = matching(_c.app_name, _c.user_id, _c.session_id, _c.answered_seq)
_ALL = sa.select(*(_c[name] for name in Decision._fields)).where(OF_SESSION)
_FORGET = tables.decisions.delete().where(_OF_EVENT, _c.id_hash == sa.bindparam("hash"))
_SET_APPROVER = tables.decisions.update().where(_OF_EVENT).values(approver=sa.bindparam("digest"))
_NEXT = (
    sa.select(_c.answered_seq, _c.asked_seq)
    .where(OF_SESSION, _c.answered_seq > sa.bindparam("after"), _c.id_hash == sa.bindparam("hash"))
    .order_by(_c.answered_seq)
    .limit(sa.literal_column("1"))
)


def _digest(key: EncryptionKey | None, name: str) -> str:
    return key.name_for(f"approver {hash_of(name)}")[:32] if key else hash_of(name)


def digests_of(keyring: Keyring, name: str) -> list[str]:
    """What the column `approver` may hold for this name. There are several until `rekey` has finished."""
    keys = [*keyring.by_id.values(), *([None] if keyring.accept_clear else [])]
    return [_digest(key, name) for key in keys]


def write(tx: Transaction, codec: Codec, sessions: Mapping[SessionKey, Iterable[Decision]]) -> None:
    rows = [session._asdict() | each._asdict() for session, decisions in sessions.items() for each in decisions]
    for row in rows:
        if row["approver"] is not None:
            row["approver"] = _digest(key_list.key_to_write_with(tx, codec.keyring), row["approver"])
    tx.upsert(tables.decisions, rows, Decision._fields[2:])


def differences(
    tx: Transaction, codec: Codec, key: SessionKey, wanted: Iterable[Decision]
) -> tuple[list[Decision], list[Decision]]:
    """The decisions whose rows are missing or wrong, and the rows that stand for none."""
    stored = {row[:2]: row for row in map(Decision._make, tx.rows(_ALL, key.where))}
    wrong = []
    for each in wanted:
        digests = [None] if each.approver is None else digests_of(codec.keyring, each.approver)
        if stored.pop(each[:2], None) not in [each._replace(approver=digest) for digest in digests]:
            wrong.append(each)
    return wrong, list(stored.values())


def forget(tx: Transaction, key: SessionKey, rows: Iterable[Decision]) -> None:
    tx.execute_many(_FORGET, [key.where | {"item": row.answered_seq, "hash": row.id_hash} for row in rows])


def rekey(tx: Transaction, codec: Codec, key: EncryptionKey, session: SessionKey, seq: int, event: EventRow) -> None:
    """For an event that is being encrypted with this key."""
    if SENDER_KEY in (event.overflow or "") and (name := sender_of(codec.to_document(event)).name) is not None:
        tx.execute(_SET_APPROVER, session.where | {"item": seq, "digest": _digest(key, name)})


def next_after(tx: Transaction, key: SessionKey, id_hash: str, seq: int) -> tuple[int, int] | None:
    """Where the first later answer under an interrupt's id stands, and its question."""
    row = tx.first(_NEXT, key.where | {"after": seq, "hash": id_hash})
    return row and (row.answered_seq, row.asked_seq)
