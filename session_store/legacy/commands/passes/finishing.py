"""The end of an upgrade: verify while 1.x still writes, put up the fence, and verify only what has changed since."""

import functools

from session_store.events.state import Scope
from session_store.legacy.adk_tables import fence
from session_store.legacy.commands.facts import survey
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.passes.batches import OwnersByScope, in_chunks
from session_store.legacy.commands.passes.changes import ChangeDetector
from session_store.legacy.commands.passes.comparing import Verifier
from session_store.legacy.commands.passes.copying import Copier
from session_store.storage.owners import SessionKey
from session_store.telemetry.progress import Progress

# Under heavy traffic much changes during the verification. Catching up before the fence shortens the downtime.
_MOST_ROUNDS = 3
_FEW_CHANGES = 200


class Finisher:
    def __init__(self, copier: Copier, progress: Progress) -> None:
        self._database = copier.database
        self._copier = copier
        self._progress = progress
        self._changes = ChangeDetector(copier.database, copier.context, copier.batching.workers)
        # Before the fence, a difference may only be a write that is not copied yet. So its bucket is checked again.
        self._buckets_to_check: set[int] = set()

    def _verifier(self) -> Verifier:
        return Verifier(self._database, self._copier.context, self._copier.batching)

    async def _changed(self) -> OwnersByScope:
        self._buckets_to_check |= await self._changes.scan()
        return await self._changes.owners_in(self._buckets_to_check, self._copier.other_spellings)

    async def before_the_fence(self) -> None:
        self._progress.begin("Verifying", await survey.count(self._database, self._copier.context.old.sessions))
        await self._changes.scan()
        verifier = self._verifier()
        await verifier.everything(self._progress)
        for _ in range(_MOST_ROUNDS):
            self._buckets_to_check = verifier.differing_buckets
            if len(self._buckets_to_check) <= _FEW_CHANGES:
                return
            await self._copier.only(await self._changed(), self._progress.begin("Copying what changed"))
            verifier = self._verifier()
            await verifier.only(await self._changed(), self._progress.begin("Verifying what changed"))
        self._buckets_to_check = verifier.differing_buckets

    async def behind_the_fence(self, report: Report, *, recopy: bool) -> None:
        """Puts the fence up. The caller lifts it again if rows are unreadable or differ."""
        self._progress.begin("Fencing")
        await fence.put_up(self._database)
        self._copier.batching.pace.lift_limit()  # From now on nobody can write, so speed matters more than load.
        self._progress.begin("Catching up")
        changed = await self._changed()
        await self._copier.only(changed, self._progress)
        if self._copier.unreadable.count:
            return
        verifier = self._verifier()
        if recopy:  # Only now: without the fence, every new write of 1.x would look like a difference.
            async for keys in in_chunks(changed[Scope.SESSION]):
                found = await self._database.read(functools.partial(self._verifier().sessions, keys=keys))
                differing = sorted({SessionKey(*problem.key[:3]) for problem in found})
                await self._copier.replace_copies(differing)
                report.notes += [f"Copied afresh: {key}." for key in differing]
        await verifier.only(changed, self._progress.begin("Verifying what changed"))
        await verifier.totals()
        report.differences = verifier.differences
