"""The statements on ADK's own tables, for one layout."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.lookups import ForKeys, ForUniqueKeys, KeyScan
from session_store.database.transaction import Row, Transaction
from session_store.events.state import Scope
from session_store.legacy.adk_tables.layouts import SESSION_KEY, TOOL_IDS, V0_JSON, V0_TEXT, Layout
from session_store.legacy.dialects import Dialect
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey, matching

# (app, user, session, event id)
EventKey = tuple[str, ...]
_EVENTS_AT_ONCE = 500
# Given more unrelated keys at once, MariaDB may scan the table.
_SAMPLED_AT_ONCE = 8
_BYTES_AT_ONCE = 8 * 2**20
_NEW_STATE: dict[str, Any] = {"state": sa.bindparam("new_state"), "update_time": sa.bindparam("new_time")}


class OldSession(NamedTuple):
    """A row of ADK's `sessions`, with its values as the driver gives them."""

    state: Any
    create_time: Any
    update_time: Any


class OldEvent(NamedTuple):
    """An outline of a row of ADK's `events`: enough to order it and to size a batch, without its payload."""

    key: SessionKey
    id: str
    stored_time: Any
    size: int
    # How many events its session has, if that is known.
    session_length: int | None = None


class OldSharedState(NamedTuple):
    # As the row spells it, which under a case-insensitive collation may differ from the owner that was asked for.
    owner: Owner
    state: Any


def event_key_of(row: Row) -> EventKey:
    return row.app_name, row.user_id, row.session_id, row.id


def owner_of(row: Row, names: Sequence[str]) -> Owner:
    return tuple([getattr(row, name) for name in names])


def as_session_key(columns: Sequence[sa.ColumnElement[Any]]) -> list[sa.Label[Any]]:
    """Labelled for `SessionKey.of`: a table of sessions calls its third column `id`."""
    return [column.label(name) for column, name in zip(columns, SESSION_KEY, strict=True)]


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


def are_few(events: Sequence[OldEvent]) -> bool:
    """Whether their rows may all be in memory at once."""
    return len(events) <= 4 * _EVENTS_AT_ONCE and sum(event.size for event in events) <= _BYTES_AT_ONCE


def whole_sessions_among(events: Sequence[OldEvent]) -> dict[SessionKey, int]:
    """The sessions whose events are all in `events`, with their lengths. One lookup reads such a session whole."""
    counts = Counter([event.key for event in events])
    return {event.key: counts[event.key] for event in events if event.session_length == counts[event.key]}


class _NarrowKey(sa.TypeDecorator[str]):
    """An id that the column cannot hold is sent as NULL, and so matches no row. MySQL would refuse to compare it."""

    impl = sa.String
    cache_ok = True

    def __init__(self, rules: Dialect, character_set: str) -> None:
        super().__init__()
        self.rules, self.character_set = rules, character_set

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value if value is None or self.rules.can_hold(self.character_set, value) else None


def _table(layout: Layout, name: str, key: Sequence[str], others: Sequence[str]) -> sa.Table:
    """Other columns than narrow keys have no types, so that SQLAlchemy converts no value."""
    narrow = {column: layout.narrow_columns.get((name, column)) for column in key}
    types = {column: _NarrowKey(layout.dialect, found) for column, found in narrow.items() if found}
    columns: list[sa.Column[Any]] = [
        sa.Column(column, types.get(column), primary_key=column in key) for column in (*key, *others)
    ]
    return sa.Table(name, sa.MetaData(), *columns)


