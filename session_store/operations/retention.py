"""Removes old sessions, and all that one user has."""

import asyncio
import datetime
import functools
import time
from collections.abc import Sequence

import sqlalchemy as sa

from session_store import tables
from session_store.errors import InvalidInputError
from session_store.legacy import bridge, erasing
from session_store.legacy.ledger import Move
from session_store.operations import paging
from session_store.service import ColumnSessionService, store_of
from session_store.storage import reading
from session_store.storage.interrupts import OPEN
from session_store.storage.keys import ForKeys
from session_store.storage.records import Revision, SessionKey
from session_store.storage.transaction import Row, Transaction
from session_store.tracing import traced

_SESSIONS_AT_ONCE = 20
_OWNER = list(tables.interrupts.primary_key)[:3]
_WAITING = ForKeys(sa.select(*_OWNER).where(tables.interrupts.c.answered_seq == OPEN), *_OWNER)


@traced
async def prune(
    service: ColumnSessionService,
    *,
    older_than: datetime.timedelta,
    app_name: str | None = None,
    include_waiting: bool = False,
    dry_run: bool = False,
) -> dict[str, int]:
    """Deletes sessions whose last event is older than that. User and app state stay.

    Returns how many `sessions` and `events` went, or would go, and how many old sessions were spared because
    they are `waiting` on an interrupt or `became_active` meanwhile.
    """
    paging.check_ids(app_name=app_name)
    if older_than < datetime.timedelta():
        raise InvalidInputError("older_than must not be negative.")
    store, bounds = await store_of(service), {"lt": time.time() - older_than.total_seconds()}
    counts = {"sessions": 0, "events": 0, "waiting": 0, "became_active": 0}

    def candidates(tx: Transaction, app: str, after: Sequence[object] | None) -> tuple[Sequence[Row], list[Row]]:
        heads = paging.session_heads(tx, app, None, bounds, False, after, _SESSIONS_AT_ONCE)
        waiting = set() if include_waiting else set(map(tuple, _WAITING.rows(tx, [head[:3] for head in heads])))
        return heads, [head for head in heads if tuple(head[:3]) not in waiting]

    apps = (
        [app_name]
        if app_name is not None
        else await store.read_our_side(lambda tx: reading.app_names(tx, tables.sessions))
    )
    for app in apps:
        after = None
        while True:
            heads, idle = await store.read_our_side(functools.partial(candidates, app=app, after=after))
            if not heads:
                break
            after, started, deleted = paging.position_of(heads[-1]), time.monotonic(), idle
            if idle and not dry_run:
                deleted = await store.in_every_phase(functools.partial(_delete_unchanged, heads=idle))
                # As long again for live traffic, which on SQLite needs the same lock.
                await asyncio.sleep(time.monotonic() - started)
            counts["sessions"] += len(deleted)
            counts["events"] += sum(head[4] for head in deleted)
            counts["waiting"] += len(heads) - len(idle)
            counts["became_active"] += len(idle) - len(deleted)
    return counts


def _delete_unchanged(tx: Transaction, move: Move | None, heads: list[Row]) -> list[Row]:
    deleted = []
    for head in heads:
        key = SessionKey(*head[:3])
        if bridge.lock_revision(tx, move, key) == Revision(*head[3:5]):
            bridge.delete_session(tx, move, key)
            deleted.append(head)
    return deleted


@traced
async def erase_user(service: ColumnSessionService, *, user_id: str, app_name: str | None = None) -> int:
    """Deletes a user's sessions, events and user state, in ADK's old tables too. Returns the number of sessions."""
    paging.check_ids(app_name=app_name, user_id=user_id)
    store = await store_of(service)
    apps = [app_name] if app_name is not None else await erasing.all_apps(store)
    return sum([await erasing.erase(store, (app, user_id)) for app in apps])
