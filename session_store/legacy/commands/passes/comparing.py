"""Compares ADK's tables with ours, event by event and state by state. Each old row is decoded again for that."""

import datetime
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.lookups import ForKeys
from session_store.database.transaction import Transaction
from session_store.events.codec import Codec, EventRow
from session_store.events.documents import Document
from session_store.events.jsontext import canonical, loads
from session_store.events.state import Scope
from session_store.legacy.adk_tables import decode, encode, times
from session_store.legacy.adk_tables.decode import OldRow
from session_store.legacy.adk_tables.statements import (
    EventKey,
    OldEvent,
    event_key_of,
    in_batches,
    whole_sessions_among,
)
from session_store.legacy.commands.facts.reports import Findings
from session_store.legacy.commands.passes.batches import BatchedPass, Batching, old_sessions, vanished_sessions
from session_store.legacy.commands.passes.changes import bucket_of
from session_store.legacy.commands.passes.workers import BatchResult, WorkerTask
from session_store.legacy.sync import ledger, pull, states
from session_store.legacy.sync.ledger import Problem, SessionLink, UpgradeContext
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.sessions.reading import EVENT_COLUMNS, EVENT_OWNER, events_by_id, whole_events
from session_store.telemetry.progress import Progress

# The `timestamp` column of ADK's events may be in any time zone.
_WIDEST_OFFSET_SECONDS = 15 * 3600
_OUR_EVENTS = ForKeys(sa.select(*EVENT_OWNER, tables.events.c.seq, *EVENT_COLUMNS), *EVENT_OWNER)


