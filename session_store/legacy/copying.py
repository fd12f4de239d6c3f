"""One pass of the copy over every session and all shared state, in short transactions."""

import asyncio
import functools
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

import sqlalchemy as sa

from session_store.legacy import ledger, pull, states
from session_store.legacy.ledger import Move, Problem
from session_store.legacy.old_tables import OldEvent, Owner, in_batches
from session_store.legacy.reports import Findings, Progress
from session_store.storage.database import Database, Mode
from session_store.storage.keys import KeyScan
from session_store.storage.records import SessionKey
from session_store.storage.transaction import Transaction, matching, where

SESSIONS_AT_ONCE = 64


async def old_sessions(database: Database, move: Move, under: Owner = ()) -> AsyncIterator[list[SessionKey]]:
    """`under` is nothing, an app, or an app and a user."""
    async for page in database.pages(move.old.scans[len(under)], SESSIONS_AT_ONCE, where(under)):
        yield [SessionKey(*row) for row in page]


@functools.cache
def _link_scan(depth: int, dialect: str) -> KeyScan:
    under = [matching(*ledger.LINK_KEY[:depth])] if depth else []
    return KeyScan(sa.select(*ledger.LINK_KEY).where(*under), ledger.LINK_KEY, dialect)


async def vanished_sessions(database: Database, move: Move, under: Owner = ()) -> AsyncIterator[list[SessionKey]]:
    """Those that were copied, and that ADK's tables no longer have."""
    async for page in database.pages(_link_scan(len(under), move.layout.dialect), SESSIONS_AT_ONCE, where(under)):
        keys = [SessionKey(*row) for row in page]
        present = await database.read(functools.partial(move.old.read_sessions, keys=keys, lock=False))
        if gone := [key for key in keys if key not in present]:
            yield gone


async def each_batch(
    move: Move,
    batches: AsyncIterator[list[SessionKey]],
    work: Callable[[list[SessionKey]], Coroutine[Any, Any, None]],
    progress: Progress | None,
) -> None:
    """Two at a time where there is a server, so that it works while Python converts."""
    at_once = 1 if move.layout.dialect == "sqlite" else 2
    running: deque[tuple[asyncio.Task[None], int]] = deque()

    async def wait_until_fewer_than(count: int) -> None:
        while len(running) >= count:
            await running[0][0]
            _, sessions = running.popleft()
            if progress:
                progress.advance(sessions)

    try:
        async for keys in batches:
            running.append((asyncio.create_task(work(keys)), len(keys)))
            await wait_until_fewer_than(at_once)
        await wait_until_fewer_than(1)
    finally:
        for task, _ in running:
            task.cancel()
        await asyncio.gather(*(task for task, _ in running), return_exceptions=True)


class Copier:
    def __init__(
        self,
        database: Database,
        move: Move,
        *,
        set_aside: bool = False,
        guard: Callable[[Transaction], None] | None = None,
    ) -> None:
        """`guard` runs first in each write, for a caller that does not hold the job's lock."""
        self._guard = guard
        self._database = database
        self._move = move
        self._set_aside = set_aside
        self.events = 0
        self.problems = Findings()
        self.sharing: dict[Owner, Owner] = {}

    async def everything(self, progress: Progress) -> None:
        self.problems = Findings()
        await self.sessions((), progress)
        for scope in self._move.old.shared:
            async for owners in states.shared_owners(self._database, self._move, scope):
                await self._shared(scope, owners)

    async def sessions(self, under: Owner, progress: Progress | None = None) -> None:
        async for keys in vanished_sessions(self._database, self._move, under):
            await self.some(keys)
        await each_batch(self._move, old_sessions(self._database, self._move, under), self.some, progress)

    async def some(self, keys: Sequence[SessionKey], *, afresh: bool = False) -> None:
        def plan(tx: Transaction) -> list[pull.Plan]:
            return pull.make_plans(tx, self._move, pull.read_positions(tx, self._move, keys, lock=False), afresh)

        plans = {plan.key: plan for plan in await self._database.read(plan)}
        if without_events := {key: plan for key, plan in plans.items() if not plan.missing}:
            await self._step(without_events, [])
        for batch in in_batches(event for plan in list(plans.values()) for event in plan.missing):
            events = [event for event in batch if event.key in plans]
            for overtaken in await self._step({event.key: plans[event.key] for event in events}, events):
                del plans[overtaken]

    async def _step(self, plans: dict[SessionKey, pull.Plan], events: list[OldEvent]) -> list[SessionKey]:
        steps = await self._database.read(lambda tx: pull.convert_events(tx, self._move, plans, events))

        def apply(tx: Transaction) -> pull.Applied:
            if self._guard:
                self._guard(tx)
            locked = pull.read_positions(tx, self._move, list(plans), lock=True)
            return pull.apply(tx, steps, locked, set_aside=self._set_aside)

        applied = await self._database.run(apply, Mode.YIELDING)
        self.events += applied.events
        self.problems.add(applied.blocking)
        blocked = {problem.key[:3] for problem in applied.blocking}
        for key, position in applied.positions.items():
            if position:
                plan = plans[key]
                plan.position, plan.start_over = position, position.link is None
                plan.blocked |= key in blocked
        return [key for key, position in applied.positions.items() if position is None]

    async def _shared(self, scope: str, owners: list[Owner]) -> None:
        def outdated(tx: Transaction) -> tuple[list[Owner], list[Problem], list[tuple[Owner, Owner]]]:
            old, problems, sharing = states.read_shared(tx, self._move, scope, owners, lock=False)
            ours = states.read_ours(tx, scope, list(old))
            differing = [owner for owner, state in old.items() if any(states.differing(ours[owner], state))]
            return differing, ledger.still_blocking(tx, problems), sharing

        differing, problems, sharing = await self._database.read(outdated)
        self.sharing.update(sharing)

        def copy(tx: Transaction) -> None:
            old, _, _ = states.read_shared(tx, self._move, scope, differing, lock=True)
            states.copy_in(tx, scope, old, states.read_ours(tx, scope, list(old)))
            if self._set_aside:
                ledger.set_aside(tx, problems)

        if differing or problems:
            await self._database.run(copy, Mode.YIELDING)
        if not self._set_aside:
            self.problems.add(problems)
