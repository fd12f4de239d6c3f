"""Compares ADK's tables with ours, event by event and state by state. It converts each old row afresh."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from session_store import codec
from session_store.codec import Document, EventRow
from session_store.jsontext import canonical
from session_store.legacy import convert, indexing, ledger, pull, reduce, states
from session_store.legacy.convert import OldRow
from session_store.legacy.copying import each_batch, old_sessions, vanished_sessions
from session_store.legacy.ledger import Link, Move, Problem
from session_store.legacy.old_tables import OldEvent, Owner, in_batches
from session_store.legacy.reports import Findings, Progress
from session_store.storage.database import Database
from session_store.storage.reading import events_by_id
from session_store.storage.records import SessionKey
from session_store.storage.transaction import Transaction


class Verifier:
    """With `settled`, our side has moved on since the fence: what the service wrote later is no difference."""

    def __init__(self, database: Database, move: Move, *, settled: bool) -> None:
        self._database = database
        self._move = move
        self._settled = settled
        self.differences = Findings()

    async def everything(self, progress: Progress) -> None:
        async def compare_sessions(keys: list[SessionKey]) -> None:
            self.differences.add(await self._database.read(functools.partial(self.sessions, keys=keys)))

        await each_batch(self._move, old_sessions(self._database, self._move), compare_sessions, progress)
        await each_batch(self._move, vanished_sessions(self._database, self._move), compare_sessions, None)
        for scope in self._move.old.shared:
            async for owners in states.shared_owners(self._database, self._move, scope):
                compare = functools.partial(self._shared, scope=scope, owners=owners)
                self.differences.add(await self._database.read(compare))
        if self._move.old.keys_listed:
            unlisted = await self._database.query(indexing.UNLISTED_EVENTS)
            self.differences.add(Problem("events", tuple(key), "not in store_legacy_event_keys") for key in unlisted)

    def sessions(self, tx: Transaction, keys: Sequence[SessionKey]) -> list[Problem]:
        positions = pull.read_positions(tx, self._move, keys, lock=False)
        our_ids, outlines = pull.our_event_ids(tx, keys), self._move.old.outlines(tx, keys)
        found: list[Problem] = []
        unreadable: list[Problem] = []
        old_states: dict[Owner, Document] = {}
        events: list[OldEvent] = []
        for key, position in positions.items():
            if position.old is None:
                found += [Problem("sessions", key, "removed from ADK's tables")] if position.link else []
                continue
            state = states.parse_old("sessions", key, position.old.state)
            if isinstance(state, Problem):
                unreadable.append(state)
            if position.is_linked:
                found += self._sequence(key, position, our_ids[key], {event.id for event in outlines[key]})
                events += outlines[key]
                old_states |= {} if isinstance(state, Problem) else {key: state}
            elif key.is_storable:
                found.append(Problem("sessions", key, "not in store_sessions, or created again since the copy"))
        mirrors = ledger.mirrored_for(tx, keys)
        for batch in in_batches(events):
            old_rows = self._move.old.rows(tx, batch)
            ours = {id: row for id, (_, row) in events_by_id(tx, [(*e.key, e.id) for e in batch]).items()}
            for id, old in old_rows.items():
                try:
                    if reason := self._event(old, ours.get(id), mirrors.get(id)):
                        found.append(Problem("events", id, reason))
                except (ValueError, TypeError, AttributeError, LookupError) as error:
                    (found if id in ours else unreadable).append(Problem("events", id, str(error)))
        found += self._states(tx, "session", "sessions", old_states)
        return found + ledger.still_blocking(tx, unreadable)

    def _sequence(
        self, key: SessionKey, position: pull.Position, ours: dict[str, int], old: set[str]
    ) -> Iterator[Problem]:
        assert position.link and position.revision
        last_shared = position.link.seq if self._settled else max(ours.values(), default=0)
        shared = sorted((seq, id) for id, seq in ours.items() if seq <= last_shared)
        yield from (Problem("events", (*key, id), "not in ADK's tables") for _, id in shared if id not in old)
        if Link(position.link.old_create_time).extended(shared) != position.link:
            yield Problem("sessions", key, "events in store_events were removed, added or reordered since the copy")
        elif position.revision.seq != len(ours):
            yield Problem("sessions", key, f"has {len(ours)} rows in store_events, but {position.revision.seq} appends")

    def _event(self, old: OldRow, ours: EventRow | None, mirrored_for: str | None) -> str | None:
        move = self._move
        possible = convert.possible_times(old, move.zone) if ours is None or mirrored_for is None else ()
        if ours is None:
            convert.to_row(old, next(iter(possible), None))
            return "not in store_events"
        if mirrored_for:
            expected = reduce.event_columns(ours, move.layout, mirrored_for, move.zone)
            sides = [convert.to_document(row, convert.possible_times(row, move.zone)[0]) for row in (expected, old)]
            return _named_difference(sides[0], sides[1], reduce.alike)
        copy = codec.document_to_row(
            convert.to_document(old, ours.timestamp if ours.timestamp in possible else next(iter(possible), None))
        )
        if copy == ours:
            return None
        sides = [codec.row_to_document(row) | {"node_path": row.node_path} for row in (copy, ours)]
        return _named_difference(sides[0], sides[1], lambda one, other: canonical(one) == canonical(other))

    def _shared(self, tx: Transaction, scope: str, owners: list[Owner]) -> list[Problem]:
        old, unreadable, _ = states.read_shared(tx, self._move, scope, owners, lock=False)
        return [
            *self._states(tx, scope, self._move.old.shared[scope].name, old),
            *ledger.still_blocking(tx, unreadable),
        ]

    def _states(self, tx: Transaction, scope: str, table: str, old: dict[Owner, Document]) -> Iterator[Problem]:
        ours = states.read_ours(tx, scope, list(old))
        written_since = states.written_since_copy(tx, scope, list(old)) if self._settled else set()
        for owner, state in old.items():
            changed, removed = states.differing(ours[owner], state)
            if names := [name for name in (*changed, *removed) if (owner, name) not in written_since]:
                yield Problem(table, owner, f"state differs in {', '.join(map(repr, names[:10]))}")


def _named_difference(one: Document, other: Document, same: Any) -> str | None:
    names = sorted(name for name in one.keys() | other.keys() if not same(one.get(name), other.get(name)))
    return f"differs in {', '.join(names)}" if names else None
