"""Encrypts every stored value with the first key, in short transactions beside live traffic.

It keeps no position: each value names its key, so a second run finds what the first has left.
"""

import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.lookups import KeyScan
from session_store.database.pacing import Pace
from session_store.database.transaction import Row, Transaction
from session_store.errors import InvalidInputError
from session_store.events.codec import SECRET_COLUMNS, Codec
from session_store.events.encryption import (
    ENCRYPTED_START,
    KEY_ID_LENGTH,
    KEYS_VARIABLE,
    EncryptionKey,
    Keyring,
    key_id_in,
)
from session_store.service import ColumnSessionService, store_of
from session_store.storage import key_list, tables
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.sessions import attachments, reading, writing
from session_store.storage.sessions.state import STATE_TABLES, StateTable
from session_store.telemetry.progress import OnProgress, Progress
from session_store.telemetry.tracing import traced

_ROWS_IN_A_PAGE = 200
_CHARACTERS_AT_ONCE = 4 * 2**20
_attachments = tables.attachments.c
# Rewrites one owner's rows, which it gets as the values of their key's last column.
_Rewrite = Callable[[Transaction, Codec, EncryptionKey, Owner, list[Any]], None]


class _Kind(NamedTuple):
    """The rows of one table."""

    key: Sequence[sa.Column[Any]]
    # Gives `key`, `size` and `start`, from which `key_id` tells the encryption key.
    outline: sa.Select[Any]
    key_id: Callable[[Any], str]
    rewrite: _Rewrite


@traced("rekey")
async def rekey(
    service: ColumnSessionService,
    *,
    dry_run: bool = False,
    max_rows_per_second: float | None = None,
    progress: OnProgress | None = None,
) -> dict[str, Any]:
    """Encrypts a clear store, or moves it to the service's first key. It can be killed and repeated.

    From its start, the other keys are retired: a process that lacks the first key can no longer write.

    Args:
        service: The store, with the new key first and every key that it is encrypted with now.
        dry_run: Only count. That needs no keys.
        max_rows_per_second: A limit on the rows that are rewritten.
        progress: Called with the name of the current step, how many rows are done, and None.

    Returns:
        The first key's id as `key`, how many rows were `rewritten`, and as `rows` how many are now under each
        key's id, or `clear`. An event, a state key and an attachment each count as one.

    Raises:
        InvalidInputError: The service has no keys.
        EncryptionError: A key is missing, or a value fails its check.
    """
    store, pace, steps = await store_of(service), Pace(max_rows_per_second), Progress(progress)
    database, key, rewritten = store.database, store.codec.keyring.first, 0
    # A keyring of its own, because it must read clear text that the service refuses.
    keyring = Keyring(list(store.codec.keyring.by_id.values()))
    if not dry_run:
        if key is None:
            raise InvalidInputError(f"There is no key to encrypt with. Set {KEYS_VARIABLE}, with the new key first.")
        if unknown := (await database.read(lambda tx: key_list.read(tx, keyring))).keys() - keyring.by_id.keys():
            still_used = unknown & (await _count(database, steps)).keys()
            if still_used:
                raise keyring.lacking(sorted(still_used))
        await database.run(lambda tx: key_list.retire_all_but_first(tx, keyring), Mode.YIELDING)
        rewritten = await _rewrite_all(database, keyring, key, pace, steps.begin("Encrypting"))
    counts = await _count(database, steps)
    if key and not dry_run and counts.keys() <= {key.id}:
        await database.write(key_list.forbid_clear_text)
    await database.read(lambda tx: key_list.read(tx, store.codec.keyring))
    return {"key": key and key.id, "rewritten": rewritten, "rows": dict(sorted(counts.items()))}


async def _count(database: Database, progress: Progress) -> Counter[str]:
    counts: Counter[str] = Counter()
    progress.begin("Counting")
    async for kind, page in _pages(database):
        counts.update(kind.key_id(row.start) for row in page)
        progress.advance(len(page))
    return counts


async def _rewrite_all(database: Database, keyring: Keyring, key: EncryptionKey, pace: Pace, progress: Progress) -> int:
    def rewrite(tx: Transaction, kind: _Kind, rows: list[Row]) -> None:
        key_list.require_still_in_use(tx, keyring, key)
        keyring.accept_clear = True
        *owner_names, last = (column.name for column in kind.key)
        for owner, own in itertools.groupby(rows, lambda row: tuple(getattr(row, name) for name in owner_names)):
            try:
                kind.rewrite(tx, Codec(keyring=keyring), key, owner, [getattr(row, last) for row in own])
            except InvalidInputError as error:
                raise InvalidInputError(f"A value of {owner} is too large once it is encrypted. {error}") from None

    rewritten = 0
    async for kind, page in _pages(database):
        for batch in _in_batches([row for row in page if kind.key_id(row.start) != key.id]):
            await database.run(functools.partial(rewrite, kind=kind, rows=batch), Mode.YIELDING)
            rewritten += len(batch)
            await pace.after(len(batch))
        progress.advance(len(page))
    return rewritten