class OldStateTable:
    """`app_states` or `user_states`."""

    def __init__(self, name: str, owner: Sequence[str], layout: Layout) -> None:
        self.name = name
        self.owner_names = owner
        self.table = _table(layout, name, owner, ("state", "update_time"))
        self._dialect = layout.dialect
        columns = list(self.table.primary_key)
        select = sa.select(*columns, layout.dialect.unparsed(self.table.c.state).label("state"))
        self._by_owner = {False: ForKeys(select, *columns), True: ForKeys(select.with_for_update(), *columns)}
        self._owners = ForKeys(sa.select(*columns), *columns)
        self.scan = KeyScan(sa.select(*columns), columns, layout.dialect.name)
        self.update = self.table.update().where(matching(*columns)).values(**_NEW_STATE)

    def owner_of_session(self, key: SessionKey) -> Owner:
        return key[: len(self.owner_names)]

    def with_a_row(self, tx: Transaction, owners: Sequence[Owner]) -> set[Owner]:
        return set(map(tuple, self._owners.rows(tx, owners)))

    def read(self, tx: Transaction, owners: Sequence[Owner], *, lock: bool = False) -> dict[Owner, OldSharedState]:
        """Owners without a row are left out."""

        def found(owners: Sequence[Owner]) -> list[OldSharedState]:
            rows = self._by_owner[lock].rows(tx, owners)
            return [OldSharedState(owner_of(row, self.owner_names), row.state) for row in rows]

        if self._dialect.case_insensitive_keys:
            # One at a time, because only the database knows which spellings are equal under its collation.
            return {owner: row for owner in owners for row in found([owner])}
        return {row.owner: row for row in found(owners)}


