"""Our own records of a move: its phase, how far each session agrees with its old row, and what was set aside."""

import datetime
import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store import tables
from session_store.jsontext import dumps, for_text_column
from session_store.legacy import times
from session_store.legacy.layouts import Layout
from session_store.legacy.old_tables import OldTables
from session_store.storage.database import Database, Mode
from session_store.storage.keys import ForKeys
from session_store.storage.reading import held
from session_store.storage.records import Phase, SessionKey, hash_of
from session_store.storage.transaction import CoreTransaction, Transaction, matching


class Record(NamedTuple):
    phase: Phase
    timezone: str | None = None
    adk_version: str | None = None
    keys_listed: int = 0


class Move:
    """What the steps need to know of the old side."""

    def __init__(self, layout: Layout, record: Record) -> None:
        self.layout = layout
        self.phase = record.phase
        self.old = _old_tables(layout, bool(record.keys_listed))
        self.zone: datetime.tzinfo = times.zone_named(record.timezone)
        self.adk_version = record.adk_version or layout.oldest_reader


_old_tables = functools.lru_cache(maxsize=16)(OldTables)


class Link(NamedTuple):
    """Our events up to `seq` are in ADK's tables too."""

    # Changes when 1.x deletes the session and creates it again.
    old_create_time: str
    seq: int = 0
    last_event_id: str | None = None
    order_checksum: int = 0

    def extended(self, events: Iterable[tuple[int, str]]) -> "Link":
        _, seq, last, checksum = self
        for seq, last in events:
            checksum = zlib.crc32(f"{seq}:{last}\0".encode(), checksum)
        return Link(self.old_create_time, seq, last, checksum)


class Problem(NamedTuple):
    """A row that cannot be read, or that differs from its copy."""

    table: str
    key: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"{self.table} {self.key!r}: {self.reason}"

    @property
    def row_hash(self) -> str:
        return hash_of(dumps([self.table, *self.key]))


_RECORD = sa.select(*(tables.upgrade.c[name] for name in Record._fields))
_RECORD_HELD = held(_RECORD)
LINK_KEY = list(tables.legacy_sessions.primary_key)
_LINKS = ForKeys(sa.select(tables.legacy_sessions), *LINK_KEY)
_FORGET = [
    t.delete().where(matching(*list(t.primary_key)[:3])) for t in (tables.legacy_sessions, tables.legacy_mirrors)
]
_MIRRORS = ForKeys(sa.select(tables.legacy_mirrors), *list(tables.legacy_mirrors.primary_key)[:3])
_SET_ASIDE = ForKeys(sa.select(tables.legacy_set_aside.c.row_hash), tables.legacy_set_aside.c.row_hash)


def read_record(tx: Transaction, *, hold: bool = False) -> Record | None:
    row = tx.first(_RECORD_HELD if hold else _RECORD)
    return Record(Phase(row[0]), *row[1:]) if row else None


def write_record(connection: sa.Connection, record: Record, schema_prefix: str) -> None:
    """Waits for every write that saw the record before, so that none of them commits after the change."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"LOCK TABLE {schema_prefix}{tables.upgrade.name} IN ACCESS EXCLUSIVE MODE")
    row = {**record._asdict(), "id": 1, "phase": record.phase.value, "through_fence": 0}
    CoreTransaction(connection).upsert(tables.upgrade, [row], Record._fields)


async def save_record(database: Database, record: Record) -> Record:
    await database.connected(lambda connection: write_record(connection, record, database.prefix), Mode.YIELDING)
    return record


def read_links(tx: Transaction, keys: Sequence[SessionKey]) -> dict[SessionKey, Link]:
    return {SessionKey(*row[:3]): Link(*row[3:]) for row in _LINKS.rows(tx, keys)}


def write_links(tx: Transaction, links: dict[SessionKey, Link]) -> None:
    tx.upsert(tables.legacy_sessions, [key._asdict() | link._asdict() for key, link in links.items()], Link._fields)


def forget(tx: Transaction, key: SessionKey) -> None:
    for statement in _FORGET:
        tx.execute(statement, key.where)


def mirrored_for(tx: Transaction, keys: Sequence[SessionKey]) -> dict[tuple[Any, ...], str]:
    """The release that each mirrored event was written for, by session key and id."""
    return {tuple(row[:4]): row[4] for row in _MIRRORS.rows(tx, keys)}


def still_blocking(tx: Transaction, problems: Sequence[Problem]) -> list[Problem]:
    aside = {row[0] for row in _SET_ASIDE.rows(tx, [(problem.row_hash,) for problem in problems])}
    return [problem for problem in problems if problem.row_hash not in aside]


def set_aside(tx: Transaction, problems: Sequence[Problem], replaced_state: str | None = None) -> None:
    rows = [
        {
            "row_hash": p.row_hash,
            "table_name": p.table,
            "row_key": dumps(p.key),
            "reason": for_text_column(p.reason),
            "replaced_state": replaced_state,
        }
        for p in problems
    ]
    tx.upsert(tables.legacy_set_aside, rows, ("reason",) if replaced_state is None else ("replaced_state",))
