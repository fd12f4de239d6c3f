"""Finds out which ADK release uses ADK's tables, so that mirrors are written in a form that it loads whole.

Both mistakes do harm. 1.x fails to load a session with a field of 2.x. And 2.x, given events without those fields,
runs a workflow's finished nodes again.
"""

import contextlib
from typing import NamedTuple

import sqlalchemy as sa

from session_store.adk.releases import RELEASE
from session_store.database.base import Database
from session_store.database.transaction import Transaction
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables import decode
from session_store.legacy.adk_tables.encode import AdkRelease, parse_release, release_with
from session_store.legacy.adk_tables.statements import event_key_of
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage import tables

_NEWEST_EVENTS = 200
FIRST_2X = (2, 0)
INSTALLED = ".".join(map(str, RELEASE))


class ReleaseVerdict(NamedTuple):
    # The release that the rows show, or the likely one if there is a doubt.
    release: str
    doubt: str | None = None

    def question(self) -> UpgradeError:
        return UpgradeError(
            f"{self.doubt} Nothing was changed. Name the oldest ADK release that will use ADK's tables, probably "
            f"--adk-version {self.release} (for Alembic, -x adk-version={self.release})."
        )


def _name(release: AdkRelease) -> str:
    return "{}.{}".format(*release)


def _writer_of(row: decode.OldRow) -> AdkRelease | None:
    """The oldest release that can have written the row. 2.x stores `node_info` with every event."""
    with contextlib.suppress(ValueError):
        of_event, of_actions = decode.field_evidence(row)
        if of_event or of_actions:
            return max(release_with(of_actions), FIRST_2X if "node_info" in of_event else (1, 0))
    return None


async def _newest_writers(database: Database, context: UpgradeContext, *, begun: bool) -> set[AdkRelease]:
    """Of the newest events, and of each app's newest: a quiet app may be on an older release than a busy one."""
    old, c = context.old, context.old.events.c
    mirrored = sa.exists().where(*(column == c[column.name] for column in tables.legacy_mirrors.primary_key))
    not_ours = [~mirrored] if begun else []
    events = sa.select(*old.event_owner, c.id).where(*not_ours).limit(_NEWEST_EVENTS)
    last = (
        sa.select(c.app_name, sa.func.max(c.timestamp).label("moment")).where(*not_ours).group_by(c.app_name).subquery()
    )
    of_each_app = events.join_from(
        old.events, last, sa.and_(last.c.app_name == c.app_name, last.c.moment == c.timestamp)
    )

    def read(tx: Transaction) -> set[AdkRelease]:
        found = [*tx.rows(events.order_by(c.timestamp.desc())), *tx.rows(of_each_app)]
        rows = old.sampled_rows(tx, list(set(map(event_key_of, found))))
        return {writer for _, row in rows if (writer := _writer_of(row))}

    return await database.read(read)


async def judge(database: Database, context: UpgradeContext, *, begun: bool) -> ReleaseVerdict:
    layout = context.layout
    oldest = parse_release(layout.oldest_reader)
    writers = {max(writer, oldest) for writer in await _newest_writers(database, context, begun=begun)}
    if not writers:
        # Later releases fail on tables that lack one of their columns.
        if layout.pickled and oldest < (1, 19) and not layout.has_event_data:
            return ReleaseVerdict(_name(oldest))
        return ReleaseVerdict(
            _name(oldest) if layout.pickled else INSTALLED, "ADK's tables have no event that shows who uses them."
        )
    if not layout.has_event_data:  # A pickle shows its writer's release, and these tables cannot hold a workflow.
        return ReleaseVerdict(_name(min(writers)))
    if min(writers) < FIRST_2X <= max(writers):
        return ReleaseVerdict(
            INSTALLED,
            f"Both ADK 1.x and 2.x wrote the newest events in ADK's tables. If 1.x ({_name(min(writers))} or later) "
            "still runs, it cannot load what is written for 2.x. If it does not, 2.x needs its own fields.",
        )
    # JSON has only the fields that were set, so each row shows no more than the least that its writer knew.
    return ReleaseVerdict(_name(max(writers)))
