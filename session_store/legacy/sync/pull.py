"""Copies from ADK's tables to ours: plan, decode, apply.

Only `apply` writes. The bulk copy runs the three in separate transactions, so that it holds locks briefly;
the bridge runs them in one, for one session.
"""

import datetime
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from session_store.database.lookups import ForKeys
from session_store.database.transaction import Transaction
from session_store.events.codec import Codec, NewEvent
from session_store.events.documents import Document
from session_store.events.state import Scope
from session_store.legacy.adk_tables import decode, ordering, times
from session_store.legacy.adk_tables.statements import OldEvent, OldSession, are_few, in_batches
from session_store.legacy.sync import ledger, states
from session_store.legacy.sync.ledger import Problem, SessionLink, UpgradeContext
from session_store.storage import tables
from session_store.storage.interrupts.index import Histories
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.sessions import owned_rows, writing
from session_store.storage.sessions.deleting import delete_session
from session_store.storage.sessions.reading import EVENT_OWNER, HEADS
from session_store.storage.sessions.records import SessionVersion

_QUARTER_HOUR = 900
_OUR_KEY = list(tables.sessions.primary_key)
_HEADS = {False: ForKeys(HEADS, *_OUR_KEY), True: ForKeys(HEADS.with_for_update(), *_OUR_KEY)}
_OUR_IDS = ForKeys(sa.select(*EVENT_OWNER, tables.events.c.seq, tables.events.c.id), *EVENT_OWNER)


class SessionPair(NamedTuple):
    """One session as ADK's tables and ours have it. `version` and `update_time` are ours."""

    old: OldSession | None
    link: SessionLink | None
    version: SessionVersion | None
    update_time: float

    @property
    def created(self) -> str | None:
        return str(self.old.create_time) if self.old else None

    @property
    def is_linked(self) -> bool:
        """Whether ours is a copy of this very session, and not of a deleted one with the same key."""
        return self.version is not None and self.link is not None and self.link.old_create_time == self.created


@dataclass
class PullPlan:
    """What one session needs to bring our copy up to date."""

    key: SessionKey
    pair: SessionPair
    # Copy from the first event. Either we have no copy, or 1.x has deleted the session that it was a copy of.
    start_over: bool
    missing: list[OldEvent] = field(default_factory=list)
    epochs: dict[str, float | None] = field(default_factory=dict)
    # The session's `create_time` as an epoch. Only a plan that starts over needs it.
    created: float = 0.0
    # Rows by id that were already read to order the events. If they are few, they are kept to save a second read.
    rows: dict[str, decode.OldRow] = field(default_factory=dict)
    # Events after an unreadable one wait, so that they keep their order if it is repaired.
    blocked: bool = False


class DecodedEvents(NamedTuple):
    """A plan with the next batch of its events, decoded."""

    plan: PullPlan
    rows: list[NewEvent | Problem]


class PullResult(NamedTuple):
    # None for a session that changed since it was planned, and was skipped. The bridge or a later pass copies it.
    pairs: dict[SessionKey, SessionPair | None]
    blocking: list[Problem]
    events: int


def read_pairs(
    tx: Transaction, context: UpgradeContext, keys: Sequence[SessionKey], *, lock: bool
) -> dict[SessionKey, SessionPair]:
    old = context.old.read_sessions(tx, keys, lock=lock)
    heads = {SessionKey.of(row): (SessionVersion.of(row), row.update_time) for row in _HEADS[lock].rows(tx, keys)}
    links = ledger.read_links(tx, keys)
    if lock and (absent := [key for key in heads if key not in old]):
        # There was no old row to lock, so the bridge may have created the session in between.
        old |= context.old.read_sessions(tx, absent, lock=True)
    return {key: SessionPair(old.get(key), links.get(key), *heads.get(key, (None, 0.0))) for key in keys}


def our_event_ids(tx: Transaction, keys: Sequence[SessionKey]) -> dict[Owner, dict[str, int]]:
    """For each session, the sequence number of each event id."""
    ids: dict[Owner, dict[str, int]] = defaultdict(dict)
    for row in _OUR_IDS.rows(tx, keys):
        ids[row[:3]][row.id] = row.seq
    return ids


