"""Encrypts every stored value with the first key, in short transactions beside live traffic.

It saves no progress. Each value names its key, so a run after a crash can see what is left to do.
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
    Altered,
    EncryptionKey,
    Keyring,
    key_id_in,
)
from session_store.service import ColumnSessionService, store_of
from session_store.storage import key_list, tables
from session_store.storage.interrupts import decisions
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.runs import journal_rows
from session_store.storage.sessions import attachments, reading, writing
from session_store.storage.sessions.state import STATE_TABLES, StateTable
from session_store.telemetry.progress import OnProgress, Progress
from session_store.telemetry.tracing import traced

_ROWS_IN_A_PAGE = 200
_CHARACTERS_AT_ONCE = 4 * 2**20
_attachments = tables.attachments.c
# Encrypts some rows of one owner again. The list names them by the last column of their primary key.
_Rewrite = Callable[[Transaction, Codec, EncryptionKey, Owner, list[Any]], None]


class _EncryptedTable(NamedTuple):
    """How to find out which key each row of a table uses, and how to encrypt the row again."""

    primary_key: Sequence[sa.Column[Any]]
    # Selects each row's primary key, its `size`, and the `start` of a value, from which `key_id` reads the key's id.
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
    """Encrypts every value with the service's first key. It can be killed and repeated.

    It begins by retiring the other keys. From then on, a process without the first key can no longer write.

    Args:
        service: The store, given the new key first, and then every key that is still in use.
        dry_run: Only count. That needs no keys.
        max_rows_per_second: Rewrite no faster than this.
        progress: Called with the name of the current step, how many rows are done, and that number again as the total.

    Returns:
        `key` is the first key's id, `rewritten` a number of rows, and `rows` maps each key's id, or `clear`, to the
        number of rows that now use it. An event, a state key, an attachment and a piece of a journal each count as one.

    Raises:
        InvalidInputError: The service has no keys.
        EncryptionError: A key is missing, or a stored value was altered.
        StoreError: Row-level security may hide rows from this role.
    """
    store, pace, steps = await store_of(service), Pace(max_rows_per_second), Progress(progress)
    await store.require_every_row(has_option=False)
    database, key, rewritten = store.database, store.codec.keyring.first, 0
    # A separate keyring, because this must read clear text, which the service's may refuse.
    keyring = Keyring(list(store.codec.keyring.by_id.values()))
    if not dry_run:
        if key is None:
            raise InvalidInputError(f"There is no key to encrypt with. Set {KEYS_VARIABLE}, with the new key first.")
        unknown = (await database.read(lambda tx: key_list.read(tx, keyring))).keys() - keyring.by_id.keys()
        if unknown and (still_used := unknown & (await _count(database, steps)).keys()):
            raise keyring.lacking(sorted(still_used))
        await database.run(lambda tx: key_list.retire_all_but_first(tx, keyring), Mode.YIELDING)
        rewritten = await _rewrite_all(database, keyring, key, pace, steps.begin("Encrypting"))
    counts = await _count(database, steps)
    await store.require_every_row(has_option=False)  # A policy may have been added meanwhile.
    if key and not dry_run and counts.keys() <= {key.id}:
        await database.write(key_list.forbid_clear_text)
        await database.forget_deleted_data()
    await database.read(lambda tx: key_list.read(tx, store.codec.keyring))
    return {"key": key and key.id, "rewritten": rewritten, "rows": dict(sorted(counts.items()))}


async def _count(database: Database, progress: Progress) -> Counter[str]:
    counts: Counter[str] = Counter()
    progress.begin("Counting")
    async for source, page in _pages(database):
        counts.update(source.key_id(row.start) for row in page)
        progress.advance(len(page))
    return counts


async def _rewrite_all(database: Database, keyring: Keyring, key: EncryptionKey, pace: Pace, progress: Progress) -> int:
    def rewrite(tx: Transaction, source: _EncryptedTable, rows: list[Row]) -> None:
        key_list.require_still_in_use(tx, keyring, key)
        keyring.accept_clear = True
        *owner_names, last = (column.name for column in source.primary_key)
        for owner, own in itertools.groupby(rows, lambda row: tuple(getattr(row, name) for name in owner_names)):
            try:
                source.rewrite(tx, Codec(keyring=keyring), key, owner, [getattr(row, last) for row in own])
            except InvalidInputError as error:
                raise InvalidInputError(f"A value of {owner} is too large once it is encrypted. {error}") from None

    rewritten = 0
    async for source, page in _pages(database):
        for batch in _in_batches([row for row in page if source.key_id(row.start) != key.id]):
            await database.run(functools.partial(rewrite, source=source, rows=batch), Mode.YIELDING)
            rewritten += len(batch)
            await pace.after(len(batch))
        progress.advance(len(page))
    return rewritten


async def _pages(database: Database) -> AsyncIterator[tuple[_EncryptedTable, Sequence[Row]]]:
    for source in [*_WITH_TEXT, _ATTACHMENTS]:
        async for page in database.pages(
            KeyScan(source.outline, source.primary_key, database.dialect.name), _ROWS_IN_A_PAGE
        ):
            yield source, page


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


def _of_values(
    table: sa.Table, showing_key: Sequence[str], secret: Sequence[str], rewrite: _Rewrite
) -> _EncryptedTable:
    """The key's id is read from the first of the `showing_key` columns that is not NULL."""

    def text(name: str) -> sa.ColumnElement[str]:
        return sa.cast(table.c[name], sa.Text)

    shown = sa.func.coalesce(*map(text, showing_key), sa.null())
    start = sa.func.substr(shown, sa.literal_column("1"), sa.literal_column(str(len(ENCRYPTED_START) + KEY_ID_LENGTH)))
    first, *others = (sa.func.coalesce(sa.func.length(text(name)), sa.literal_column("0")) for name in secret)
    outline = sa.select(*table.primary_key, start.label("start"), sum(others, first).label("size"))
    return _EncryptedTable(list(table.primary_key), outline, key_id_in, rewrite)


