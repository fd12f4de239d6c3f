"""The statements on ADK's own tables, for one layout."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store import tables
from session_store.legacy.layouts import SESSION_KEY, TOOL_IDS, V0_JSON, V0_TEXT, Layout
from session_store.storage.keys import ForKeys, ForUniqueKeys, KeyScan
from session_store.storage.records import SessionKey
from session_store.storage.transaction import Transaction, matching

Owner = tuple[str, ...]
_EVENTS_AT_ONCE = 500
_BYTES_AT_ONCE = 8 * 2**20


class OldSession(NamedTuple):
    state: Any
    create_time: Any
    update_time: Any


class OldEvent(NamedTuple):
    """Enough to order an event and to size a batch, without its payload."""

    key: SessionKey
    id: str
    stored_time: Any
    size: int


def in_batches(events: Iterable[OldEvent]) -> Iterator[list[OldEvent]]:
    batch: list[OldEvent] = []
    size = 0
    for event in events:
        batch.append(event)
        size += event.size
        if len(batch) >= _EVENTS_AT_ONCE or size >= _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _table(name: str, key: Sequence[str], others: Sequence[str]) -> sa.Table:
    """Untyped, so that values pass as the driver has them."""
    columns: list[sa.Column[Any]] = [sa.Column(column, primary_key=column in key) for column in (*key, *others)]
    return sa.Table(name, sa.MetaData(), *columns)


class OldState:
    """`app_states` or `user_states`."""

    def __init__(self, name: str, owner: Sequence[str], layout: Layout) -> None:
        self.name = name
        self.table = _table(name, owner, ("state", "update_time"))
        self._layout = layout
        columns = list(self.table.primary_key)
        select = sa.select(*columns, _as_stored(self.table.c.state, layout))
        self._by_owner = {False: ForKeys(select, *columns), True: ForKeys(select.with_for_update(), *columns)}
        self.scan = KeyScan(sa.select(*columns), columns, layout.dialect)
        self.delete = self.table.delete().where(matching(*columns))
        self.update = self.table.update().where(matching(*columns)).values(**_NEW_STATE)

    def read(self, tx: Transaction, owners: Sequence[Owner], *, lock: bool = False) -> dict[Owner, tuple[Owner, Any]]:
        """For each owner that has a row: the row's own spelling of the owner, and its state."""
        statement = self._by_owner[lock]
        if self._layout.dialect != "mysql":
            return {tuple(row[:-1]): (tuple(row[:-1]), row[-1]) for row in statement.rows(tx, owners)}
        # Only the database's collation knows which spellings share a row.
        return {owner: (tuple(row[:-1]), row[-1]) for owner in owners for row in statement.rows(tx, [owner])}


_NEW_STATE: dict[str, Any] = {"state": sa.bindparam("new_state"), "update_time": sa.bindparam("new_time")}


def _as_stored(column: sa.Column[Any], layout: Layout) -> sa.ColumnElement[Any]:
    """Unparsed, so that one bad value fails its own row and not the statement."""
    if layout.dialect == "sqlite":
        return sa.cast(column, sa.LargeBinary)
    return sa.cast(column, sa.Text) if layout.dialect == "postgresql" and column.name != "actions" else column