class Verifier(BatchedPass):
    """Once the upgrade has `finished`, what the service has written since is not a difference."""

    def __init__(
        self, database: Database, context: UpgradeContext, batching: Batching | None = None, *, finished: bool = False
    ) -> None:
        super().__init__(database, context, batching)
        assert not (finished and self.batching.workers)
        self._finished = finished
        self._events_compared = 0
        self.differences = Findings()
        # `differences` names only the first rows. This has the bucket (see `changes`) of every one.
        self.differing_buckets: set[int] = set()

    async def everything(self, progress: Progress) -> None:
        database, context, at_once = self.database, self.context, self.batching.sessions_at_once
        await self._run(Scope.SESSION, old_sessions(database, context, (), at_once), progress)
        await self._run(Scope.SESSION, vanished_sessions(database, context, (), at_once))
        await self._all_shared_state()

    async def totals(self) -> None:
        """Compares the tables' row counts, to find rows that both the copy and the comparison have missed."""
        found = await self.database.read(functools.partial(differing_totals, context=self.context))
        if found and self.context.old.keys_listed:
            unlisted = await self.context.layout.dialect.unlisted_events(self.database)
            self._note([Problem("events", event_key_of(row), "not in store_legacy_event_keys") for row in unlisted])
        if not self.differences.count:  # Otherwise the rows that are named explain the totals.
            self.differences.add(found)

    def _note(self, problems: list[Problem]) -> None:
        self.differences.add(problems)
        self.differing_buckets |= {bucket_of(problem.key[:3]) for problem in problems}

    def _task(self, scope: Scope, keys: list[Any]) -> WorkerTask:
        return WorkerTask("verify", keys, scope)

    async def _collect(self, result: BatchResult) -> None:
        self._note(result.problems)
        await self.batching.pace.after(result.events)

    async def run_batch(self, task: WorkerTask) -> BatchResult:
        if task.scope is not Scope.SESSION:
            return BatchResult(await self.database.read(lambda tx: self._shared(tx, task.scope, task.keys)))
        problems = await self.database.read(functools.partial(self.sessions, keys=task.keys))
        compared, self._events_compared = self._events_compared, 0
        return BatchResult(problems, compared)

    def sessions(self, tx: Transaction, keys: Sequence[SessionKey]) -> list[Problem]:
        pairs = pull.read_pairs(tx, self.context, keys, lock=False)
        our_ids, outlines = pull.our_event_ids(tx, keys), self.context.old.outlines(tx, keys)
        found: list[Problem] = []
        unreadable: list[Problem] = []
        old_states: dict[Owner, Document] = {}
        events: list[OldEvent] = []
        for key, pair in pairs.items():
            if pair.old is None:
                found += [Problem("sessions", key, "removed from ADK's tables")] if pair.link else []
                continue
            state = states.parse_old("sessions", key, pair.old.state)
            if isinstance(state, Problem):
                unreadable.append(state)
            if pair.is_linked:
                found += self._sequence(key, pair, our_ids[key], {event.id for event in outlines[key]})
                events += outlines[key]
                old_states |= {} if isinstance(state, Problem) else {key: state}
            elif key.is_storable:
                found.append(Problem("sessions", key, "not in store_sessions, or created again since the copy"))
        mirrors = ledger.mirrored_for(tx, keys)
        self._events_compared += len(events)
        for batch in in_batches(events):
            old_rows = self.context.old.rows(tx, batch)
            ours = self._copies(tx, batch, our_ids)
            for id, old in old_rows.items():
                try:
                    if reason := self._event(old, ours.get(id), mirrors.get(id)):
                        found.append(Problem("events", id, reason))
                except (ValueError, TypeError, AttributeError, LookupError) as error:
                    (found if id in ours else unreadable).append(Problem("events", id, str(error)))
        found += self._states(tx, Scope.SESSION, "sessions", old_states)
        return found + ledger.still_blocking(tx, unreadable)

    def _copies(
        self, tx: Transaction, events: list[OldEvent], our_ids: dict[Owner, dict[str, int]]
    ) -> dict[EventKey, EventRow]:
        """Our copies of `events`. A session is read in one go only if it has no others, which might be large."""
        codec, whole = self.context.codec, whole_sessions_among(events)
        for event in events:
            if event.key in whole and (event.id not in (ids := our_ids[event.key]) or len(ids) > whole[event.key]):
                del whole[event.key]
        by_id = events_by_id(tx, codec, [(*event.key, event.id) for event in events if event.key not in whole])
        copies = {id: row for id, (_, row) in by_id.items()}
        for key, rows in itertools.groupby(_OUR_EVENTS.rows(tx, list(whole)), operator.itemgetter(slice(3))):
            copies |= {(*key, row.id): row for _, row in whole_events(tx, codec, SessionKey(*key), rows)}
        return copies

    def _sequence(
        self, key: SessionKey, pair: pull.SessionPair, ours: dict[str, int], old: set[str]
    ) -> Iterator[Problem]:
        """Checks that our events are the ones that were copied, and in the same order."""
        assert pair.link and pair.version
        last_shared = pair.link.seq if self._finished else max(ours.values(), default=0)
        shared = sorted((seq, id) for id, seq in ours.items() if seq <= last_shared)
        yield from (Problem("events", (*key, id), "not in ADK's tables") for _, id in shared if id not in old)
        if SessionLink(pair.link.old_create_time).extended(shared) != pair.link:
            yield Problem("sessions", key, "events in store_events were removed, added or reordered since the copy")
        elif pair.version.seq != len(ours):
            yield Problem("sessions", key, f"has {len(ours)} rows in store_events, but {pair.version.seq} appends")

    def _event(self, old: OldRow, ours: EventRow | None, mirrored_for: str | None) -> str | None:
        """How the two differ, if they do. If the old row is our mirror, `mirrored_for` is the ADK release it is for."""
        context = self.context
        possible = decode.possible_times(old, context.zone) if ours is None or mirrored_for is None else ()
        if ours is None:
            context.copy_of(old, next(iter(possible), None))
            return "not in store_events"
        if mirrored_for:
            expected = context.mirror_of(ours, mirrored_for)
            sides = [decode.to_document(row, decode.possible_times(row, context.zone)[0]) for row in (expected, old)]
            return _named_difference(sides[0], sides[1], encode.alike)
        copy = context.codec.to_row(
            decode.to_document(old, ours.timestamp if ours.timestamp in possible else next(iter(possible), None))
        )
        if copy == ours:
            return _time_against_its_column(old, ours) or _lost_on_load(old, ours, context.codec)
        sides = [context.codec.to_document(row) | {"node_path": row.node_path} for row in (copy, ours)]
        return _named_difference(sides[0], sides[1], lambda one, other: canonical(one) == canonical(other))

    def _shared(self, tx: Transaction, scope: Scope, owners: Sequence[Owner]) -> list[Problem]:
        old, unreadable, _ = states.read_shared(tx, self.context, scope, owners, lock=False)
        return [
            *self._states(tx, scope, self.context.old.shared[scope].name, old),
            *ledger.still_blocking(tx, unreadable),
        ]

    def _states(self, tx: Transaction, scope: Scope, table: str, old: dict[Owner, Document]) -> Iterator[Problem]:
        ours = states.read_ours(tx, self.context.codec, scope, list(old))
        written_since = states.written_since_copy(tx, self.context.codec, scope, list(old)) if self._finished else set()
        for owner, state in old.items():
            changed, removed = states.differing(ours[owner], state)
            if names := [name for name in (*changed, *removed) if (owner, name) not in written_since]:
                yield Problem(table, owner, f"state differs in {', '.join(map(repr, names[:10]))}")


