"""`store_keys`: the ids of the keys that a store is encrypted with. Every write of values asks it first."""

import sqlalchemy as sa

from session_store.database.retries import Conflict
from session_store.database.transaction import MYSQL_DIALECTS, Transaction, lock_out_readers, share_locked
from session_store.errors import EncryptionError
from session_store.events.encryption import CLEAR, EncryptionKey, Keyring
from session_store.storage import tables

_ALL = sa.select(tables.keys).order_by(tables.keys.c.id)
# MySQL can lock only rows, and a store without keys has none in this table. So it locks those of `store_revisions`.
_ALL_LOCKED = share_locked(
    sa.select(tables.keys).select_from(tables.revisions.outerjoin(tables.keys, sa.true())).order_by(tables.keys.c.id)
)
_FORGET = tables.keys.delete().where(tables.keys.c.id == sa.bindparam("item"))
_ANY_VALUE = [
    sa.select(table.c.app_name).limit(1)
    for table in (tables.events, tables.session_states, tables.user_states, tables.app_states, tables.journal)
]


def read(tx: Transaction, keyring: Keyring, *, hold: bool = False) -> dict[str, bool]:
    """Whether each listed key is retired. A row named CLEAR says that an encrypted store may still hold clear text.

    With `hold`, no key is retired before the transaction ends.
    """
    is_locking = hold and tx.dialect.name in MYSQL_DIALECTS
    rows = tx.rows(_ALL_LOCKED if is_locking else _ALL)
    ids = {row.id for row in rows if row.id}
    if is_locking and keyring.first and keyring.accept_clear and ids and CLEAR not in ids:
        # A locking read is no snapshot. It may have waited for the first key, and missed the CLEAR that came with it.
        rows = tx.rows(_ALL_LOCKED)
    listed = {row.id: bool(row.retired) for row in rows if row.id}
    keyring.accept_clear = not (keyring.first and listed) or CLEAR in listed
    listed.pop(CLEAR, None)
    return listed


def key_to_write_with(tx: Transaction, keyring: Keyring) -> EncryptionKey | None:
    """None in a clear store. Lists a key at its first use, and raises if this process lacks the store's keys."""
    if keyring not in tx.remembered:
        keyring.writing = tx.remembered[keyring] = _choose(tx, keyring)
    key: EncryptionKey | None = tx.remembered[keyring]
    return key


def is_allowed(key_id: str | None, dialect: str) -> sa.ColumnElement[bool]:
    """For a statement on MySQL or SQLite that asks in place of `key_to_write_with`, and takes the same locks."""
    keys, listed = tables.keys.c, _ALL_LOCKED if dialect in MYSQL_DIALECTS else _ALL
    counted = sa.case((sa.and_(keys.id == key_id, keys.retired == 0), keys.id)) if key_id else keys.id
    count: sa.ColumnElement[int] = listed.with_only_columns(sa.func.count(counted)).order_by(None).scalar_subquery()
    return count > 0 if key_id else count == 0


def note_as_allowed(tx: Transaction, keyring: Keyring, key: EncryptionKey | None) -> None:
    """After a statement that has met `is_allowed`."""
    tx.remembered[keyring] = key


def _choose(tx: Transaction, keyring: Keyring) -> EncryptionKey | None:
    listed = read(tx, keyring, hold=True)
    in_use = [key_id for key_id, retired in listed.items() if not retired]
    if keyring.first and keyring.first.id not in listed and (not listed or keyring.by_id.keys() & set(in_use)):
        _add(tx, keyring, keyring.first, is_first=not listed)
        return keyring.first
    key = next((key for key in keyring.by_id.values() if key.id in in_use), None)
    if listed and key is None:
        raise keyring.lacking(in_use)
    return key


def _add(tx: Transaction, keyring: Keyring, key: EncryptionKey, *, is_first: bool) -> None:
    holds_clear_text = is_first and _holds_values(tx)
    if is_first and not holds_clear_text:
        # A process without keys may be writing the store's first value just now.
        _wait_for_writers(tx)
        if read(tx, keyring):
            raise Conflict
        holds_clear_text = _holds_values(tx)
    if is_first:
        keyring.accept_clear = holds_clear_text
    tx.upsert(tables.keys, [{"id": id, "retired": 0} for id in [key.id, *[CLEAR] * holds_clear_text]], ())


def _holds_values(tx: Transaction) -> bool:
    return any(tx.rows(select) for select in _ANY_VALUE)


def _wait_for_writers(tx: Transaction) -> None:
    """For those that have read the list of keys. Later ones wait until this transaction has ended."""
    lock_out_readers(tx, tables.revisions if tx.dialect.name in MYSQL_DIALECTS else tables.keys)


def retire_all_but_first(tx: Transaction, keyring: Keyring) -> None:
    """From now on every process writes with this key, or not at all."""
    assert keyring.first
    _wait_for_writers(tx)
    listed = read(tx, keyring)
    _add(tx, keyring, keyring.first, is_first=not listed)
    rows = [{"id": id, "retired": int(id != keyring.first.id)} for id in sorted({*listed, keyring.first.id})]
    tx.upsert(tables.keys, rows, ("retired",))


def require_still_in_use(tx: Transaction, keyring: Keyring, key: EncryptionKey) -> None:
    if read(tx, keyring, hold=True).get(key.id, True):
        raise EncryptionError(f"Another `rekey` has retired the key {key.id}. Let that one finish.")


def forbid_clear_text(tx: Transaction) -> None:
    tx.execute(_FORGET, {"item": CLEAR})
