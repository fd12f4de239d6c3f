"""The end of an upgrade: verify beside the old application, fence, and verify only what has changed since."""

from session_store.database.base import Database
from session_store.legacy.adk_tables import fence
from session_store.legacy.steps import survey
from session_store.legacy.steps.batches import in_chunks
from session_store.legacy.steps.changes import Changed, Watch
from session_store.legacy.steps.copy import Copier
from session_store.legacy.steps.reports import Progress, Report
from session_store.legacy.steps.verify import Verifier
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage.owners import SessionKey

# Under heavy traffic, further rounds before the fence leave less to do behind it.
_MOST_ROUNDS = 3
_FEW_CHANGES = 200


class Finishing:
    def __init__(self, database: Database, context: UpgradeContext, copier: Copier, progress: Progress) -> None:
        self._database = database
        self._context = context
        self._copier = copier
        self._progress = progress
        self._watch = Watch(database, context, copier.crew.workers)
        # Buckets with a difference. Before the fence, that may be a write that has not been copied yet.
        self._suspects: set[int] = set()

    def _verifier(self) -> Verifier:
        return Verifier(self._database, self._context, settled=False, pace=self._copier.pace, crew=self._copier.crew)

    async def _changed(self) -> Changed:
        self._suspects |= await self._watch.look()
        return await self._watch.members(self._suspects, self._copier.sharing)

    async def before_the_fence(self) -> None:
        sessions = await survey.count(self._database, self._context.old.sessions)
        self._progress.begin("Verifying", sessions)
        await self._watch.look()
        verifier = self._verifier()
        await verifier.everything(self._progress)
        for _ in range(_MOST_ROUNDS):
            self._suspects = verifier.suspects
            if len(self._suspects) <= _FEW_CHANGES:
                return
            await self._copier.changed(await self._changed(), self._progress.begin("Copying what changed"))
            verifier = self._verifier()
            await verifier.changed(await self._changed(), self._progress.begin("Verifying what changed"))
        self._suspects = verifier.suspects

    async def behind_the_fence(self, report: Report, *, recopy: bool) -> None:
        """Puts the fence up, and leaves it up whatever it finds."""
        self._progress.begin("Fencing")
        await fence.put_up(self._database)
        self._copier.pace.lift_limit()  # The old application is waiting.
        self._progress.begin("Catching up")
        changed = await self._changed()
        await self._copier.changed(changed, self._progress)
        if self._copier.problems.count:
            return
        if recopy:
            report.notes += [f"Copied afresh: {key}." for key in await self._copy_afresh(changed.sessions)]
        verifier = self._verifier()
        await verifier.changed(changed, self._progress.begin("Verifying what changed"))
        await verifier.totals()
        report.differences = verifier.differences

    async def _copy_afresh(self, sessions: list[SessionKey]) -> list[SessionKey]:
        """Without the fence, every new write of 1.x would look like a difference."""
        verifier, copied = self._verifier(), []
        async for keys in in_chunks(sessions):
            found = await self._database.read(lambda tx, keys=keys: verifier.sessions(tx, keys))  # type: ignore[misc]
            differing = sorted({SessionKey(*problem.key[:3]) for problem in found})
            await self._copier.some(differing, afresh=True)
            copied += differing
        return copied
