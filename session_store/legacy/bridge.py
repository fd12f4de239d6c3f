"""The one seam between the service and ADK's tables.

Each operation tries our tables alone. Only when the phase says otherwise does it come here, so a running service
follows `finish` and `rollback`, and pays nothing once the move is over.
"""

import copy
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from session_store import tables
from session_store.codec import Document
from session_store.errors import DatabaseError, UpgradeError
from session_store.jsontext import loads
from session_store.legacy.adk_tables import fence
from session_store.legacy.adk_tables.layouts import Layout, find_layout
from session_store.legacy.adk_tables.statements import OldSession, OldTables, Owner
from session_store.legacy.steps import survey
from session_store.legacy.steps.copy import Copier
from session_store.legacy.sync import ledger, pull, push, states
from session_store.legacy.sync.ledger import SessionLink, UpgradeContext, UpgradeRecord
from session_store.storage import reading, writing
from session_store.storage.reading import Selection
from session_store.storage.records import (
    SETTLED_PHASES,
    Appended,
    NewEvent,
    Phase,
    Revision,
    SessionKey,
    StateChanges,
    StoredSession,
    Unmarked,
    Unsettled,
    exact_name,
    split_state,
)
from session_store.storage.state import SCOPES
from session_store.storage.store import Store
from session_store.storage.transaction import Statement, Transaction, matching

logger = logging.getLogger("session_store")
T = TypeVar("T")

_WAY_OUT = {
    Phase.COPYING: "The upgrade from ADK's tables is not finished. Run `session-store upgrade URL`, or wait for it.",
    Phase.LIVE: "1.x still shares these sessions. Run `session-store finish URL` first.",
    Phase.ROLLING_BACK: "The sessions are moving back to ADK's tables. Deploy the old application.",
    Phase.ROLLED_BACK: "The sessions were rolled back to ADK's tables. Deploy the old application, or run "
    "`session-store upgrade URL` again.",
}


def refusal(phase: Phase) -> UpgradeError:
    return UpgradeError(_WAY_OUT[phase])


class _LeftLive(Exception):
    """The bridge was turned off since the last operation."""


class _NeedsLayout(Exception):
    pass


