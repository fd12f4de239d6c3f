"""Checks a whole store in short transactions, and repairs what is derived from the events."""

import asyncio
import dataclasses
import functools
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence

import sqlalchemy as sa

from session_store.database.base import Mode
from session_store.database.lookups import ForKeys, KeyScan
from session_store.database.pacing import Pace
from session_store.database.transaction import Row, Statement, Transaction
from session_store.errors import DatabaseError, InvalidInputError, StoreError
from session_store.events.encryption import CLEAR, MissingKeyError, key_id_in
from session_store.events.state import Scope
from session_store.operations import paging
from session_store.operations.doctor import catalog
from session_store.operations.doctor.events import EDITED, UNREADABLE, EventWalk
from session_store.operations.doctor.rows import WRONG_INDEX, SessionCheck, state_value
from session_store.service import ColumnSessionService, unprepared_store_of
from session_store.storage import key_list, tables
from session_store.storage.faults import Fault
from session_store.storage.interrupts import index
from session_store.storage.owners import SessionKey, matching
from session_store.storage.runs import run_rows
from session_store.storage.schema import revisions
from session_store.storage.schema.publications import PUBLICATION
from session_store.storage.sessions import checksums, owned_rows, reading, writing
from session_store.storage.sessions.records import SessionHead
from session_store.storage.sessions.state import STATE_TABLES
from session_store.storage.store import Store
from session_store.telemetry.progress import OnProgress, Progress
from session_store.telemetry.tracing import traced

ACCEPTABLE = (EDITED, "policies-not-copied", PUBLICATION, "unprotected-table")
_NAMED_OF_EACH_CODE = 100
_ROWS_AT_ONCE = 200
_EXISTING = ForKeys(reading.HEADS, *reading.SESSION_KEY)


@dataclasses.dataclass
class Checkup:
    """What `doctor` has found.

    Attributes:
        ok: Whether no damage and no blocker is left.
        faults: What is wrong, at most 100 of each code. What was repaired is not among them.
        counts: How many faults of each code there are in all.
        sessions: How many sessions were checked.
        events: How many events they have.
        unverifiable: In how many of those sessions an edit that leaves an event readable would not show.
        repaired: How many sessions were repaired.
    """

    ok: bool = True
    faults: list[Fault] = dataclasses.field(default_factory=list)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    sessions: int = 0
    events: int = 0
    unverifiable: int = 0
    repaired: int = 0


@traced("check_store")
async def check_store(
    service: ColumnSessionService,
    *,
    app_name: str | None = None,
    repair: bool = False,
    accept: Iterable[str] = (),
    max_events_per_second: float | None = None,
    progress: OnProgress | None = None,
    visible_rows_only: bool = False,
) -> Checkup:
    """Checks the schema and every row, one session at a time and beside live traffic. It never migrates.

    Args:
        service: The store.
        app_name: Only this app's rows.
        repair: Rebuild the indexes of interrupts and decisions where they are wrong. Without this, nothing is written.
        accept: Codes of faults that are meant, and count as warnings. With `repair`, `edited-events` gives each
            edited session the checksum of its rows as they are now.
        max_events_per_second: Read no faster than this.
        progress: Called with the name of the current step, how many sessions are done, and that number again.
        visible_rows_only: Go on even if row-level security may hide rows from this role.

    Returns:
        The faults, each with its remedy.

    Raises:
        InvalidInputError: The app name, a code or the rate is not valid.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
        UpgradeError: A repair is needed while an upgrade or a rollback is unfinished.
    """
    paging.check_ids(app_name=app_name)
    accepted = frozenset([accept] if isinstance(accept, str) else accept)
    if unknown := sorted(accepted.difference(ACCEPTABLE)):
        raise InvalidInputError(f"--accept does not take {unknown[0]!r}. It takes: {', '.join(ACCEPTABLE)}.")
    visit = _Visit(unprepared_store_of(service), app_name, repair, accepted, Pace(max_events_per_second))
    if await visit.schema(visible_rows_only):
        await visit.sessions(Progress(progress).begin("Checking"))
        await visit.shared_state()
        await visit.orphans()
        await visit.keys()
    return visit.checkup


