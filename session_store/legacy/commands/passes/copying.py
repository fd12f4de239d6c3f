"""Copies sessions, app state and user state from ADK's tables to ours, in short transactions."""

from collections.abc import Callable, Sequence
from typing import Any

from session_store.database.base import Database, Mode
from session_store.database.transaction import Transaction
from session_store.events.state import Scope
from session_store.legacy.adk_tables.statements import OldEvent, in_batches
from session_store.legacy.commands.facts.reports import Findings
from session_store.legacy.commands.passes.batches import BatchedPass, Batching, old_sessions, vanished_sessions
from session_store.legacy.commands.passes.workers import BatchResult, WorkerTask
from session_store.legacy.sync import ledger, pull, states
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.storage.interrupts.index import Histories
from session_store.storage.owners import Owner, SessionKey
from session_store.telemetry.progress import Progress


class Copier(BatchedPass):
    def __init__(
        self,
        database: Database,
        context: UpgradeContext,
        batching: Batching | None = None,
        *,
        set_aside: bool = False,
        guard: Callable[[Transaction], None] | None = None,
    ) -> None:
        """`guard` runs before each write of sessions, and may raise. The bridge uses it to notice a change of phase."""
        super().__init__(database, context, batching)
        self._guard = guard
        self._set_aside = set_aside
        self.events = 0
        self.unreadable = Findings()
        self.other_spellings: dict[Owner, Owner] = {}

    async def everything(self, progress: Progress) -> None:
        await self.sessions((), progress)
        await self._all_shared_state()

    async def sessions(self, under: Owner, progress: Progress | None = None) -> None:
        """Brings the sessions of an app or a user up to date, or all of them if `under` is empty."""
        database, context, at_once = self.database, self.context, self.batching.sessions_at_once
        async for keys in vanished_sessions(database, context, under, at_once):
            await self._collect(await self._sessions(keys))
        await self._run(Scope.SESSION, old_sessions(database, context, under, at_once), progress)

    async def replace_copies(self, keys: Sequence[SessionKey]) -> None:
        await self._collect(await self._sessions(keys, afresh=True))

    def _task(self, scope: Scope, keys: list[Any]) -> WorkerTask:
        return WorkerTask("copy", keys, scope, self._set_aside)

    async def _collect(self, result: BatchResult) -> None:
        self.events += result.events
        self.unreadable.add(result.problems)
        self.other_spellings.update(result.other_spellings)

    async def run_batch(self, task: WorkerTask) -> BatchResult:
        return await (self._sessions(task.keys) if task.scope is Scope.SESSION else self._shared(task.scope, task.keys))

    async def _sessions(self, keys: Sequence[SessionKey], *, afresh: bool = False) -> BatchResult:
        def plan(tx: Transaction) -> list[pull.PullPlan]:
            return pull.make_plans(tx, self.context, pull.read_pairs(tx, self.context, keys, lock=False), afresh)

        plans = {plan.key: plan for plan in await self.database.read(plan)}
        histories: Histories = {}
        problems: list[Problem] = []
        copied = 0
        if without_events := {key: plan for key, plan in plans.items() if not plan.missing}:
            problems += (await self._copy_events(without_events, [], histories)).blocking
        for batch in in_batches(event for plan in list(plans.values()) for event in plan.missing):
            events = [event for event in batch if event.key in plans]
            applied = await self._copy_events({event.key: plans[event.key] for event in events}, events, histories)
            problems += applied.blocking
            copied += applied.events
            for changed_meanwhile in [key for key, pair in applied.pairs.items() if pair is None]:
                del plans[changed_meanwhile]
        return BatchResult(problems, copied)

    async def _copy_events(
        self, plans: dict[SessionKey, pull.PullPlan], events: list[OldEvent], histories: Histories
    ) -> pull.PullResult:
        """Copies one batch of events in one transaction."""
        decoded = await self.database.read(lambda tx: pull.decode_events(tx, self.context, plans, events))

        def apply(tx: Transaction) -> pull.PullResult:
            if self._guard:
                self._guard(tx)
            locked = pull.read_pairs(tx, self.context, list(plans), lock=True)
            return pull.apply(tx, self.context.codec, decoded, locked, set_aside=self._set_aside, histories=histories)

        applied = await self.database.run(apply, Mode.YIELDING)
        await self.batching.pace.after(applied.events)
        blocked = {problem.key[:3] for problem in applied.blocking}
        for key, pair in applied.pairs.items():
            if pair:
                plan = plans[key]
                plan.pair, plan.start_over = pair, pair.link is None
                plan.blocked |= key in blocked
        return applied

    async def _shared(self, scope: Scope, owners: Sequence[Owner]) -> BatchResult:
        def outdated(tx: Transaction) -> tuple[list[Owner], list[Problem], dict[Owner, Owner]]:
            old, problems, other_spellings = states.read_shared(tx, self.context, scope, owners, lock=False)
            ours = states.read_ours(tx, self.context.codec, scope, list(old))
            differing = [owner for owner, state in old.items() if any(states.differing(ours[owner], state))]
            return differing, ledger.still_blocking(tx, problems), other_spellings

        differing, problems, other_spellings = await self.database.read(outdated)

        def copy(tx: Transaction) -> None:
            old = states.read_shared(tx, self.context, scope, differing, lock=True).states
            ours = states.read_ours(tx, self.context.codec, scope, list(old))
            states.copy_in(tx, self.context.codec, scope, old, ours)
            if self._set_aside:
                ledger.set_aside(tx, problems)

        if differing or problems:
            await self.database.run(copy, Mode.YIELDING)
        return BatchResult([] if self._set_aside else problems, other_spellings=other_spellings)
