"""One pass of the copy over every session and all shared state, in short transactions."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from session_store.database.base import Database, Mode
from session_store.database.pacing import Pace
from session_store.database.transaction import Transaction
from session_store.events.state import Scope
from session_store.legacy.adk_tables.statements import OldEvent, in_batches
from session_store.legacy.steps.batches import (
    ALONE,
    Crew,
    each_batch,
    in_chunks,
    old_sessions,
    shared_owners,
    vanished_sessions,
)
from session_store.legacy.steps.changes import Changed
from session_store.legacy.steps.reports import Findings, Progress
from session_store.legacy.steps.workers import Outcome, Request, Worker
from session_store.legacy.sync import ledger, pull, states
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.storage.interrupts.index import Histories
from session_store.storage.owners import Owner, SessionKey


class Copier:
    def __init__(
        self,
        database: Database,
        context: UpgradeContext,
        *,
        set_aside: bool = False,
        guard: Callable[[Transaction], None] | None = None,
        pace: Pace | None = None,
        crew: Crew = ALONE,
    ) -> None:
        """`guard` runs first in each write, and may raise. The bridge uses it to notice a change of phase."""
        self._guard = guard
        self._database = database
        self._context = context
        self._set_aside = set_aside
        self.pace = pace or Pace()
        self.crew = crew
        self.events = 0
        self.problems = Findings()
        self.sharing: dict[Owner, Owner] = {}

    async def everything(self, progress: Progress) -> None:
        self.problems = Findings()
        await self.sessions((), progress)
        for scope in self._context.old.shared:
            await self._each(scope, shared_owners(self._database, self._context, scope))

    async def changed(self, changed: Changed, progress: Progress) -> None:
        await self._each(Scope.SESSION, in_chunks(changed.sessions), progress)
        for scope, owners in changed.owners.items():
            await self._each(scope, in_chunks(owners))

    async def sessions(self, under: Owner, progress: Progress | None = None) -> None:
        database, context, at_once = self._database, self._context, self.crew.sessions_at_once
        async for keys in vanished_sessions(database, context, under, at_once):
            await self.some(keys)
        await self._each(Scope.SESSION, old_sessions(database, context, under, at_once), progress)

    async def some(self, keys: Sequence[SessionKey], *, afresh: bool = False) -> None:
        self._note(await self._sessions(keys, afresh=afresh))

    async def _each(self, scope: Scope, batches: AsyncIterator[list[Any]], progress: Progress | None = None) -> None:
        async def copy(keys: list[Any], worker: Worker | None) -> None:
            request = Request("copy", keys, scope, self._set_aside)
            self._note(await (worker.run(self._context, request) if worker else self.batch(request)))

        await each_batch(self._context, batches, copy, progress, self.crew.workers)

    def _note(self, outcome: Outcome) -> None:
        self.events += outcome.events
        self.problems.add(outcome.problems)
        self.sharing.update(outcome.sharing)

    async def batch(self, request: Request) -> Outcome:
        if request.scope is Scope.SESSION:
            return await self._sessions(request.keys)
        return await self._shared(request.scope, request.keys)

    async def _sessions(self, keys: Sequence[SessionKey], *, afresh: bool = False) -> Outcome:
        def plan(tx: Transaction) -> list[pull.Plan]:
            return pull.make_plans(tx, self._context, pull.read_pairs(tx, self._context, keys, lock=False), afresh)

        plans = {plan.key: plan for plan in await self._database.read(plan)}
        histories: Histories = {}
        problems: list[Problem] = []
        copied = 0
        if without_events := {key: plan for key, plan in plans.items() if not plan.missing}:
            problems += (await self._step(without_events, [], histories)).blocking
        for batch in in_batches(event for plan in list(plans.values()) for event in plan.missing):
            events = [event for event in batch if event.key in plans]
            applied = await self._step({event.key: plans[event.key] for event in events}, events, histories)
            problems += applied.blocking
            copied += applied.events
            for overtaken in [key for key, pair in applied.pairs.items() if pair is None]:
                del plans[overtaken]
        return Outcome(problems, copied)

    async def _step(
        self, plans: dict[SessionKey, pull.Plan], events: list[OldEvent], histories: Histories
    ) -> pull.Applied:
        """Copies one batch of events in one transaction."""
        steps = await self._database.read(lambda tx: pull.decode_events(tx, self._context, plans, events))

        def apply(tx: Transaction) -> pull.Applied:
            if self._guard:
                self._guard(tx)
            locked = pull.read_pairs(tx, self._context, list(plans), lock=True)
            return pull.apply(tx, self._context.codec, steps, locked, set_aside=self._set_aside, histories=histories)

        applied = await self._database.run(apply, Mode.YIELDING)
        await self.pace.after(applied.events)
        blocked = {problem.key[:3] for problem in applied.blocking}
        for key, pair in applied.pairs.items():
            if pair:
                plan = plans[key]
                plan.pair, plan.start_over = pair, pair.link is None
                plan.blocked |= key in blocked
        return applied

    async def _shared(self, scope: Scope, owners: Sequence[Owner]) -> Outcome:
        def outdated(tx: Transaction) -> tuple[list[Owner], list[Problem], dict[Owner, Owner]]:
            old, problems, sharing = states.read_shared(tx, self._context, scope, owners, lock=False)
            ours = states.read_ours(tx, self._context.codec, scope, list(old))
            differing = [owner for owner, state in old.items() if any(states.differing(ours[owner], state))]
            return differing, ledger.still_blocking(tx, problems), sharing

        differing, problems, sharing = await self._database.read(outdated)

        def copy(tx: Transaction) -> None:
            old = states.read_shared(tx, self._context, scope, differing, lock=True).states
            ours = states.read_ours(tx, self._context.codec, scope, list(old))
            states.copy_in(tx, self._context.codec, scope, old, ours)
            if self._set_aside:
                ledger.set_aside(tx, problems)

        if differing or problems:
            await self._database.run(copy, Mode.YIELDING)
        return Outcome([] if self._set_aside else problems, sharing=sharing)
