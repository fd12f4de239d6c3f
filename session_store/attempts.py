"""Tells the service which run an append belongs to. ADK's own code makes the call, so it cannot be an argument."""

import asyncio
import contextvars
import dataclasses
import time
from typing import Any

from session_store.storage import runs
from session_store.storage.keys import SessionKey
from session_store.storage.runs import Lease
from session_store.storage.store import Store


@dataclasses.dataclass
class Attempt:
    """One go at a run, in one process."""

    store: Store
    lease: Lease
    task: "asyncio.Task[Any]"
    # The invocation that it finishes for an earlier attempt, if it does.
    recovers: str | None = None
    cancelled_on_purpose: bool = False
    lost: bool = False
    # The run has ended. Tasks that its nodes started then write as anybody else does.
    over: bool = False

    @property
    def may_write(self) -> bool:
        """Not while it is stopped for a shutdown: ADK would store "aborted", and then not resume the cut-off tool."""
        return not self.lost and (self.cancelled_on_purpose or not self.task.cancelling())

    async def confirm_lease(self) -> None:
        """Before ADK goes on to the next node. A process that was frozen must not start one that another has run."""
        may_have_lapsed = time.monotonic() - self.lease.renewed_at >= self.lease.seconds
        if may_have_lapsed and await runs.renew(self.store.database, self.lease) is None:
            self.lost = True
            raise runs.lost(self.lease.key)


current: contextvars.ContextVar[Attempt | None] = contextvars.ContextVar("session_store_attempt", default=None)


def attempt_on(store: Store, key: SessionKey) -> Attempt | None:
    attempt = current.get()
    return attempt if attempt and attempt.store is store and attempt.lease.key == key and not attempt.over else None