class BridgedStore(Store):
    _layout: Layout | None = None
    _was_live = False

    async def _start(self, revision: str | None) -> None:
        layout = await find_layout(self.database)
        if layout and await survey.current_record(self.database) is None:
            await self._refuse_to_start_empty(layout, revision)
        await super()._start(revision)

    async def _refuse_to_start_empty(self, layout: Layout, revision: str | None) -> None:
        if await survey.old_holds_data(self.database, UpgradeContext(layout, UpgradeRecord(Phase.COPYING))):
            message = (
                f"{self.database.name} has sessions in ADK's own tables, which this service would not see. "
                "Run `session-store upgrade URL` first, with --live if 1.x keeps running."
            )
            if revision is None or not await survey.ours_holds_data(self.database):
                raise UpgradeError(message)
            logger.warning(message)

    async def _either(self, direct: Callable[[], Awaitable[T]], bridged: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await (bridged if self._was_live else direct)()
            except _LeftLive:
                self._was_live = False
            except Unsettled as unsettled:
                if unsettled.phase is not Phase.LIVE:
                    raise refusal(unsettled.phase) from None
                self._was_live = True

    async def _known_layout(self) -> Layout | None:
        self._layout = self._layout or await find_layout(self.database)
        return self._layout

    async def _live(self, work: Callable[[Transaction, UpgradeContext], T], *, write: bool = True) -> T:
        layout = await self._known_layout()

        def while_live(tx: Transaction) -> T:
            record = ledger.read_record(tx, hold=write)
            if record is None or record.phase is not Phase.LIVE:
                raise _LeftLive
            if layout is None:
                raise UpgradeError(
                    "The bridge is on, but ADK's tables are gone or hidden from this role. Restore them."
                )
            return work(tx, UpgradeContext(layout, record))

        try:
            return await (self.database.write if write else self.database.read)(while_live)
        except UpgradeError:
            self._layout = None  # The remedy may be a wider column.
            raise

    async def create(self, key: SessionKey, now: float, state: StateChanges) -> StoredSession:
        incarnation = writing.new_incarnation()

        def create(tx: Transaction, context: UpgradeContext) -> StoredSession:
            revision = pull.pull_session(tx, context, key).revision
            if revision is None:
                changes = _values([state])
                with fence.passing(tx):
                    push.create_old_session(tx, context, key, now, changes.get("session", {}))
                    _write_shared(tx, context, key, changes)
                writing.create(tx, key, incarnation, now, state)
            elif revision.incarnation != incarnation:
                raise writing.already_exists(key)
            created = _load(tx, context, key, Selection())
            assert created is not None
            return created

        return await self._either(lambda: Store.create(self, key, now, state), lambda: self._live(create))

    async def load(self, key: SessionKey, selection: Selection) -> StoredSession | None:
        def load(tx: Transaction, context: UpgradeContext) -> StoredSession | None:
            pull.pull_session(tx, context, key)
            return _load(tx, context, key, selection)

        return await self._either(lambda: Store.load(self, key, selection), lambda: self._live(load))

    async def list(self, app_name: str, user_id: str | None) -> Sequence[StoredSession]:
        def listed(tx: Transaction, context: UpgradeContext) -> Sequence[StoredSession]:
            return _with_old_shared_state(tx, context, reading.list_sessions(tx, app_name, user_id))

        async def bridged() -> Sequence[StoredSession]:
            await self._pull_under((app_name,) if user_id is None else (app_name, user_id))
            return await self._live(listed, write=False)

        return await self._either(lambda: Store.list(self, app_name, user_id), bridged)

    async def _pull_under(self, under: Owner) -> None:
        context = await self._live(lambda tx, context: context, write=False)
        await Copier(self.database, context, guard=_require_live).sessions(under)

    async def user_state(self, app_name: str, user_id: str) -> dict[str, Any]:
        def read(tx: Transaction, context: UpgradeContext) -> Document:
            owner = (app_name, user_id)
            old = _old_shared(tx, context, "user", [owner])[owner]
            return states.reconciled(reading.user_state(tx, app_name, user_id), old)

        return await self._either(
            lambda: Store.user_state(self, app_name, user_id), lambda: self._live(read, write=False)
        )

    async def append(self, key: SessionKey, seen: Revision | Unmarked, events: Sequence[NewEvent]) -> Appended:
        def append(tx: Transaction, context: UpgradeContext) -> Appended:
            old, link = _locked_and_pulled(tx, context, key)
            # Where both sides have a row, the old one is locked first.
            for scope in context.old.shared:
                if any(scope in event.state for event in events):
                    context.old.shared[scope].read(tx, [key[: len(SCOPES[scope].owner)]], lock=True)
            appended = writing.append(tx, key, seen, events, self._quiet_period)
            if (new := [events[place] for place in appended.written]) and old and link:
                changes = _values([event.state for event in new])
                rows = list(enumerate((event.row for event in new), start=appended.revision.seq - len(new) + 1))
                with fence.passing(tx):
                    push.mirror(tx, context, key, old, link, rows, changes.get("session", {}))
                    _write_shared(tx, context, key, changes)
            return appended

        return await self._either(lambda: Store.append(self, key, seen, events), lambda: self._live(append))

    async def delete(self, key: SessionKey) -> None:
        await self.in_every_phase(lambda tx, context: delete_session(tx, context, key))
        self.forget_cached(key)

    async def in_every_phase(self, work: Callable[[Transaction, UpgradeContext | None], T]) -> T:
        """A write that also reaches ADK's tables, if they are there."""
        layout, looked = self._layout, False

        def write(tx: Transaction) -> T:
            record = ledger.read_record(tx, hold=True)
            if record is None or record.phase is Phase.DROPPED or (looked and layout is None):
                return work(tx, None)
            if layout is None:
                raise _NeedsLayout
            with fence.passing(tx):
                return work(tx, UpgradeContext(layout, record))

        try:
            return await self.database.write(write)
        except (_NeedsLayout, DatabaseError) as error:
            if isinstance(error, DatabaseError) and layout is None:
                raise
        # Also after an error: a DBA may have dropped the old tables by hand.
        self._layout = None
        layout, looked = await self._known_layout(), True
        return await self.database.write(write)

    async def read_our_side(self, work: Callable[[Transaction], T], under: Owner | None = None) -> T:
        """While the bridge is on this shows what has been pulled, and pulls the session or user `under` first."""

        async def bridged() -> T:
            if under and len(under) == 3:
                await self._live(lambda tx, context: pull.pull_session(tx, context, SessionKey(*under)))
            elif under:
                await self._pull_under(under)
            return await self._live(lambda tx, context: work(tx), write=False)

        return await self._either(lambda: self.read(work), bridged)


def delete_session(tx: Transaction, context: UpgradeContext | None, key: SessionKey) -> None:
    if context:
        push.delete_everywhere(tx, context, key)
    else:
        writing.delete(tx, key)


def lock_revision(tx: Transaction, context: UpgradeContext | None, key: SessionKey) -> Revision | None:
    """Locks the session on both sides. While the bridge is on, what 1.x has written counts too."""
    if context is None:
        head = writing.lock_head(tx, key)
        return head.revision if head else None
    if context.phase is Phase.LIVE:
        return pull.pull_session(tx, context, key).revision
    require_settled(tx)
    return pull.read_pairs(tx, context, [key], lock=True)[key].revision


def require_settled(tx: Transaction, *, hold: bool = False) -> None:
    record = ledger.read_record(tx, hold=hold)
    if record and record.phase not in SETTLED_PHASES:
        raise refusal(record.phase)


def _require_live(tx: Transaction) -> None:
    if reading.read_phase(tx, hold=True) != Phase.LIVE:
        raise _LeftLive


def _values(changes: Sequence[StateChanges]) -> dict[str, Document]:
    values: dict[str, Document] = {}
    for delta in changes:
        for scope, entries in delta.items():
            values.setdefault(scope, {}).update({exact_name(e.name, e.exact_name): loads(e.value) for e in entries})
    return values


def _write_shared(tx: Transaction, context: UpgradeContext, key: SessionKey, changes: dict[str, Document]) -> None:
    for scope in context.old.shared:
        if scope in changes:
            states.write_shared(tx, context, scope, key[: len(SCOPES[scope].owner)], changes[scope])


@functools.lru_cache(maxsize=16)
def _agreement(old: OldTables) -> Statement:
    """A session's link, with the number of its old events and whether the last one that we know is among them."""
    link = tables.legacy_sessions.c
    last: Any = link.last_event_id
    if old.layout.dialect == "postgresql":
        last = last.collate("default")
    last_is_there = sa.exists().where(matching(*old.event_owner), old.events.c.id == last)
    return sa.select(
        *(link[name] for name in SessionLink._fields), old.event_count.scalar_subquery(), last_is_there
    ).where(matching(*ledger.LINK_KEY))


def _locked_and_pulled(
    tx: Transaction, context: UpgradeContext, key: SessionKey
) -> tuple[OldSession | None, SessionLink | None]:
    """The count is read after the lock, in a statement of its own: one that waited would miss the holder's events."""
    old = context.old.read_sessions(tx, [key], lock=True).get(key)
    if old and (row := tx.first(_agreement(context.old), key.where)):
        link, (events, last_is_there) = SessionLink(*row[:4]), row[4:]
        if link.old_create_time == str(old.create_time) and events == link.seq and (last_is_there or not events):
            return old, link
    return pull.pull_session(tx, context, key)[:2]


def _old_shared(tx: Transaction, context: UpgradeContext, scope: str, owners: Sequence[Owner]) -> dict[Owner, Document]:
    old, problems, _ = states.read_shared(tx, context, scope, owners, lock=False)
    states.refuse_unreadable(tx, problems)
    return {owner: old.get(owner, {}) for owner in owners}


def _load(tx: Transaction, context: UpgradeContext, key: SessionKey, selection: Selection) -> StoredSession | None:
    session = reading.load(tx, key, selection)
    return _with_old_shared_state(tx, context, [session])[0] if session else None


def _with_old_shared_state(
    tx: Transaction, context: UpgradeContext, sessions: Sequence[StoredSession]
) -> Sequence[StoredSession]:
    """Read and not copied, so that reading a session locks no row that a whole app shares."""
    old: dict[Owner, Document] = {}
    for scope in context.old.shared:
        old |= _old_shared(tx, context, scope, list({s.key[: len(SCOPES[scope].owner)] for s in sessions}))
    merged = []
    for session in sessions:
        ours = split_state(session.state)
        state = ours.get("session", {})
        for scope in context.old.shared:
            values = states.reconciled(ours.get(scope, {}), copy.deepcopy(old[session.key[: len(SCOPES[scope].owner)]]))
            state |= {SCOPES[scope].prefix + name: value for name, value in values.items()}
        merged.append(session._replace(state=state))
    return merged
