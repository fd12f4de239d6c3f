"""`BridgedStore`, the only part of `legacy` that the service uses."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, TypeVar

from session_store.database.base import Database, Mode
from session_store.database.pacing import Pace
from session_store.database.transaction import Transaction
from session_store.errors import DatabaseError, UpgradeError
from session_store.events.codec import Codec, NewEvent
from session_store.events.state import StateChanges
from session_store.legacy import health
from session_store.legacy.adk_tables import fence
from session_store.legacy.adk_tables.layouts import TABLE_NAMES, Layout, find_layout
from session_store.legacy.commands.facts import survey
from session_store.legacy.commands.passes.batches import Batching, old_sessions
from session_store.legacy.commands.passes.copying import Copier
from session_store.legacy.reading import is_not_upgraded, read_everything
from session_store.legacy.sync import current, ledger, live, pull
from session_store.legacy.sync.erasing import EraserAfterAnUpgrade
from session_store.legacy.sync.ledger import UpgradeContext, UpgradeRecord
from session_store.storage.faults import Fault
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.phases import Phase, read_phase
from session_store.storage.runs.run_rows import Lease
from session_store.storage.schema import policies
from session_store.storage.sessions.deleting import Eraser
from session_store.storage.sessions.loading import Selection
from session_store.storage.sessions.records import Appended, SessionVersion, StoredSession, Unmarked
from session_store.storage.store import BridgeIsOff, Store
from session_store.storage.whole import ReadOptions, SharedState, WholeSession
from session_store.telemetry.progress import Progress

T = TypeVar("T")


class _NeedsLayout(Exception):
    """ADK's tables must be inspected first, which cannot be done inside the transaction."""


class BridgedStore(Store):
    """A store that also works while the bridge is on, and whose deletions reach ADK's tables in every phase."""

    def __init__(self, database: Database, codec: Codec, **options: Any) -> None:
        super().__init__(database, codec, **options)
        self._bridge: _Bridge = _Bridge(database, codec, self.quiet_period)

    async def _start(self) -> None:
        await self._refuse_to_miss_sessions()
        await super()._start()

    async def _refuse_to_miss_sessions(self, *, copies_too: bool = False) -> None:
        """Raises if ADK's tables may hold data that no upgrade has taken in."""
        database = self.database
        layout = await find_layout(database)
        if layout is None or ((record := await survey.current_record(database)) and record.phase is not Phase.DROPPED):
            return
        remedy = "Run `session-store upgrade URL` first, with --live if 1.x keeps running."
        if await database.connected(lambda c: policies.any_secured(c, database.schema, TABLE_NAMES), Mode.STATEMENT):
            raise UpgradeError(
                f"ADK's own tables in {database.name} have row-level security. It may hide sessions from this "
                f"service, and the store's tables need the same policies. {remedy}"
            )
        context = UpgradeContext(layout, UpgradeRecord(Phase.COPYING), self.codec)
        # A subscriber of logical replication keeps its copy of the tables that `drop-legacy` drops.
        holds_data = survey.old_holds_more if record and not copies_too else survey.old_holds_data
        if await holds_data(database, context):
            found = f"{database.name} has sessions in ADK's own tables, which this service would not see."
            raise UpgradeError(
                f"{found} If they are copies from before `drop-legacy`, drop those tables. If an old process wrote "
                "them since, run `session-store upgrade URL`."
                if record
                else f"{found} {remedy}"
            )

    async def not_upgraded(self, options: ReadOptions) -> AsyncGenerator[SharedState | WholeSession, None] | None:
        return read_everything(self.database, options) if await is_not_upgraded(self.database) else None

    async def faults_of_the_upgrade(self) -> Sequence[Fault]:
        try:
            await self._refuse_to_miss_sessions(copies_too=True)
        except UpgradeError as refusal:
            message, _, remedy = str(refusal).partition(". ")
            return [Fault("adk-tables", "damage", f"{message}.", remedy)]
        return await health.faults(self.database)

    async def _erase_sessions(self, under: Owner) -> int:
        await self._refuse_to_miss_sessions(copies_too=True)  # An old process may have written since the start.
        erased = await super()._erase_sessions(under)
        # Then the sessions that were never copied.
        if context := await self._bridge.in_every_phase(lambda tx, context: context):
            async for found in old_sessions(self.database, context, under):
                # A case-insensitive collation also finds other spellings, which belong to somebody else.
                keys = [key for key in found if key[: len(under)] == under]
                await self.delete(*keys)
                erased += len(keys)
        return erased

    async def _erasing(self, work: Callable[[Eraser], T]) -> T:
        return await self._bridge.in_every_phase(lambda tx, context: work(EraserAfterAnUpgrade(tx, context)))


