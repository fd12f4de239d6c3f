"""Deletes sessions and shared state from our tables and from ADK's. Without a context there are only ours."""

from collections.abc import Sequence

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.events.jsontext import loads
from session_store.legacy.adk_tables.statements import as_session_key
from session_store.legacy.sync import ledger, pull
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage import session_runs, tables, writing
from session_store.storage.keys import Owner, SessionKey, matching, where
from session_store.storage.phases import Phase, require_settled
from session_store.storage.records import Revision, SessionHead

_aside = tables.legacy_set_aside.c
_SET_ASIDE = sa.select(_aside.row_hash, _aside.row_key)
_FORGET_SET_ASIDE = tables.legacy_set_aside.delete().where(_aside.row_hash == sa.bindparam("item"))


def delete_session(tx: Transaction, context: UpgradeContext | None, key: SessionKey) -> None:
    """Locks the old session, deletes our copy, then deletes the old rows.

    Deleting ours waits for a rollback that is writing this session back, so that the rows it adds are deleted too.
    """
    if context is None:
        writing.delete(tx, key)
        return
    context.old.read_sessions(tx, [key], lock=True)
    writing.delete(tx, key)
    ledger.forget(tx, key)
    found = context.old.read_sessions(tx, [key], lock=True)
    # A case-blind collation may find a row with another spelling of the key. That is another session, and stays.
    if key in found or not found:
        context.old.delete_events(tx, key)
        tx.execute(context.old.delete_session, key.where)


def delete_unchanged(
    tx: Transaction, context: UpgradeContext | None, heads: Sequence[SessionHead]
) -> list[SessionHead]:
    """Deletes the sessions that are still at the given revision and have no unfinished run, and returns them."""
    deleted = []
    for head in heads:
        if _lock_revision(tx, context, head.key) == head.revision and not session_runs.unfinished(tx, head):
            delete_session(tx, context, head.key)
            deleted.append(head)
    return deleted


def _lock_revision(tx: Transaction, context: UpgradeContext | None, key: SessionKey) -> Revision | None:
    """Locks the session on both sides. While the bridge is on, what 1.x has written counts too."""
    if context is None:
        head = writing.lock_head(tx, key)
        return head.revision if head else None
    if context.phase is Phase.LIVE:
        return pull.pull_session(tx, context, key).revision
    require_settled(context.phase)
    return pull.read_pairs(tx, context, [key], lock=True)[key].revision


def erase_the_rest(tx: Transaction, context: UpgradeContext | None, under: Owner) -> int:
    """Deletes what an app or a user has besides sessions: state, orphaned rows, and records of rows set aside.

    Sessions that 1.x has created since the others were deleted go too. Returns their number.
    """
    late_sessions = _erase_the_old_rest(tx, context, under) if context else 0
    writing.delete_the_rest(tx, under)
    theirs = [row for row in tx.rows(_SET_ASIDE) if tuple(loads(row.row_key)[: len(under)]) == under]
    tx.execute_many(_FORGET_SET_ASIDE, [{"item": row.row_hash} for row in theirs])
    return late_sessions


def _erase_the_old_rest(tx: Transaction, context: UpgradeContext, under: Owner) -> int:
    old, parameters = context.old, where(under)
    owners = {
        state.table: list(state.table.primary_key)[: len(under)]
        for state in old.shared.values()
        if len(state.owner_names) >= len(under)
    }
    # Wait for a 1.x write that has changed this state, so that the session it creates is seen below.
    for owner in owners.values():
        tx.rows(sa.select(*owner).where(matching(*owner)).with_for_update(), parameters)
    left = sa.select(*as_session_key(old.session_key)).where(matching(*old.session_key[: len(under)]))
    keys = [SessionKey.of(row) for row in tx.rows(left, parameters)]
    late = [key for key in keys if key[: len(under)] == under]
    for key in late:
        delete_session(tx, context, key)
    is_orphan = ~sa.exists().where(old.event_is_of_session)
    tx.execute(old.events.delete().where(matching(*old.event_owner[: len(under)]), is_orphan), parameters)
    # Under a case-blind collation, another spelling may still have sessions. It then inherits the row of state.
    heir = next((key for key in keys if key[: len(under)] != under), None)
    for table, owner in owners.items():
        if heir:
            respelled = {column.name: getattr(heir, column.name) for column in owner}
            tx.execute(table.update().where(matching(*owner)).values(**respelled), parameters)
        else:
            tx.execute(table.delete().where(matching(*owner)), parameters)
    return len(late)
