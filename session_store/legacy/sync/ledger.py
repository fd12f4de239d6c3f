"""Our records of an upgrade: its phase, how far each session is the same on both sides, and the rows set aside."""

import datetime
import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.lookups import ForKeys
from session_store.database.transaction import CoreTransaction, Row, Transaction, share_locked
from session_store.errors import UpgradeError
from session_store.events.codec import Codec, EventRow, NewEvent
from session_store.events.ids import hash_of
from session_store.events.jsontext import dumps, for_text_column
from session_store.legacy.adk_tables import decode, encode, times
from session_store.legacy.adk_tables.layouts import Layout
from session_store.legacy.adk_tables.statements import EventKey, OldTables, event_key_of
from session_store.legacy.dialects import dialect_named
from session_store.storage import tables
from session_store.storage.owners import SessionKey, matching
from session_store.storage.phases import Phase


class UpgradeRecord(NamedTuple):
    """The one row of `store_upgrade`."""

    phase: Phase
    timezone: str | None = None
    adk_version: str | None = None
    # On SQLite, 1 once `store_legacy_event_keys` lists every event. That table stands in for an index by session.
    keys_listed: int = 0
    # The zone of most sessions' `create_time`. It is not stored: each command that copies finds it in the rows.
    clock: str | None = None


class UpgradeContext:
    """All that is needed to convert rows between ADK's tables (`old`) and ours."""

    def __init__(self, layout: Layout, record: UpgradeRecord, codec: Codec) -> None:
        self.layout = layout
        self.codec = codec
        self.record = record
        self.phase = record.phase
        self.old = _old_tables(layout, bool(record.keys_listed))
        self.zone: datetime.tzinfo = times.zone_named(record.timezone)
        self.adk_version = record.adk_version or layout.oldest_reader

    @functools.cached_property
    def clock_names(self) -> list[str]:
        """The zones that a `create_time` may be in, the likeliest first. From 1.24 on, ADK writes it in UTC."""
        servers = [times.name_of(zone, self.record.timezone) for zone in self.layout.server_zones]
        usual = [*servers, "UTC"] if self.layout.pickled else ["UTC", *servers]
        return list(dict.fromkeys(filter(None, [self.record.clock, *usual])))

    @functools.cached_property
    def clocks(self) -> list[datetime.tzinfo]:
        return list(map(times.zone_named, self.clock_names))

    def copy_of(self, old: decode.OldRow, epoch: float | None) -> NewEvent:
        """`epoch` is the time to use if the row has no exact one. Raises ValueError if the row is unreadable."""
        return self.codec.encode_document(decode.to_document(old, epoch))

    def mirror_of(self, row: EventRow, adk_version: str) -> dict[str, Any]:
        """The event as a row of ADK's `events`, reduced to what `adk_version` can load."""
        return encode.event_columns(self.codec.to_document(row), self.layout, adk_version, self.zone)


_old_tables = functools.lru_cache(maxsize=16)(OldTables)


class SessionLink(NamedTuple):
    """Ties our copy of a session to its row in ADK's tables. Our events up to `seq` are in those tables too."""

    # Changes when 1.x deletes the session and creates it again.
    old_create_time: str
    seq: int = 0
    last_event_id: str | None = None
    # A CRC of those events' numbers and ids, so that `verify` notices a change of order.
    order_checksum: int = 0

    @classmethod
    def from_row(cls, row: Row) -> "SessionLink":
        return cls(row.old_create_time, row.seq, row.last_event_id, row.order_checksum)

    def extended(self, events: Iterable[tuple[int, str]]) -> "SessionLink":
        seq, last, checksum = self.seq, self.last_event_id, self.order_checksum
        for seq, last in events:
            checksum = zlib.crc32(f"{seq}:{last}\0".encode(), checksum)
        return SessionLink(self.old_create_time, seq, last, checksum)