class OldTables:
    def __init__(self, layout: Layout, keys_listed: bool) -> None:
        """With `keys_listed`, a session's events are found through `store_legacy_event_keys`."""
        dialect = layout.dialect
        self.layout = layout
        self.indexed = layout.indexed or keys_listed
        self.keys_listed = keys_listed
        self.sessions = _table(
            layout, "sessions", ("app_name", "user_id", "id"), ("state", "create_time", "update_time")
        )
        event_key = layout.event_key or ("id", *SESSION_KEY)
        self.events = _table(layout, "events", event_key, ("invocation_id", "timestamp", *layout.payload_columns))
        self.shared = {
            Scope.APP: OldStateTable("app_states", SESSION_KEY[:1], layout),
            Scope.USER: OldStateTable("user_states", SESSION_KEY[:2], layout),
        }
        self.session_key = list(self.sessions.primary_key)
        self.event_owner = [self.events.c[name] for name in SESSION_KEY]
        self.event_is_of_session = sa.and_(*(s == e for s, e in zip(self.session_key, self.event_owner, strict=True)))
        this_session = matching(*self.session_key)
        self.update_session = self.sessions.update().where(this_session).values(**_NEW_STATE)
        self.touch_session = self.sessions.update().where(this_session).values(update_time=_NEW_STATE["update_time"])
        self.delete_session = self.sessions.delete().where(this_session)
        labelled = as_session_key(self.session_key)
        keys = sa.select(*labelled)
        # `scans[len(owner)]` lists all sessions, those of one app, or those of one user.
        self.scans = [
            KeyScan(keys, labelled, dialect.name),
            KeyScan(keys.where(matching(*self.session_key[:1])), labelled, dialect.name),
            KeyScan(keys.where(matching(*self.session_key[:2])), labelled, dialect.name, few_rows=True),
        ]

        c = self.sessions.c
        select = keys.add_columns(dialect.unparsed(c.state).label("state"), c.create_time, c.update_time)
        self.whole_sessions = select
        self._sessions = {
            False: ForKeys(select, *self.session_key),
            True: ForKeys(select.with_for_update(), *self.session_key),
        }
        source, owner = self._events_by_session()
        ids = sa.select(*as_session_key(owner), self.events.c.id).select_from(source)
        self._ids = ForKeys(ids, *owner, indexed=self.indexed)
        # Counting in the table of event keys, without the join to `events`, saves a lookup for each event.
        counted = tables.legacy_event_keys if keys_listed else source
        self.event_count = sa.select(sa.func.count()).select_from(counted).where(matching(*owner))
        outline = ids.add_columns(self.events.c.timestamp, self.size, *dialect.stored_order_columns())
        self._outlines = ForKeys(outline, *owner, indexed=self.indexed)

        self._names = ["id", "invocation_id", "timestamp", *layout.payload_columns]
        unparsed = {"actions", "event_data", TOOL_IDS, *V0_JSON}
        if dialect.stores_invalid_text:
            unparsed |= {"invocation_id", *V0_TEXT}
        columns = [self.events.c[name] for name in self._names]
        whole = [
            dialect.unparsed(column).label(column.name) if column.name in unparsed else column for column in columns
        ]
        source, owner = (source, owner) if dialect.case_insensitive_keys else (self.events, self.event_owner)
        select = sa.select(*as_session_key(owner), *whole).select_from(source)
        self.whole_events = select
        listing, listed_owner = self._events_by_session()
        self._rows_of_sessions = ForKeys(
            sa.select(*as_session_key(listed_owner), *whole).select_from(listing), *listed_owner, indexed=self.indexed
        )
        key = [*self.event_owner, self.events.c.id]
        self._rows, self._sampled_rows = (
            ForUniqueKeys(each, *key, index=event_key)
            if layout.event_key
            else ForKeys(each, *key, indexed=self.indexed)
            for each in (select, sa.select(*self.event_owner, *whole))
        )

    def _events_by_session(self) -> tuple[Any, list[Any]]:
        """Where to look for a session's events, and the columns that spell its key as the session's own row does."""
        if self.layout.dialect.case_insensitive_keys:
            return self.sessions.join(self.events, self.event_is_of_session), self.session_key
        if not self.keys_listed:
            return self.events, self.event_owner
        listed = tables.legacy_event_keys
        same = sa.and_(*(column == self.events.c[column.name] for column in listed.c))
        return listed.join(self.events, same), [listed.c[name] for name in SESSION_KEY]

    @functools.cached_property
    def size(self) -> sa.Label[Any]:
        """Roughly the bytes of an event."""
        large = [self.events.c[name] for name in ("event_data", "actions", "content") if name in self.events.c]
        sizes: list[sa.ColumnElement[Any]] = [
            sa.func.coalesce(self.layout.dialect.size_of(column), sa.literal_column("0")) for column in large
        ]
        return functools.reduce(lambda total, size: total.op("+")(size), sizes).label("size")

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
        """The result has each key as its row spells it. So if MySQL finds `alice` for `Alice`, the caller can tell."""
        return {
            SessionKey.of(row): OldSession(row.state, row.create_time, row.update_time)
            for row in self._sessions[lock].rows(tx, keys)
        }

    def event_ids(self, tx: Transaction, keys: Sequence[SessionKey]) -> dict[Owner, set[str]]:
        ids: dict[Owner, set[str]] = defaultdict(set)
        for row in self._ids.rows(tx, keys):
            ids[row.app_name, row.user_id, row.session_id].add(row.id)
        return ids

    def outlines(self, tx: Transaction, keys: Sequence[SessionKey]) -> dict[Owner, list[OldEvent]]:
        """Each session's events in stored order."""
        found: dict[Owner, list[Row]] = defaultdict(list)
        for row in self._outlines.rows(tx, keys):
            found[row[:3]].append(row)
        events: dict[Owner, list[OldEvent]] = defaultdict(list)
        for key in keys:
            rows = sorted(found.get(key, ()), key=self.layout.dialect.stored_order)
            events[key] = [OldEvent._make((key, *row[3:6], len(rows))) for row in rows]
        return events

    def rows(self, tx: Transaction, events: Sequence[OldEvent]) -> dict[EventKey, dict[str, Any]]:
        """The whole rows of these events."""
        whole, names = whole_sessions_among(events), self._names
        found = self._rows_of_sessions.rows(tx, list(whole))
        found += self._rows.rows(tx, [(*event.key, event.id) for event in events if event.key not in whole])
        by_key = {row[:4]: row for row in found}
        wanted = [(*event.key, event.id) for event in events]
        return {key: dict(zip(names, by_key[key][3:], strict=True)) for key in wanted if key in by_key}

    def sampled_rows(self, tx: Transaction, keys: Sequence[EventKey]) -> Iterator[tuple[EventKey, dict[str, Any]]]:
        """For events of many sessions, by keys as their own rows spell them."""
        for first in range(0, len(keys), _SAMPLED_AT_ONCE):
            for row in self._sampled_rows.rows(tx, keys[first : first + _SAMPLED_AT_ONCE]):
                yield tuple(row[:4]), dict(zip(self._names, row[3:], strict=True))