async def _pages(database: Database) -> AsyncIterator[tuple[_Kind, Sequence[Row]]]:
    for kind in [*_KINDS, _ATTACHMENTS]:
        async for page in database.pages(KeyScan(kind.outline, kind.key, database.dialect.name), _ROWS_IN_A_PAGE):
            yield kind, page


def _in_batches(rows: list[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        if (size := size + row.size) >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _of_values(table: sa.Table, telling: Sequence[str], secret: Sequence[str], rewrite: _Rewrite) -> _Kind:
    """The first of the `telling` columns that is set shows the key."""

    def text(name: str) -> sa.ColumnElement[str]:
        return sa.cast(table.c[name], sa.Text)

    shown = sa.func.coalesce(*map(text, telling), sa.null())
    start = sa.func.substr(shown, sa.literal_column("1"), sa.literal_column(str(len(ENCRYPTED_START) + KEY_ID_LENGTH)))
    first, *others = (sa.func.coalesce(sa.func.length(text(name)), sa.literal_column("0")) for name in secret)
    outline = sa.select(*table.primary_key, start.label("start"), sum(others, first).label("size"))
    return _Kind(list(table.primary_key), outline, key_id_in, rewrite)


@functools.cache
def _statements(table: sa.Table, columns: tuple[str, ...]) -> tuple[Any, Any]:
    """One locks and reads a range of an owner's rows. The other sets these columns in one row."""
    *owner, last = table.primary_key
    within = last.between(sa.bindparam("low", type_=last.type), sa.bindparam("high", type_=last.type))
    values: dict[str, Any] = {name: sa.bindparam(f"new_{name}") for name in columns}
    return (
        sa.select(table).where(matching(*owner), within).with_for_update(),
        table.update().where(matching(*owner), last == sa.bindparam("item")).values(values),
    )


def _locked(tx: Transaction, select: Any, owner: Owner, items: list[Any]) -> Sequence[Row]:
    """They are read again under a lock, because a value may have changed since the outline."""
    return tx.rows(select, where(owner) | {"low": items[0], "high": items[-1]})


def _rewrite_events(tx: Transaction, codec: Codec, key: EncryptionKey, owner: Owner, seqs: list[int]) -> None:
    select, update = _statements(tables.events, SECRET_COLUMNS)
    session, changes = SessionKey(*owner), []
    for seq, row in reading.decrypted_events(codec, session, _locked(tx, select, owner, seqs)):
        stored = codec.encrypt_row(key, session, seq, row)
        changes.append(session.where | {"item": seq} | {f"new_{n}": getattr(stored, n) for n in SECRET_COLUMNS})
    tx.execute_many(update, changes)


def _rewrite_state(
    state: StateTable, tx: Transaction, codec: Codec, key: EncryptionKey, owner: Owner, hashes: list[str]
) -> None:
    select, update = _statements(state.table, ("value",))
    changes = []
    for row in _locked(tx, select, owner, hashes):
        value = codec.encrypt_value(key, owner, row.name, row.exact_name, codec.decrypt_value(owner, row))
        changes.append(where(owner) | {"item": row.name_hash, "new_value": value})
    tx.execute_many(update, changes)


def _rewrite_attachments(tx: Transaction, codec: Codec, key: EncryptionKey, owner: Owner, names: list[str]) -> None:
    session = SessionKey(*owner)
    writing.lock_head(tx, session)
    for name in names:
        if pieces := attachments.PIECES.rows(tx, [(*session, name)]):
            data = attachments.joined(codec.keyring, session, pieces)
            tx.execute(_DELETE_ATTACHMENT, where((*session, name)))
            attachments.insert(tx, Keyring([key]), key, session, {hashlib.sha256(data).hexdigest(): data})


_DELETE_ATTACHMENT = tables.attachments.delete().where(matching(*attachments.NAMED))
_KINDS = [
    *(
        _of_values(state.table, ["value"], ["value"], functools.partial(_rewrite_state, state))
        for state in STATE_TABLES.values()
    ),
    _of_values(tables.events, ["content", "actions"], SECRET_COLUMNS, _rewrite_events),
]
_ATTACHMENTS = _Kind(
    attachments.NAMED,
    sa.select(
        *attachments.NAMED, _attachments.key_id.label("start"), sa.func.length(_attachments.data).label("size")
    ).where(_attachments.piece == sa.literal_column("0")),
    str,
    _rewrite_attachments,
)