@functools.cache
def _statements(table: sa.Table, columns: tuple[str, ...]) -> tuple[Any, Any]:
    """A SELECT that locks a range of an owner's rows, and an UPDATE of these columns in one row."""
    *owner, last = table.primary_key
    owned = [column == sa.bindparam(f"owner_{place}") for place, column in enumerate(owner)]
    within = last.between(sa.bindparam("low", type_=last.type), sa.bindparam("high", type_=last.type))
    values: dict[str, Any] = {name: sa.bindparam(f"new_{name}") for name in columns}
    return (
        sa.select(table).where(*owned, within).with_for_update(),
        table.update().where(*owned, last == sa.bindparam("item")).values(values),
    )


def _of(owner: Owner) -> dict[str, Any]:
    """The parameters that name an owner in those statements."""
    return {f"owner_{place}": part for place, part in enumerate(owner)}


def _locked(tx: Transaction, select: Any, owner: Owner, items: list[Any]) -> Sequence[Row]:
    """Reads the rows again under a lock, because they may have changed since they were listed."""
    return tx.rows(select, _of(owner) | {"low": items[0], "high": items[-1]})


def _rewrite_events(tx: Transaction, codec: Codec, key: EncryptionKey, owner: Owner, seqs: list[int]) -> None:
    select, update = _statements(tables.events, SECRET_COLUMNS)
    session, changes = SessionKey(*owner), []
    for seq, row in reading.decrypted_events(codec, session, _locked(tx, select, owner, seqs)):
        stored = codec.encrypt_row(key, session, seq, row)
        decisions.rekey(tx, codec, key, session, seq, row)
        changes.append(_of(owner) | {"item": seq} | {f"new_{n}": getattr(stored, n) for n in SECRET_COLUMNS})
    tx.execute_many(update, changes)


def _rewrite_state(
    state: StateTable, tx: Transaction, codec: Codec, key: EncryptionKey, owner: Owner, hashes: list[str]
) -> None:
    select, update = _statements(state.table, ("value",))
    changes = []
    for row in _locked(tx, select, owner, hashes):
        value = codec.encrypt_value(key, owner, row.name, row.exact_name, codec.decrypt_value(owner, row))
        changes.append(_of(owner) | {"item": row.name_hash, "new_value": value})
    tx.execute_many(update, changes)


def _rewrite_journal(tx: Transaction, codec: Codec, key: EncryptionKey, owner: Owner, positions: list[int]) -> None:
    """`owner` is a session's key, a part and a run."""
    select, update = _statements(tables.journal, ("data",))
    changes = []
    for row in _locked(tx, select, owner, positions):
        place = (*owner, row.position)
        try:
            data = journal_rows.encrypted(key, place, journal_rows.decrypted(codec, place, row.data))
        except Altered:
            raise journal_rows.damaged(SessionKey.of(row), row.part, row.run) from None
        changes.append(_of(owner) | {"item": row.position, "new_data": data})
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
_WITH_TEXT = [
    *(
        _of_values(state.table, ["value"], ["value"], functools.partial(_rewrite_state, state))
        for state in STATE_TABLES.values()
    ),
    _of_values(tables.events, ["content", "actions"], SECRET_COLUMNS, _rewrite_events),
    _of_values(tables.journal, ["data"], ["data"], _rewrite_journal),
]
_ATTACHMENTS = _EncryptedTable(
    attachments.NAMED,
    sa.select(
        *attachments.NAMED, _attachments.key_id.label("start"), sa.func.length(_attachments.data).label("size")
    ).where(_attachments.piece == sa.literal_column("0")),
    str,
    _rewrite_attachments,
)