class _Bridge:
    """The store's operations while 1.x shares the sessions. Each raises `BridgeIsOff` once that has ended."""

    def __init__(self, database: Database, codec: Codec, quiet_period: float | None) -> None:
        self.database, self.codec, self._quiet_period = database, codec, quiet_period
        self._layout: Layout | None = None

    async def browse(self, work: Callable[[Transaction], T], under: Owner | None = None) -> T:
        """Runs a read on our tables, after copying what 1.x wrote to the app, user or session that `under` names."""
        if under and len(under) == len(SessionKey._fields):
            return await self._read_session(SessionKey(*under), lambda tx, context: work(tx))
        if under:
            await self.catch_up(under)
        return await self._live(lambda tx, context: work(tx), write=False)

    async def catch_up(self, under: Owner, pace: Pace | None = None, progress: Progress | None = None) -> None:
        context = await self._live(lambda tx, context: context, write=False)
        copier = Copier(self.database, context, Batching(pace=pace or Pace()), guard=_require_live)
        await copier.sessions(under, progress.begin("Copying what 1.x wrote") if progress else None)

    async def create(self, key: SessionKey, first: SessionVersion, now: float, state: StateChanges) -> StoredSession:
        return await self._live(lambda tx, context: live.create(tx, context, key, first, now, state))

    async def load(self, key: SessionKey, selection: Selection) -> StoredSession | None:
        return await self._read_session(key, lambda tx, context: live.load(tx, context, key, selection))

    async def list(self, app_name: str, user_id: str | None) -> Sequence[StoredSession]:
        await self.catch_up((app_name,) if user_id is None else (app_name, user_id))
        return await self._live(lambda tx, context: live.list_sessions(tx, context, app_name, user_id), write=False)

    async def user_state(self, app_name: str, user_id: str) -> dict[str, Any]:
        return await self._live(lambda tx, context: live.user_state(tx, context, app_name, user_id), write=False)

    async def append(
        self, key: SessionKey, seen: SessionVersion | Unmarked, events: Sequence[NewEvent], lease: Lease | None = None
    ) -> Appended:
        return await self._live(
            lambda tx, context: live.append(tx, context, key, seen, events, self._quiet_period, lease)
        )

    async def _known_layout(self) -> Layout | None:
        self._layout = self._layout or await find_layout(self.database)
        return self._layout

    async def _live(self, work: Callable[[Transaction, UpgradeContext], T], *, write: bool = True) -> T:
        """Runs `work` in a transaction that first checks that the bridge is still on."""
        layout = await self._known_layout()

        def while_live(tx: Transaction) -> T:
            record = ledger.read_record(tx, hold=write)
            if record is None or record.phase is not Phase.LIVE:
                raise BridgeIsOff
            if layout is None:
                raise UpgradeError(
                    "The bridge is on, but ADK's tables are gone or hidden from this role. Restore them."
                )
            return work(tx, UpgradeContext(layout, record, self.codec))

        try:
            return await (self.database.write if write else self.database.read)(while_live)
        except UpgradeError:
            self._layout = None  # Inspect the tables again next time: the operator may widen a column.
            raise

    async def _read_session(self, key: SessionKey, work: Callable[[Transaction, UpgradeContext], T]) -> T:
        """Runs `work` on an up-to-date copy. It locks and writes only if 1.x has changed the session."""

        def if_current(tx: Transaction, context: UpgradeContext) -> Sequence[T]:
            return [work(tx, context)] if current.is_current(tx, context, key) else []

        def after_pulling(tx: Transaction, context: UpgradeContext) -> T:
            pull.pull_session(tx, context, key)
            return work(tx, context)

        found = await self._live(if_current, write=False)
        return found[0] if found else await self._live(after_pulling)

    async def in_every_phase(self, work: Callable[[Transaction, UpgradeContext | None], T]) -> T:
        """Runs a write that the fence lets through. Its context is None if there is no upgrade or no old table."""
        layout, inspected = self._layout, False

        def write(tx: Transaction) -> T:
            record = ledger.read_record(tx, hold=True)
            if record is None or record.phase is Phase.DROPPED or (inspected and layout is None):
                return work(tx, None)
            if layout is None:
                raise _NeedsLayout
            with fence.passing(tx):
                return work(tx, UpgradeContext(layout, record, self.codec))

        try:
            return await self.database.write(write)
        except (_NeedsLayout, DatabaseError) as error:
            if isinstance(error, DatabaseError) and layout is None:
                raise
        # Inspect the tables after a database error too: a DBA may have dropped them by hand.
        self._layout = None
        layout, inspected = await self._known_layout(), True
        return await self.database.write(write)


def _require_live(tx: Transaction) -> None:
    if read_phase(tx, hold=True) != Phase.LIVE:
        raise BridgeIsOff
