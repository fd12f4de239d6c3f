"""State on both sides. ADK's tables hold one JSON document for each owner. It is copied, never replayed."""

import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

import sqlalchemy as sa

from session_store import tables
from session_store.codec import Document, check_id
from session_store.errors import UpgradeError
from session_store.jsontext import for_text_column, loads
from session_store.legacy import convert, ledger, times
from session_store.legacy.layouts import check_fit
from session_store.legacy.ledger import Move, Problem
from session_store.legacy.old_tables import Owner
from session_store.legacy.reduce import alike, tame
from session_store.storage.database import Database
from session_store.storage.keys import ForKeys, KeyScan
from session_store.storage.records import exact_name, hash_of, state_entry
from session_store.storage.state import SCOPES, first_ordinal
from session_store.storage.transaction import Transaction, where

OWNERS_AT_ONCE = 64
_WRITTEN_SINCE = {
    name: ForKeys(
        sa.select(scope.table.c.name, scope.table.c.exact_name, *scope.owner_columns).where(
            scope.table.c.update_time.is_not(None)
        ),
        *scope.owner_columns,
    )
    for name, scope in SCOPES.items()
}


def parse_old(table: str, owner: Owner, stored: Any) -> Document | Problem:
    try:
        for field, value in zip(("app_name", "user_id", "id"), owner, strict=False):
            check_id(field, value)
        return convert.to_state(stored)
    except ValueError as error:
        return Problem(table, tuple(owner), str(error))


def refuse_unreadable(tx: Transaction, problems: Sequence[Problem]) -> None:
    for problem in ledger.still_blocking(tx, problems):
        raise UpgradeError(
            f"A row of ADK's tables cannot be read: {problem}. "
            "Repair it, or run `session-store upgrade --live --set-aside URL` to go on without it."
        )


def old_or_empty(tx: Transaction, table: str, owner: Owner, stored: Any) -> Document:
    """For a row that is about to be overwritten. One that was set aside is saved first."""
    state = parse_old(table, owner, stored)
    if isinstance(state, Problem):
        refuse_unreadable(tx, [state])
        text = stored.decode(errors="backslashreplace") if isinstance(stored, bytes) else str(stored)
        ledger.set_aside(tx, [state], for_text_column(text))
        return {}
    return state


def read_ours(tx: Transaction, scope: str, owners: Sequence[Owner]) -> dict[Owner, Document]:
    states: dict[Owner, Document] = defaultdict(dict)
    for name, exact, value, *owner in SCOPES[scope].for_owners.rows(tx, owners):
        states[tuple(owner)][exact_name(name, exact)] = loads(value)
    return states


def written_since_copy(tx: Transaction, scope: str, owners: Sequence[Owner]) -> set[tuple[Owner, str]]:
    """The keys that the service has set, each by its exact name and by its mirror's."""
    rows = _WRITTEN_SINCE[scope].rows(tx, owners)
    return {(tuple(owner), each) for name, exact, *owner in rows for each in (name, exact_name(name, exact))}


def differing(ours: Document, old: Document) -> tuple[Document, list[str]]:
    """What to set and what to remove to make ours the old state. Where the old value is our mirror, ours stays."""
    changed = dict(old)
    removed = []
    for name, value in ours.items():
        old_name = name if name in old else for_text_column(name)
        if old_name in old and (alike(value, old[old_name]) or alike(tame(value), old[old_name])):
            changed.pop(old_name, None)
        elif name not in old:
            removed.append(name)
    return changed, removed


def not_in(old: Document, ours: Document) -> Document:
    """Those of our entries that the old state lacks, or has with another value."""
    changed, removed = differing(ours, old)
    return {name: value for name, value in ours.items() if name in changed or name in removed}


def reconciled(ours: Document, old: Document) -> Document:
    changed, removed = differing(ours, old)
    return {name: value for name, value in ours.items() if name not in removed} | changed


def copy_in(tx: Transaction, scope: str, old_states: dict[Owner, Document], ours: dict[Owner, Document]) -> None:
    rows, gone = [], []
    for owner, old in old_states.items():
        changed, removed = differing(ours.get(owner, {}), old)
        entries = [
            state_entry(name, value, place) for place, (name, value) in enumerate(old.items()) if name in changed
        ]
        rows += SCOPES[scope].rows(owner, entries, first_ordinal(scope, 0), None)
        gone += [where(owner) | {"item": hash_of(name)} for name in removed]
    SCOPES[scope].store(tx, rows)
    tx.execute_many(SCOPES[scope].delete_entry, gone)


async def shared_owners(database: Database, move: Move, scope: str) -> AsyncIterator[list[Owner]]:
    """Every app or user that either side knows. One may come more than once."""
    dialect = move.layout.dialect
    sources = [SCOPES[scope].owner_columns]
    if dialect == "mysql":
        # Users whose names differ only by case have sessions of their own, but one row of state.
        sources.append([tables.sessions.c[name] for name in SCOPES[scope].owner])
    ours = [KeyScan(sa.select(*columns).distinct(), columns, dialect) for columns in sources]
    for scan in (move.old.shared[scope].scan, *ours):
        async for page in database.pages(scan, OWNERS_AT_ONCE):
            yield [tuple(row) for row in page]


def read_shared(
    tx: Transaction, move: Move, scope: str, owners: Sequence[Owner], *, lock: bool
) -> tuple[dict[Owner, Document], list[Problem], list[tuple[Owner, Owner]]]:
    """Old states (empty where there is no row), unreadable rows, and owners that use another's row."""
    table = move.old.shared[scope]
    rows = table.read(tx, owners, lock=lock)
    states, problems, sharing = {}, [], []
    for owner in owners:
        spelling, stored = rows.get(owner, (owner, "{}"))
        state = parse_old(table.name, spelling, stored)
        if isinstance(state, Problem):
            problems.append(state)
        else:
            states[owner] = state
        if spelling != owner:
            sharing.append((owner, spelling))
    return states, problems, sharing


def to_old_text(move: Move, table: str, owner: Owner, state: Document) -> str:
    text = json.dumps(state)
    check_fit(move.layout, table, owner, {"state": text})
    return text


def ensure_shared_row(tx: Transaction, move: Move, scope: str, owner: Owner) -> None:
    """An old release refuses to append to a session whose app or user has no row."""
    old = move.old.shared[scope]
    if not old.read(tx, [owner]):
        key = dict(zip(SCOPES[scope].owner, owner, strict=True))
        check_fit(move.layout, old.name, owner, key)
        tx.upsert(old.table, [key | {"state": "{}", "update_time": _now(move, old.name)}], ())


def write_shared(tx: Transaction, move: Move, scope: str, owner: Owner, changes: Document) -> None:
    old = move.old.shared[scope]
    ensure_shared_row(tx, move, scope, owner)
    spelling, stored = old.read(tx, [owner], lock=True)[owner]
    state = old_or_empty(tx, old.name, spelling, stored) | tame(changes)
    text = to_old_text(move, old.name, owner, state)
    tx.execute(old.update, where(owner) | {"new_state": text, "new_time": _now(move, old.name)})


def _now(move: Move, table: str) -> Any:
    return times.for_column(time.time(), move.layout.columns[table]["update_time"], move.layout.dialect)
