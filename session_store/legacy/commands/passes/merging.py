"""Takes the contents of ADK's tables into a store that is already in use. Nothing that the store has is replaced.

The service may keep running, so each session is copied in one transaction and appears whole.
"""

import functools
import time
from collections.abc import Sequence

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.transaction import Transaction
from session_store.events.state import Scope
from session_store.legacy.adk_tables import fence
from session_store.legacy.commands.facts.reports import Findings
from session_store.legacy.commands.passes.batches import old_sessions, shared_owners
from session_store.legacy.commands.passes.copying import Copier
from session_store.legacy.commands.passes.workers import BatchResult
from session_store.legacy.preflight.finding import Finding, blocker
from session_store.legacy.sync import ledger, pull, push, states
from session_store.legacy.sync.erasing import EraserAfterAnUpgrade
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.storage.owners import Owner, SessionKey, where
from session_store.storage.sessions.state import STATE_TABLES

_MOST_NAMED = 20


class Merger(Copier):
    async def _sessions(self, keys: Sequence[SessionKey], *, afresh: bool = False) -> BatchResult:
        results = [await self.database.run(functools.partial(self._session, key=key), Mode.YIELDING) for key in keys]
        return BatchResult([row for each in results for row in each.problems], sum(each.events for each in results))

    def _session(self, tx: Transaction, key: SessionKey) -> BatchResult:
        context = self.context
        locked = pull.read_pairs(tx, context, [key], lock=True)
        pair = locked[key]
        # A link is left from an earlier attempt. Since then, the session may have been deleted on either side.
        if pair.old is None:
            ledger.forget(tx, key)
        elif pair.link and pair.version is None:
            with fence.passing(tx):
                EraserAfterAnUpgrade(tx, context).delete([key])
        elif not push.is_ahead(pair):
            for plan in pull.make_plans(tx, context, locked):
                decoded = pull.decode_events(tx, context, {key: plan}, plan.missing)
                unreadable = [row for row in decoded[0].rows if isinstance(row, Problem)]
                if not self._set_aside and (blocking := ledger.still_blocking(tx, unreadable)):
                    return BatchResult(blocking)
                applied = pull.apply(tx, context.codec, decoded, locked, set_aside=self._set_aside)
                return BatchResult(applied.blocking, applied.events)
        return BatchResult([])

    async def _shared(self, scope: Scope, owners: Sequence[Owner]) -> BatchResult:
        codec, table = self.context.codec, STATE_TABLES[scope]
        # A key without a time counts as a copy, which `verify` expects to find in ADK's tables.
        dating = table.table.update().where(table.owned, table.table.c.update_time.is_(None))
        dating = dating.values(update_time=sa.bindparam("new_time"))

        def merge(tx: Transaction) -> BatchResult:
            tx.execute_many(dating, [where(owner) | {"new_time": time.time()} for owner in owners])
            old, problems, other_spellings = states.read_shared(tx, self.context, scope, owners, lock=False)
            ours = states.read_ours(tx, codec, scope, list(old))
            new = {owner: {k: v for k, v in state.items() if k not in ours[owner]} for owner, state in old.items()}
            states.copy_in(tx, codec, scope, new, {})
            if self._set_aside:
                ledger.set_aside(tx, problems)
            return BatchResult(ledger.still_blocking(tx, problems), other_spellings=other_spellings)

        return await self.database.run(merge, Mode.YIELDING)


async def conflicts(database: Database, context: UpgradeContext) -> list[Finding]:
    """Blockers for the sessions that both sides have, and for the app and user state on which they disagree."""
    sessions, shared, found = Findings(), Findings(), []

    def disagreeing(tx: Transaction, scope: Scope, owners: list[Owner]) -> list[Problem]:
        old = states.read_shared(tx, context, scope, owners, lock=False).states
        ours = states.read_ours(tx, context.codec, scope, list(old))
        return [
            Problem(context.old.shared[scope].name, owner, repr(name))
            for owner, state in old.items()
            for name in states.differing(ours[owner], state)[0]
            if name in ours[owner]
        ]

    async for keys in old_sessions(database, context):
        pairs = await database.read(functools.partial(pull.read_pairs, context=context, keys=keys, lock=False))
        sessions.add(Problem("sessions", key, "") for key, pair in pairs.items() if pair.version and not pair.is_linked)
    for scope in context.old.shared:
        async for owners in shared_owners(database, context, scope):
            shared.add(await database.read(functools.partial(disagreeing, scope=scope, owners=owners)))
    if sessions.count:
        named = "; ".join(repr(tuple(row.key)) for row in sessions.rows[:_MOST_NAMED])
        found.append(
            blocker(
                "session-conflict",
                f"Sessions that both ADK's tables and the store have, under one id: {sessions.count:,}. {named}.",
                "Give them other ids in ADK's `sessions` and `events`, or delete them on one side.",
            )
        )
    if shared.count:
        named = "; ".join(map(str, shared.rows[:_MOST_NAMED]))
        found.append(
            blocker(
                "state-conflict",
                f"Keys of app or user state that have another value in ADK's tables: {shared.count:,}. {named}. "
                "The store's values would stay.",
                "Make the two sides agree. `session-store export` shows the store's values.",
            )
        )
    return found
