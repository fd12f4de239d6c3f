"""`store_keys`: the ids of the keys that a store is encrypted with. Every write of values asks it first."""

import sqlalchemy as sa

from session_store.database.transaction import MYSQL_DIALECTS, Transaction, lock_out_readers, share_locked
from session_store.errors import EncryptionError, SchemaError
from session_store.events.encryption import CLEAR, Key, Keys
from session_store.storage import schema, tables

_ALL = sa.select(tables.keys).order_by(tables.keys.c.id)
# MySQL locks only rows, and a clear store has none here. There, the rows of another table stand in.
_ALL_LOCKED = share_locked(
    sa.select(tables.keys).select_from(tables.revisions.outerjoin(tables.keys, sa.true())).order_by(tables.keys.c.id)
)
_FORGET = tables.keys.delete().where(tables.keys.c.id == sa.bindparam("item"))
_ANY_VALUE = [
    sa.select(table.c.app_name).limit(1)
    for table in (tables.events, tables.session_states, tables.user_states, tables.app_states)
]


def read(tx: Transaction, keys: Keys, *, hold: bool = False) -> dict[str, bool]:
    """Whether each listed key is retired. A row named CLEAR says that an encrypted store may still hold clear text.

    With `hold`, no key is retired before the transaction ends.
    """
    keys.are_listed = keys.are_listed or schema.is_extended(tx)
    rows = tx.rows(_ALL_LOCKED if hold and tx.dialect.name in MYSQL_DIALECTS else _ALL) if keys.are_listed else ()
    listed = {row.id: bool(row.retired) for row in rows if row.id}
    keys.accept_clear = not (keys.first and listed) or CLEAR in listed
    listed.pop(CLEAR, None)
    return listed


def look_for_the_table_again(keys: Keys) -> None:
    """At the next read. A downgrade drops it under a running service."""
    keys.are_listed = False


def key_to_write_with(tx: Transaction, keys: Keys) -> Key | None:
    """None in a clear store. Lists a key at its first use, and raises if this process lacks the store's keys."""
    if keys not in tx.remembered:
        keys.writing = tx.remembered[keys] = _choose(tx, keys)
    key: Key | None = tx.remembered[keys]
    return key


def _choose(tx: Transaction, keys: Keys) -> Key | None:
    listed = read(tx, keys, hold=True)
    in_use = [key_id for key_id, retired in listed.items() if not retired]
    if keys.first and keys.first.id not in listed and (not listed or keys.by_id.keys() & set(in_use)):
        _add(tx, keys, keys.first, is_first=not listed)
        return keys.first
    key = next((key for key in keys.by_id.values() if key.id in in_use), None)
    if listed and key is None:
        raise keys.lacking(in_use)
    return key


def _add(tx: Transaction, keys: Keys, key: Key, *, is_first: bool) -> None:
    require_extended(keys)
    holds_clear_text = is_first and any(tx.rows(select) for select in _ANY_VALUE)
    keys.accept_clear = holds_clear_text if is_first else keys.accept_clear
    tx.upsert(tables.keys, [{"id": id, "retired": 0} for id in [key.id, *[CLEAR] * holds_clear_text]], ())


def require_extended(keys: Keys) -> None:
    if not keys.are_listed:
        raise SchemaError(
            f"Encryption and attachments need the tables of Alembic revision {tables.EXTENDED_REVISION}. "
            "Run `session-store upgrade URL` or `alembic upgrade head`."
        )


def retire_all_but_first(tx: Transaction, keys: Keys) -> None:
    """From now on every process writes with this key, or not at all."""
    assert keys.first
    lock_out_readers(tx, tables.revisions if tx.dialect.name in MYSQL_DIALECTS else tables.keys)
    listed = read(tx, keys)
    _add(tx, keys, keys.first, is_first=not listed)
    rows = [{"id": id, "retired": int(id != keys.first.id)} for id in sorted({*listed, keys.first.id})]
    tx.upsert(tables.keys, rows, ("retired",))


def require_still_in_use(tx: Transaction, keys: Keys, key: Key) -> None:
    if read(tx, keys, hold=True).get(key.id, True):
        raise EncryptionError(f"Another `rekey` has retired the key {key.id}. Let that one finish.")


def forbid_clear_text(tx: Transaction) -> None:
    tx.execute(_FORGET, {"item": CLEAR})
