"""One pass of the copy over every session and all shared state, in short transactions."""

from collections.abc import Callable, Sequence

from session_store.database.base import Database, Mode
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
from session_store.legacy.steps.workers import Worker
from session_store.legacy.sync import ledger, pull, states
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.pacing import Pace
from session_store.storage.interrupts import Replays
from session_store.storage.keys import Owner, SessionKey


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
            async for owners in shared_owners(self._database, self._context, scope):
                await self._shared(scope, owners)

    async def changed(self, changed: Changed, progress: Progress) -> None:
        await each_batch(self._context, in_chunks(changed.sessions), self._batch, progress, self.crew.workers)
        for scope, owners in changed.owners.items():
            async for some in in_chunks(owners):
                await self._shared(scope, some)

    async def sessions(self, under: Owner, progress: Progress | None = None) -> None:
        database, context, (workers, at_once) = self._database, self._context, self.crew
        async for keys in vanished_sessions(database, context, under, at_once):
            await self.some(keys)
        await each_batch(context, old_sessions(database, context, under, at_once), self._batch, progress, workers)

    async def _batch(self, keys: list[SessionKey], worker: Worker | None) -> None:
        if worker is None:
            await self.some(keys)
        else:
            outcome = await worker.run("copy and set aside" if self._set_aside else "copy", self._context, keys)
            self.events += outcome.events
            self._note(outcome.problems)

    def _note(self, problems: list[Problem]) -> None:
        self.problems.add(problems)

    async def some(self, keys: Sequence[SessionKey], *, afresh: bool = False) -> None:
        def plan(tx: Transaction) -> list[pull.Plan]:
            return pull.make_plans(tx, self._context, pull.read_pairs(tx, self._context, keys, lock=False), afresh)

        plans = {plan.key: plan for plan in await self._database.read(plan)}
        replays: Replays = {}
        if without_events := {key: plan for key, plan in plans.items() if not plan.missing}:
            await self._step(without_events, [], replays)
        for batch in in_batches(event for plan in list(plans.values()) for event in plan.missing):
            events = [event for event in batch if event.key in plans]
            for overtaken in await self._step({event.key: plans[event.key] for event in events}, events, replays):
                del plans[overtaken]

    async def _step(
        self, plans: dict[SessionKey, pull.Plan], events: list[OldEvent], replays: Replays
    ) -> list[SessionKey]:
        """Copies one batch. Returns the sessions that it skipped, because they changed since their plans."""
        steps = await self._database.read(lambda tx: pull.decode_events(tx, self._context, plans, events))

        def apply(tx: Transaction) -> pull.Applied:
            if self._guard:
                self._guard(tx)
            locked = pull.read_pairs(tx, self._context, list(plans), lock=True)
            return pull.apply(tx, self._context.codec, steps, locked, set_aside=self._set_aside, replays=replays)

        applied = await self._database.run(apply, Mode.YIELDING)
        await self.pace.after(applied.events)
        self.events += applied.events
        self._note(applied.blocking)
        blocked = {problem.key[:3] for problem in applied.blocking}
        for key, pair in applied.pairs.items():
            if pair:
                plan = plans[key]
                plan.pair, plan.start_over = pair, pair.link is None
                plan.blocked |= key in blocked
        return [key for key, pair in applied.pairs.items() if pair is None]

    async def _shared(self, scope: Scope, owners: list[Owner]) -> None:
        def outdated(tx: Transaction) -> tuple[list[Owner], list[Problem], dict[Owner, Owner]]:
            old, problems, sharing = states.read_shared(tx, self._context, scope, owners, lock=False)
            ours = states.read_ours(tx, self._context.codec, scope, list(old))
            differing = [owner for owner, state in old.items() if any(states.differing(ours[owner], state))]
            return differing, ledger.still_blocking(tx, problems), sharing

        differing, problems, sharing = await self._database.read(outdated)
        self.sharing.update(sharing)

        def copy(tx: Transaction) -> None:
            old = states.read_shared(tx, self._context, scope, differing, lock=True).states
            ours = states.read_ours(tx, self._context.codec, scope, list(old))
            states.copy_in(tx, self._context.codec, scope, old, ours)
            if self._set_aside:
                ledger.set_aside(tx, problems)

        if differing or problems:
            await self._database.run(copy, Mode.YIELDING)
        if not self._set_aside:
            self.problems.add(problems)