class _Visit:
    def __init__(self, store: Store, app_name: str | None, repair: bool, accepted: frozenset[str], pace: Pace) -> None:
        self._store, self._database, self._codec = store, store.database, store.codec
        self._app_name, self._repair, self._accepted, self._pace = app_name, repair, accepted, pace
        self.checkup = Checkup()
        self._key_ids: set[str] = set()
        # How many sessions and shared keys could not be read, by the message that names the missing key.
        self._locked: Counter[str] = Counter()

    def _note(self, *faults: Fault) -> None:
        checkup = self.checkup
        for fault in faults:
            fault = dataclasses.replace(fault, severity="warning") if fault.code in self._accepted else fault
            checkup.counts[fault.code] = checkup.counts.get(fault.code, 0) + 1
            checkup.faults += [fault] * (checkup.counts[fault.code] <= _NAMED_OF_EACH_CODE)
            checkup.ok &= fault.severity == "warning"

    async def schema(self, visible_rows_only: bool) -> bool:
        """Returns whether the rows can be checked."""
        database = self._database
        if (revision := await revisions.current_revision(database)) is None:
            remedy = "Check the URL and --schema. To create the store, run `session-store upgrade URL`."
            self._note(Fault("no-store", "blocker", f"{database.name} has none of the store's tables.", remedy))
            return False
        self._note(*await database.connected(lambda c: catalog.faults(c, database.schema, revision), Mode.STATEMENT))
        if revision != tables.HEAD_REVISION or catalog.INCOMPLETE in self.checkup.counts:
            return False
        await database.look_for_shards()
        self._note(*await self._store.faults_of_the_upgrade())
        try:
            if not visible_rows_only:
                await self._store.require_every_row()
        except DatabaseError:
            raise
        except StoreError as refusal:
            message, _, remedy = str(refusal).partition(". ")
            self._note(Fault("hidden-rows", "blocker", f"{message}. No row was checked.", remedy))
            return False
        return True

    async def _pages(self, select: Statement, columns: Sequence[sa.Column[str]]) -> AsyncIterator[Sequence[Row]]:
        if self._app_name is not None:
            select, columns = select.where(matching(columns[0])), columns[1:]
        scan = KeyScan(select, columns, self._database.dialect.name)
        async for page in self._database.pages(scan, _ROWS_AT_ONCE, {"app": self._app_name}):
            yield page

    async def sessions(self, progress: Progress) -> None:
        async for page in self._pages(sa.select(*reading.SESSION_KEY), reading.SESSION_KEY):
            for key in map(SessionKey._make, page):
                try:
                    await self._session(key)
                except MissingKeyError as error:
                    self._locked[str(error)] += 1
                progress.advance(1)

    async def _session(self, key: SessionKey) -> None:
        def read(tx: Transaction) -> SessionCheck | None:
            key_list.read(tx, self._codec.keyring)
            head = tx.first(reading.THIS_HEAD, key.where)
            return SessionCheck(tx, self._codec, SessionHead.of(head)) if head else None

        if (check := await self._database.read(read)) is None:
            return
        to_repair = {fault.code for fault in check.faults} & {WRONG_INDEX, *self._accepted.intersection([EDITED])}
        if self._repair and to_repair:
            started = time.monotonic()
            self.checkup.repaired += await self._store.write(functools.partial(self._mend, key=key, codes=to_repair))
            # On SQLite, live traffic needs the same lock. Leave it free for as long as the repair held it.
            await asyncio.sleep(time.monotonic() - started)
            check = await self._database.read(read) or check
        self._note(*check.faults)
        self._key_ids |= check.key_ids
        self.checkup.sessions += 1
        self.checkup.events += check.walk.events
        self.checkup.unverifiable += not check.shows_edits
        await self._pace.after(check.walk.events or 1)

    def _mend(self, tx: Transaction, key: SessionKey, codes: set[str]) -> bool:
        if (locked := writing.lock_head(tx, key)) is None:
            return False
        walk = EventWalk(tx, self._codec, SessionHead(key, locked.version, locked.update_time))
        if not walk.is_whole:
            return False
        # A new checksum makes every handle stale, and would end a run that is under way.
        renews = EDITED in codes and walk.version != locked.version and not run_rows.unfinished(tx, key)
        if renews:
            checksums.store(tx, key, walk.version)
        return index.rebuild(tx, self._codec, key, locked.version.seq) or renews

    async def shared_state(self) -> None:
        await self._database.read(lambda tx: key_list.read(tx, self._codec.keyring))
        for state in STATE_TABLES[Scope.APP], STATE_TABLES[Scope.USER]:
            async for page in self._pages(sa.select(state.table), list(state.table.primary_key)):
                for row in page:
                    owner = state.owner_of(row)
                    try:
                        state_value(self._codec, owner, row)
                        self._key_ids.add(key_id_in(row.value))
                    except MissingKeyError as error:
                        self._locked[str(error)] += 1
                    except UNREADABLE:
                        message = f"The state key {state.prefix + row.name!r} was altered, and cannot be read."
                        remedy = f"Restore its row in {state.table.name} from a backup, or delete the row."
                        self._note(Fault("unreadable-state", "damage", message, remedy, *owner))

    async def orphans(self) -> None:
        def without_a_session(tx: Transaction, table: sa.Table, keys: list[SessionKey]) -> list[SessionKey]:
            """It looks at both tables in one snapshot, because a session may have been deleted since it was listed."""
            existing = set(map(SessionKey.of, _EXISTING.rows(tx, keys)))
            return [key for key in keys if key not in existing and owned_rows.tables_with_rows(tx, [key], [table])]

        remedy = (
            "Restore its row in store_sessions from a backup. If it was meant to go, call `delete_session` with its "
            "key, or run `session-store erase-user`."
        )
        for table in tables.OF_A_SESSION:
            async for page in self._pages(owned_rows.keys_in(table), owned_rows.key_columns(table)):
                find = functools.partial(without_a_session, table=table, keys=list(map(SessionKey.of, page)))
                message = f"{table.name} has rows of this session, and store_sessions has none."
                self._note(
                    *(Fault("orphaned-rows", "damage", message, remedy, *k) for k in await self._database.read(find))
                )

    async def keys(self) -> None:
        keyring = self._codec.keyring
        listed = await self._database.read(lambda tx: key_list.read(tx, keyring))
        in_use = [key_id for key_id, is_retired in listed.items() if not is_retired]
        if in_use and not self._locked and keyring.by_id.keys().isdisjoint(in_use):
            self._locked[str(keyring.lacking(in_use))] = 0
        for reason, count in self._locked.items():
            message, _, remedy = reason.partition(". ")
            unchecked = f"Sessions and shared state keys that could not be checked: {count:,}."
            self._note(Fault("missing-key", "blocker", f"{message}. {unchecked}", remedy))
        if unlisted := sorted((self._key_ids & keyring.by_id.keys()) - {CLEAR, *listed}):
            message = f"store_keys lacks the key {', '.join(unlisted)}, so a process without it can still write."
            self._note(Fault("unlisted-key", "damage", message, "Run `session-store rekey URL`."))