class OldTables:
    def __init__(self, layout: Layout, keys_listed: bool) -> None:
        self.layout = layout
        self.indexed = layout.indexed or keys_listed
        self.keys_listed = keys_listed
        self.sessions = _table("sessions", ("app_name", "user_id", "id"), ("state", "create_time", "update_time"))
        event_key = layout.event_key or ("id", *SESSION_KEY)
        self.events = _table("events", event_key, ("invocation_id", "timestamp", *layout.payload_columns))
        self.shared = {
            "app": OldState("app_states", SESSION_KEY[:1], layout),
            "user": OldState("user_states", SESSION_KEY[:2], layout),
        }
        self.session_key = list(self.sessions.primary_key)
        self.event_owner = [self.events.c[name] for name in SESSION_KEY]
        self.belongs = sa.and_(*(s == e for s, e in zip(self.session_key, self.event_owner, strict=True)))
        self.this_session = matching(*self.session_key)
        self.update_session = self.sessions.update().where(self.this_session).values(**_NEW_STATE)
        self.touch_session = (
            self.sessions.update().where(self.this_session).values(update_time=_NEW_STATE["update_time"])
        )
        self.delete_session = self.sessions.delete().where(self.this_session)
        self.scans = [
            KeyScan(sa.select(*self.session_key).where(*under), self.session_key, layout.dialect)
            for under in ([], [matching(self.session_key[0])], [matching(*self.session_key[:2])])
        ]

        c = self.sessions.c
        select = sa.select(*self.session_key, _as_stored(c.state, layout), c.create_time, c.update_time)
        self._sessions = {
            False: ForKeys(select, *self.session_key),
            True: ForKeys(select.with_for_update(), *self.session_key),
        }
        source, owner = self._events_by_session()
        self._ids = ForKeys(sa.select(*owner, self.events.c.id).select_from(source), *owner, indexed=self.indexed)
        self.event_count = sa.select(sa.func.count()).select_from(source).where(matching(*owner))
        outline = sa.select(*owner, self.events.c.id, self.events.c.timestamp, self.size, *self._stored_order())
        self._outlines = ForKeys(outline.select_from(source), *owner, indexed=self.indexed)

        self._names = ["id", "invocation_id", "timestamp", *layout.payload_columns]
        unparsed = {"actions", "event_data", TOOL_IDS, *V0_JSON}
        if layout.dialect == "sqlite":  # It stores text that is not UTF-8 too.
            unparsed |= {"invocation_id", *V0_TEXT}
        whole = [_as_stored(self.events.c[n], layout) if n in unparsed else self.events.c[n] for n in self._names]
        source, owner = (source, owner) if layout.dialect == "mysql" else (self.events, self.event_owner)
        select, key = sa.select(*owner, *whole).select_from(source), [*self.event_owner, self.events.c.id]
        self._rows = (
            ForUniqueKeys(select, *key, index=event_key)
            if layout.event_key
            else ForKeys(select, *key, indexed=self.indexed)
        )

    def _events_by_session(self) -> tuple[Any, list[Any]]:
        """Where to look for a session's events, and the columns that spell its key as its own row does."""
        if self.layout.dialect == "mysql":
            return self.sessions.join(self.events, self.belongs), self.session_key
        if not self.keys_listed:
            return self.events, self.event_owner
        listed = tables.legacy_event_keys
        same = sa.and_(*(column == self.events.c[column.name] for column in listed.c))
        return listed.join(self.events, same), [listed.c[name] for name in SESSION_KEY]

    @functools.cached_property
    def size(self) -> sa.ColumnElement[Any]:
        measure = sa.func.pg_column_size if self.layout.dialect == "postgresql" else sa.func.length
        large = [name for name in ("event_data", "actions", "content") if name in self.events.c]
        sizes = [sa.func.coalesce(measure(self.events.c[name]), sa.literal_column("0")) for name in large]
        return functools.reduce(lambda total, size: total.op("+")(size), sizes)

    def _stored_order(self) -> list[Any]:
        """As near to the order of writing as the database can tell."""
        if self.layout.dialect == "sqlite":
            return [sa.literal_column("events.rowid")]
        if self.layout.dialect == "postgresql":
            # The place on disk alone misleads: a small row fills a gap in an earlier page.
            return [sa.literal_column("-age(xmin)"), sa.literal_column("ctid::text")]
        return []

    @functools.cached_property
    def _delete_events(self) -> Any:
        owned = matching(*self.event_owner)
        if not self.keys_listed:
            return self.events.delete().where(owned)
        listed = tables.legacy_event_keys.c
        ids = sa.select(listed.id).where(matching(listed.app_name, listed.user_id, listed.session_id))
        return self.events.delete().where(owned, self.events.c.id.in_(ids))

    def delete_events(self, tx: Transaction, key: SessionKey) -> None:
        tx.execute(self._delete_events, key.where)

    def read_sessions(self, tx: Transaction, keys: Sequence[SessionKey], *, lock: bool) -> dict[SessionKey, OldSession]:
        """By the row's own spelling of its key, so that `Alice` does not find the session of `alice`."""
        return {SessionKey(*row[:3]): OldSession(*row[3:]) for row in self._sessions[lock].rows(tx, keys)}

    def event_ids(self, tx: Transaction, keys: Sequence[SessionKey]) -> dict[Owner, set[str]]:
        ids: dict[Owner, set[str]] = defaultdict(set)
        for row in self._ids.rows(tx, keys):
            ids[tuple(row[:3])].add(row[3])
        return ids

    def outlines(self, tx: Transaction, keys: Sequence[SessionKey]) -> dict[Owner, list[OldEvent]]:
        """Each session's events in stored order."""
        rows = self._outlines.rows(tx, keys)
        if self.layout.dialect == "postgresql":
            rows.sort(key=lambda row: (row[6], *map(int, row[7][1:-1].split(","))))
        else:
            rows.sort(key=lambda row: row[6] if self.layout.dialect == "sqlite" else (str(row[4]), row[3]))
        by_spelling = {tuple(key): key for key in keys}
        events: dict[Owner, list[OldEvent]] = defaultdict(list)
        for row in rows:
            if key := by_spelling.get(tuple(row[:3])):
                events[key].append(OldEvent(key, row[3], row[4], row[5]))
        return events

    def rows(self, tx: Transaction, events: Sequence[OldEvent]) -> dict[Owner, dict[str, Any]]:
        """Whole rows, by session key and id."""
        found = self._rows.rows(tx, [(*event.key, event.id) for event in events])
        return {tuple(row[:4]): dict(zip(self._names, row[3:], strict=True)) for row in found}
