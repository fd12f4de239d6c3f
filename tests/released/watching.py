"""Takes the place of the crash sweep's `watching.py`, which needs a journal. It sees only events and effects."""

import os

from session_store import ColumnSessionService
from session_store.testing.crashes.points import start_counting
from session_store.testing.crashes.trail import PointKind, StepId
from tests.servers import sql


class Watcher:
    def __init__(self, app, fatal, course):
        points, append = start_counting(fatal, lambda: StepId(0, "", "the run")), ColumnSessionService.append_event

        async def append_and_count(service, session, event):
            stored = await append(service, session, event)
            if not event.partial:
                points.reach(PointKind.AFTER_A_WRITE, f"after an event of {event.node_info.path or event.author}")
            return stored

        ColumnSessionService.append_event = append_and_count


async def end_leases(service, **key):
    await sql(os.environ["SWEPT_URL"], "UPDATE store_runs SET lease_until = 0 WHERE end_time IS NULL")