class Problem(NamedTuple):
    """A row that a report names, such as one that cannot be read or that differs from its copy.

    Attributes:
        table: The name of ADK's table.
        key: The app, user, session and event id, as far as the table has them.
        reason: What is wrong with the row.
    """

    table: str
    key: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"{self.table} {self.key!r}: {self.reason}"

    @property
    def row_hash(self) -> str:
        """The row's key in `store_legacy_set_aside`."""
        return hash_of(dumps([self.table, *self.key]))


_STORED = UpgradeRecord._fields[:-1]
_RECORD = sa.select(*(tables.upgrade.c[name] for name in _STORED))
_RECORD_HELD = share_locked(_RECORD)
LINK_KEY = list(tables.legacy_sessions.primary_key)
_LINKS = ForKeys(sa.select(tables.legacy_sessions), *LINK_KEY)
_FORGET = [
    t.delete().where(matching(*list(t.primary_key)[:3])) for t in (tables.legacy_sessions, tables.legacy_mirrors)
]
_MIRRORS = ForKeys(sa.select(tables.legacy_mirrors), *list(tables.legacy_mirrors.primary_key)[:3])
_SET_ASIDE = ForKeys(sa.select(tables.legacy_set_aside.c.row_hash), tables.legacy_set_aside.c.row_hash)


def read_record(tx: Transaction, *, hold: bool = False) -> UpgradeRecord | None:
    """With `hold`, the phase cannot change until the transaction ends."""
    return _to_record(tx.first(_RECORD_HELD if hold else _RECORD))


def lock_record(connection: sa.Connection) -> UpgradeRecord | None:
    return _to_record(connection.execute(_RECORD.with_for_update()).first())


def _to_record(row: Row | None) -> UpgradeRecord | None:
    return UpgradeRecord(Phase(row.phase), row.timezone, row.adk_version, row.keys_listed) if row else None


def write_record(connection: sa.Connection, record: UpgradeRecord, schema_prefix: str, was: Phase | None) -> None:
    """`was` is the phase that the caller read. If it has changed since, this raises."""
    # When leaving a phase in which the service writes, wait for its open writes, so that none commits after the change.
    # Skip that lock otherwise: it would wait for a running backup, at a time when neither 1.x nor 2.x can write.
    if was in (None, Phase.LIVE) or (was is Phase.FINISHED and record.phase is not was):
        dialect_named(connection.dialect.name).lock_phase(connection, schema_prefix)
    found = lock_record(connection)
    if found != record._replace(clock=None) and (found and found.phase) != was:
        raise UpgradeError(
            f"Another command changed the phase to {found and found.phase} while this one ran. "
            "Run `session-store status URL`."
        )
    row = {name: getattr(record, name) for name in _STORED} | {"id": 1, "phase": record.phase.value, "through_fence": 0}
    CoreTransaction(connection).upsert(tables.upgrade, [row], _STORED)


async def save_record(database: Database, record: UpgradeRecord, *, was: Phase | None) -> UpgradeRecord:
    await database.connected(lambda connection: write_record(connection, record, database.prefix, was), Mode.YIELDING)
    return record


def read_links(tx: Transaction, keys: Sequence[SessionKey]) -> dict[SessionKey, SessionLink]:
    return {SessionKey.of(row): SessionLink.from_row(row) for row in _LINKS.rows(tx, keys)}


def write_links(tx: Transaction, links: dict[SessionKey, SessionLink]) -> None:
    tx.upsert(
        tables.legacy_sessions, [key._asdict() | link._asdict() for key, link in links.items()], SessionLink._fields
    )


def forget(tx: Transaction, key: SessionKey) -> None:
    for statement in _FORGET:
        tx.execute(statement, key.where)


def mirrored_for(tx: Transaction, keys: Sequence[SessionKey]) -> dict[EventKey, str]:
    """The ADK release that each mirror was written for."""
    return {event_key_of(row): row.adk_version for row in _MIRRORS.rows(tx, keys)}


def still_blocking(tx: Transaction, problems: Sequence[Problem]) -> list[Problem]:
    """The problems that the operator has not set aside."""
    aside = {row.row_hash for row in _SET_ASIDE.rows(tx, [(problem.row_hash,) for problem in problems])}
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
