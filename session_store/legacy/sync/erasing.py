"""Removes all that an app or a user has, from our tables and from ADK's."""

import functools

import sqlalchemy as sa

from session_store import tables
from session_store.jsontext import loads
from session_store.legacy.adk_tables.statements import Owner
from session_store.legacy.bridge import BridgedStore, delete_session
from session_store.legacy.steps.copy import old_sessions
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage import reading
from session_store.storage.keys import KeyScan
from session_store.storage.records import SessionKey
from session_store.storage.state import SCOPES
from session_store.storage.transaction import Transaction, matching, where

_SESSIONS_AT_ONCE = 20
_OUR_KEY = list(tables.sessions.primary_key)
_aside = tables.legacy_set_aside.c
_SET_ASIDE = sa.select(_aside.row_hash, _aside.row_key)
_FORGET_SET_ASIDE = tables.legacy_set_aside.delete().where(_aside.row_hash == sa.bindparam("item"))


async def all_apps(store: BridgedStore) -> list[str]:
    def read(tx: Transaction, context: UpgradeContext | None) -> list[str]:
        old = [context.old.sessions, context.old.shared["user"].table] if context else []
        return sorted(
            {app for table in (tables.sessions, tables.user_states, *old) for app in reading.app_names(tx, table)}
        )

    return await store.in_every_phase(read)


async def erase(store: BridgedStore, under: Owner) -> int:
    """`under` is an app, or an app and a user. Returns the number of sessions."""
    database, erased = store.database, 0

    def delete(tx: Transaction, context: UpgradeContext | None, keys: list[SessionKey]) -> None:
        for key in keys:
            delete_session(tx, context, key)

    ours = KeyScan(sa.select(*_OUR_KEY).where(matching(*_OUR_KEY[: len(under)])), _OUR_KEY, database.dialect.name)
    async for page in database.pages(ours, _SESSIONS_AT_ONCE, where(under)):
        await store.in_every_phase(functools.partial(delete, keys=[SessionKey(*row) for row in page]))
        erased += len(page)
    if context := await store.in_every_phase(lambda tx, context: context):
        async for found in old_sessions(database, context, under):
            keys = [key for key in found if key[: len(under)] == under]
            await store.in_every_phase(functools.partial(delete, keys=keys))
            erased += len(keys)
    await store.in_every_phase(functools.partial(_erase_the_rest, under=under))
    store.forget_cached(under)
    return erased


def _erase_the_rest(tx: Transaction, context: UpgradeContext | None, under: Owner) -> None:
    if context:
        _erase_the_old_rest(tx, context, under)
    for scope in SCOPES["app"], SCOPES["user"]:
        if len(scope.owner) >= len(under):
            tx.execute(scope.table.delete().where(matching(*scope.owner_columns[: len(under)])), where(under))
    theirs = [{"item": row_hash} for row_hash, key in tx.rows(_SET_ASIDE) if tuple(loads(key)[: len(under)]) == under]
    tx.execute_many(_FORGET_SET_ASIDE, theirs)


def _erase_the_old_rest(tx: Transaction, context: UpgradeContext, under: Owner) -> None:
    old, parameters = context.old, where(under)
    orphans = old.events.delete().where(
        matching(*old.event_owner[: len(under)]), ~sa.exists().where(old.event_is_of_session)
    )
    tx.execute(orphans, parameters)
    # Under a case-blind collation, another spelling may still have sessions. The row of state is then theirs.
    heir = old.scans[len(under)].page(tx, None, 1, parameters)
    for state in old.shared.values():
        owner = list(state.table.primary_key)[: len(under)]
        if len(owner) == len(under) and heir:
            respelled = {column.name: name for column, name in zip(owner, heir[0], strict=False)}
            tx.execute(state.table.update().where(matching(*owner)).values(**respelled), parameters)
        elif len(owner) == len(under):
            tx.execute(state.table.delete().where(matching(*owner)), parameters)