def make_plans(
    tx: Transaction, context: UpgradeContext, pairs: dict[SessionKey, SessionPair], afresh: bool = False
) -> list[PullPlan]:
    """Plans the sessions that differ. It compares event ids, because early releases do not advance `update_time`."""
    linked = [key for key, pair in pairs.items() if pair.is_linked]
    old_ids, our_ids = context.old.event_ids(tx, linked), our_event_ids(tx, linked)
    our_states = states.read_ours(tx, context.codec, Scope.SESSION, linked)
    plans, with_events = [], []
    for key, pair in pairs.items():
        start_over = afresh or not pair.is_linked or _was_created_again(pair, our_ids[key], old_ids[key])
        plan = PullPlan(key, pair, start_over)
        if pair.old is None:
            plans += [plan] if pair.link else []
        elif plan.start_over or not old_ids[key] <= our_ids[key].keys():
            with_events.append(plan)
        else:
            state = states.parse_old("sessions", key, pair.old.state)
            plans += [plan] if isinstance(state, Problem) or any(states.differing(our_states[key], state)) else []
    outlines = context.old.outlines(tx, [plan.key for plan in with_events])
    for plan in with_events:
        plan.missing = [event for event in outlines[plan.key] if plan.start_over or event.id not in our_ids[plan.key]]
    _put_in_order(tx, context, with_events)
    return plans + with_events


def _was_created_again(pair: SessionPair, ours: dict[str, int], old: set[str]) -> bool:
    """Whether 1.x deleted the session and created it again within a second, so that MySQL's `create_time` is the same.

    It did if the session has events, but none that we copied. If copied events are only missing, someone may have
    deleted them by hand, which `verify` should report. So that counts only if they all date from that first second.
    """
    if pair.link is None or "." in str(pair.created):
        return False
    copied = {id for id, seq in ours.items() if seq <= pair.link.seq}
    if copied <= old:
        return False
    # `create_time` may be in any zone. All zones are whole quarter hours apart, so the remainder is the same in each.
    lifetime = (pair.update_time - times.creation_epoch(pair.created, [datetime.UTC])) % _QUARTER_HOUR
    return bool(old and copied.isdisjoint(old)) or lifetime < 1


def _put_in_order(tx: Transaction, context: UpgradeContext, plans: list[PullPlan]) -> None:
    dialect, events = context.layout.dialect, [event for plan in plans for event in plan.missing]
    possible = {(event.key, event.id): times.possible_epochs(event.stored_time, context.zone) for event in events}
    keeping = {plan.key: plan.rows for plan in plans} if are_few(events) else {}

    def rows_of(wanted: list[OldEvent]) -> Iterator[tuple[tuple[SessionKey, str], decode.OldRow]]:
        for batch in in_batches(wanted):
            rows = context.old.rows(tx, [event for event in batch if event.id not in keeping.get(event.key, ())])
            for event in batch:
                kept = keeping.get(event.key, {})
                if row := kept.get(event.id) or rows.get((*event.key, event.id)):
                    kept[event.id] = row
                    yield (event.key, event.id), row

    by_time = not dialect.stored_order_is_exact
    # The `timestamp` column is not enough here: the payload may hold the exact time, or show that its writer used UTC.
    if context.zone is not datetime.UTC or (context.layout.has_event_data and by_time):
        possible |= {id: decode.possible_times(row, context.zone) for id, row in rows_of(events)}
    possible_in = {plan.key: [possible[plan.key, event.id] for event in plan.missing] for plan in plans}
    in_doubt = {key for key, each in possible_in.items() if by_time and ordering.is_in_doubt(each)}
    gists = {id: ordering.gist_of(row) for id, row in rows_of([event for event in events if event.key in in_doubt])}
    for plan in plans:
        assert plan.pair.old
        own = possible_in[plan.key]
        plan.created = times.creation_epoch(plan.pair.old.create_time, context.clocks, times.earliest(own))
        epochs = times.resolve(own, plan.created if plan.start_over else plan.pair.update_time)
        plan.epochs = {event.id: epoch for event, epoch in zip(plan.missing, epochs, strict=True)}
        if by_time:
            said = [gists.get((plan.key, e.id), ordering.Gist()) for e in plan.missing if plan.key in in_doubt]
            places = ordering.order(epochs, own, said, keep_ties=dialect.stored_order_settles_ties)
            plan.missing = [plan.missing[place] for place in places]


def decode_events(
    tx: Transaction, context: UpgradeContext, plans: dict[SessionKey, PullPlan], events: Sequence[OldEvent]
) -> list[DecodedEvents]:
    """Decodes `events`, and groups them by the plan of their session."""
    rows = context.old.rows(tx, [event for event in events if event.id not in plans[event.key].rows])
    decoded = {key: DecodedEvents(plan, []) for key, plan in plans.items()}
    for event in events:
        key, id = event.key, event.id
        if row := plans[key].rows.get(id) or rows.get((*key, id)):
            try:
                decoded[key].rows.append(context.copy_of(row, plans[key].epochs[id]))
            except ValueError as error:
                decoded[key].rows.append(Problem("events", (*key, id), str(error)))
    return list(decoded.values())