def _time_against_its_column(old: OldRow, ours: EventRow) -> str | None:
    """The copy and the comparison share a decoder. This catches its mistakes, such as milliseconds read as seconds."""
    for in_column in times.possible_epochs(old["timestamp"], datetime.UTC):
        if abs(ours.timestamp - in_column) > _WIDEST_OFFSET_SECONDS:
            return f"its time, {ours.timestamp} s since 1970, is far from its timestamp column, {old['timestamp']}"
    return None


def _lost_on_load(old: OldRow, ours: EventRow, codec: Codec) -> str | None:
    """Catches a field that the decoder has left where a load does not look."""
    if lost := decode.fields_that_adk_loads(old):
        lost -= decode.fields_with_values(codec.to_event(ours))
    return f"loads without {', '.join(sorted(lost))}" if lost else None


def _named_difference(one: Document, other: Document, same: Any) -> str | None:
    names = sorted(name for name in one.keys() | other.keys() if not same(one.get(name), other.get(name)))
    return f"differs in {', '.join(names)}" if names else None


def differing_totals(tx: Transaction, context: UpgradeContext) -> list[Problem]:
    """Counts whole tables, with none of the lookups that the copy and the comparison share. `tx` is one snapshot."""
    old, dialect = context.old, context.layout.dialect
    aside, total = tables.legacy_set_aside.c, sa.func.count().label("total")
    if dialect.see_every_row is not None:
        tx.execute(dialect.see_every_row)
    [sessions] = tx.rows(sa.select(total).select_from(old.sessions))
    [events] = tx.rows(sa.select(total).select_from(old.events).where(sa.exists().where(old.event_is_of_session)))
    [copied] = tx.rows(sa.select(total, sa.func.coalesce(sa.func.sum(tables.legacy_sessions.c.seq), 0).label("events")))
    [events_aside] = tx.rows(sa.select(total).where(aside.table_name == "events"))
    sessions_aside = tx.rows(sa.select(aside.row_key).where(aside.table_name == "sessions"))
    # A session whose key we cannot store is set aside with all of its events.
    left_out = [key for row in sessions_aside if not (key := SessionKey(*loads(row.row_key))).is_storable]
    events_left_out = events_aside.total + sum(map(len, old.event_ids(tx, left_out).values()))
    return [
        Problem(table, (), f"the table has {found:,} rows, but {have:,} are copied and {excused:,} set aside")
        for table, found, have, excused in (
            ("sessions", sessions.total, copied.total, len(left_out)),
            ("events", events.total, int(copied.events), events_left_out),
        )
        if not have <= found <= have + excused
    ]
