"""Deletes sessions and shared state from our tables and from ADK's."""

from collections.abc import Sequence

import sqlalchemy as sa

from session_store.database.transaction import Transaction
from session_store.events.jsontext import loads
from session_store.events.state import Scope
from session_store.legacy.adk_tables.statements import as_session_key
from session_store.legacy.sync import ledger, pull
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage import tables
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.phases import Phase, require_settled
from session_store.storage.sessions import owned_rows
from session_store.storage.sessions.deleting import Eraser, delete_session
from session_store.storage.sessions.records import SessionVersion

_aside = tables.legacy_set_aside.c
_SET_ASIDE = sa.select(_aside.row_hash, _aside.row_key)
_FORGET_SET_ASIDE = tables.legacy_set_aside.delete().where(_aside.row_hash == sa.bindparam("item"))


class EraserAfterAnUpgrade(Eraser):
    """For a database in which an upgrade has begun. `context` is None once ADK's tables are gone."""

    def __init__(self, tx: Transaction, context: UpgradeContext | None) -> None:
        super().__init__(tx)
        self.context = context

    def delete(self, keys: Sequence[SessionKey]) -> None:
        if self.context is None:
            return super().delete(keys)
        for key in keys:
            _delete_on_both_sides(self.tx, self.context, key)

    def lock_version(self, key: SessionKey) -> SessionVersion | None:
        """Locks the session on both sides. While the bridge is on, what 1.x has written counts too."""
        if self.context is None:
            return super().lock_version(key)
        if self.context.phase is Phase.LIVE:
            return pull.pull_session(self.tx, self.context, key).version
        require_settled(self.context.phase)
        return pull.read_pairs(self.tx, self.context, [key], lock=True)[key].version

    def delete_the_rest(self, under: Owner) -> int:
        """Also deletes orphaned old rows, the records of rows set aside, and sessions that 1.x has just created."""
        late_sessions = _erase_the_old_rest(self.tx, self.context, under) if self.context else 0
        theirs = [row for row in self.tx.rows(_SET_ASIDE) if tuple(loads(row.row_key)[: len(under)]) == under]
        self.tx.execute_many(_FORGET_SET_ASIDE, [{"item": row.row_hash} for row in theirs])
        return late_sessions + super().delete_the_rest(under)

    def tables_with_sessions(self) -> list[sa.Table]:
        return [*super().tables_with_sessions(), *(tables.OF_A_COPY if self.context else ())]

    def tables_with_users(self) -> list[sa.Table]:
        old = [self.context.old.sessions, self.context.old.shared[Scope.USER].table] if self.context else []
        return [*super().tables_with_users(), *old]

    def all_tables(self) -> list[sa.Table]:
        old = [self.context.old.events, self.context.old.shared[Scope.APP].table] if self.context else []
        return [*super().all_tables(), *old]

    def tables_with_rows(self, under: Owner) -> list[str]:
        old = _old_tables_with_rows(self.tx, self.context, under) if self.context else []
        return [*super().tables_with_rows(under), *old]


def _old_tables_with_rows(tx: Transaction, context: UpgradeContext, under: Owner) -> list[str]:
    old, found = context.old, []
    for table in old.sessions, old.events, *(state.table for state in old.shared.values()):
        owner = owned_rows.key_columns(table)[: len(under)]
        select = sa.select(*owner).where(matching(*owner))
        if table is old.events:  # The others belong to a session that was just looked at.
            select = select.where(~sa.exists().where(old.event_is_of_session)).distinct()
        # A case-insensitive collation also finds other spellings, which belong to somebody else.
        if len(owner) == len(under) and under in map(tuple, tx.rows(select, where(under))):
            found.append(table.name)
    return found


def _delete_on_both_sides(tx: Transaction, context: UpgradeContext, key: SessionKey) -> None:
    """Locks the old session, deletes our copy, then deletes the old rows.

    Deleting ours waits for a rollback that is writing this session back, so that the rows it adds are deleted too.
    """
    context.old.read_sessions(tx, [key], lock=True)
    delete_session(tx, key)
    ledger.forget(tx, key)
    found = context.old.read_sessions(tx, [key], lock=True)
    # A case-insensitive collation may find a row with another spelling of the key. That is another session, and stays.
    if key in found or not found:
        context.old.delete_events(tx, key)
        tx.execute(context.old.delete_session, key.where)


def _erase_the_old_rest(tx: Transaction, context: UpgradeContext, under: Owner) -> int:
    old, parameters = context.old, where(under)
    owners = {
        state.table: list(state.table.primary_key)[: len(under)]
        for state in old.shared.values()
        if len(state.owner_names) >= len(under)
    }
    # 1.x may be creating a session along with this state. The lock waits for that, so the session is seen below.
    for owner in owners.values():
        tx.rows(sa.select(*owner).where(matching(*owner)).with_for_update(), parameters)
    left = sa.select(*as_session_key(old.session_key)).where(matching(*old.session_key[: len(under)]))
    keys = [SessionKey.of(row) for row in tx.rows(left, parameters)]
    late = [key for key in keys if key[: len(under)] == under]
    for key in late:
        _delete_on_both_sides(tx, context, key)
    is_orphan = ~sa.exists().where(old.event_is_of_session)
    tx.execute(old.events.delete().where(matching(*old.event_owner[: len(under)]), is_orphan), parameters)
    # If `alice` is erased and `Alice` shares her row of state, the row is renamed to `Alice` and not deleted.
    heir = next((key for key in keys if key[: len(under)] != under), None)
    for table, owner in owners.items():
        if heir:
            respelled = {column.name: getattr(heir, column.name) for column in owner}
            tx.execute(table.update().where(matching(*owner)).values(**respelled), parameters)
        else:
            tx.execute(table.delete().where(matching(*owner)), parameters)
    return len(late)