def apply(
    tx: Transaction,
    codec: Codec,
    decoded: Sequence[DecodedEvents],
    locked: dict[SessionKey, SessionPair],
    *,
    set_aside: bool = False,
    histories: Histories | None = None,
) -> PullResult:
    """Writes our copies. `locked` is from `read_pairs(lock=True)` in this transaction, and shows stale plans."""
    current = [each for each in decoded if _unchanged(each.plan.pair, locked[each.plan.key])]
    old_states = {
        key: states.parse_old("sessions", key, old.state)
        for (plan, _) in current
        if (old := locked[key := plan.key].old)
    }
    problems = [state for state in old_states.values() if isinstance(state, Problem)]
    problems += [row for _, rows in current for row in rows if isinstance(row, Problem)]
    if set_aside:
        ledger.set_aside(tx, problems)
    blocking = ledger.still_blocking(tx, problems)

    batch = _PendingRows(codec)
    pairs: dict[SessionKey, SessionPair | None] = dict.fromkeys(each.plan.key for each in decoded)
    for plan, rows in current:
        key, pair = plan.key, locked[plan.key]
        if plan.start_over and (pair.link or pair.version):
            delete_session(tx, key)
            ledger.forget(tx, key)
        if plan.start_over:
            pair = pair._replace(link=None, version=None)
        state = old_states.get(key)
        if state is not None and state not in blocking and key.is_storable:
            pair = batch.add(plan, pair, [] if plan.blocked else _until_blocked(rows, blocking), state)
        pairs[key] = pair
    batch.write(tx, histories)
    return PullResult(pairs, blocking, sum(map(len, batch.events.values())))


def _unchanged(planned: SessionPair, found: SessionPair) -> bool:
    return (planned.created, planned.link, planned.version) == (found.created, found.link, found.version)


def _until_blocked(rows: list[NewEvent | Problem], blocking: list[Problem]) -> list[NewEvent]:
    readable = []
    for row in rows:
        if not isinstance(row, Problem):
            readable.append(row)
        elif row in blocking:
            break
    return readable


class _PendingRows:
    """The rows of several sessions, written with one statement for each table."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.events: dict[SessionKey, list[tuple[int, NewEvent]]] = {}
        self._sessions: list[dict[str, object]] = []
        self._links: dict[SessionKey, SessionLink] = {}
        self._states: dict[Owner, Document] = {}
        self._had_state: list[SessionKey] = []
        self._new: list[SessionKey] = []

    def add(self, plan: PullPlan, pair: SessionPair, rows: list[NewEvent], state: Document | Problem) -> SessionPair:
        key, created = plan.key, plan.created
        before = pair.version or SessionVersion.new(self._codec)
        self._new += [] if pair.version else [key]
        self.events[key] = numbered = list(enumerate(rows, start=before.seq + 1))
        version = before.after(self._codec, (event.row for event in rows))
        update_time = rows[-1].row.timestamp if rows else pair.update_time if pair.version else created
        link = (pair.link or SessionLink(str(pair.created))).extended((seq, event.row.id) for seq, event in numbered)
        if version != pair.version:
            self._sessions.append(writing.session_row(key, version, created, update_time))
            self._links[key] = link
        if not isinstance(state, Problem):
            self._states[key] = state
            self._had_state += [key] if pair.version else []
        return SessionPair(pair.old, link, version, update_time)

    def write(self, tx: Transaction, histories: Histories | None) -> None:
        codec = self._codec
        tx.upsert(tables.sessions, self._sessions, writing.ADVANCING)
        owned_rows.delete_leftovers(tx, self._new)
        writing.insert_events(tx, codec, self.events, histories=histories)
        states.copy_in(
            tx, codec, Scope.SESSION, self._states, states.read_ours(tx, codec, Scope.SESSION, self._had_state)
        )
        ledger.write_links(tx, self._links)


def pull_session(tx: Transaction, context: UpgradeContext, key: SessionKey) -> SessionPair:
    """Locks one session on both sides and brings our copy up to date."""
    locked = read_pairs(tx, context, [key], lock=True)
    for plan in make_plans(tx, context, locked):
        applied = apply(tx, context.codec, decode_events(tx, context, {key: plan}, plan.missing), locked)
        states.refuse_unreadable(tx, applied.blocking)
        return applied.pairs[key] or locked[key]
    return locked[key]
