"""Compares and copies state. ADK holds one JSON document for each owner, and we one row for each key.

State is copied as it stands, never rebuilt from the events' deltas.
"""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.lookups import ForKeys
from session_store.database.transaction import Transaction
from session_store.errors import UpgradeError
from session_store.events.codec import Codec
from session_store.events.documents import Document
from session_store.events.ids import check_id, hash_of
from session_store.events.jsontext import for_text_column
from session_store.events.state import Scope
from session_store.legacy.adk_tables import decode, times
from session_store.legacy.adk_tables.encode import alike, storable
from session_store.legacy.adk_tables.layouts import check_fit
from session_store.legacy.sync import ledger
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.storage.owners import Owner, where
from session_store.storage.sessions.state import STATE_TABLES, first_ordinal

_WRITTEN_SINCE = {
    scope: ForKeys(
        sa.select(ours.table.c.name, ours.table.c.exact_name, *ours.owner_columns).where(
            ours.table.c.update_time.is_not(None)
        ),
        *ours.owner_columns,
    )
    for scope, ours in STATE_TABLES.items()
}


def parse_old(table: str, owner: Owner, stored: Any) -> Document | Problem:
    try:
        for field, value in zip(("app_name", "user_id", "id"), owner, strict=False):
            check_id(field, value)
        return decode.to_state(stored)
    except ValueError as error:
        return Problem(table, tuple(owner), str(error))


def refuse_unreadable(tx: Transaction, problems: Sequence[Problem]) -> None:
    for problem in ledger.still_blocking(tx, problems):
        raise UpgradeError(
            f"A row of ADK's tables cannot be read: {problem}. "
            "Repair it, or run `session-store upgrade --live --set-aside URL` to go on without it."
        )


def old_or_empty(tx: Transaction, table: str, owner: Owner, stored: Any) -> Document:
    """The state of a row that is about to be overwritten. If it is unreadable and set aside, its text is saved."""
    state = parse_old(table, owner, stored)
    if isinstance(state, Problem):
        refuse_unreadable(tx, [state])
        text = stored.decode(errors="backslashreplace") if isinstance(stored, bytes) else str(stored)
        ledger.set_aside(tx, [state], for_text_column(text))
        return {}
    return state


def read_ours(tx: Transaction, codec: Codec, scope: Scope, owners: Sequence[Owner]) -> dict[Owner, Document]:
    """An owner without state gives an empty one."""
    table = STATE_TABLES[scope]
    by_owner = table.by_owner(table.for_owners.rows(tx, owners))
    return defaultdict(dict, {owner: codec.decode_state(owner, rows) for owner, rows in by_owner.items()})


def written_since_copy(tx: Transaction, codec: Codec, scope: Scope, owners: Sequence[Owner]) -> set[tuple[Owner, str]]:
    """The keys that the service has set since the copy, each under its exact name and its name in ADK's tables."""
    by_owner = STATE_TABLES[scope].by_owner(_WRITTEN_SINCE[scope].rows(tx, owners))
    exact = {(owner, codec.state_name(row)) for owner, rows in by_owner.items() for row in rows}
    return exact | {(owner, for_text_column(name)) for owner, name in exact}


def differing(ours: Document, old: Document) -> tuple[Document, list[str]]:
    """The entries to set and the names to remove, to make our state equal the old one.

    An old value that is only the mirror of ours is no difference, so ours keeps what the mirror could not hold.
    """
    changed = dict(old)
    removed = []
    for name, value in ours.items():
        old_name = name if name in old else for_text_column(name)
        if old_name in old and (alike(value, old[old_name]) or alike(storable(value), old[old_name])):
            changed.pop(old_name, None)
        elif name not in old:
            removed.append(name)
    return changed, removed


def missing_from(old: Document, ours: Document) -> Document:
    """Those of our entries that the old state lacks, or has with another value."""
    changed, removed = differing(ours, old)
    return {name: value for name, value in ours.items() if name in changed or name in removed}


def reconciled(ours: Document, old: Document) -> Document:
    """Our state with the old one's changes applied."""
    changed, removed = differing(ours, old)
    return {name: value for name, value in ours.items() if name not in removed} | changed


def copy_in(
    tx: Transaction, codec: Codec, scope: Scope, old_states: dict[Owner, Document], ours: dict[Owner, Document]
) -> None:
    rows, gone = [], []
    for owner, old in old_states.items():
        changed, removed = differing(ours.get(owner, {}), old)
        entries = [
            codec.encode_entry(name, value, place) for place, (name, value) in enumerate(old.items()) if name in changed
        ]
        rows += STATE_TABLES[scope].rows(owner, entries, first_ordinal(scope, 0), None)
        gone += [where(owner) | {"item": hash_of(name)} for name in removed]
    STATE_TABLES[scope].store(tx, codec, rows)
    tx.execute_many(STATE_TABLES[scope].delete_entry, gone)


class SharedStates(NamedTuple):
    """App or user states from ADK's tables."""

    # Empty for an owner without a row, and left out for one whose row is unreadable.
    states: dict[Owner, Document]
    unreadable: list[Problem]
    # Each owner that a case-blind collation gave the row of another spelling, with that spelling.
    sharing: dict[Owner, Owner]


def read_shared(
    tx: Transaction, context: UpgradeContext, scope: Scope, owners: Sequence[Owner], *, lock: bool
) -> SharedStates:
    table = context.old.shared[scope]
    rows = table.read(tx, owners, lock=lock)
    found = SharedStates({}, [], {})
    for owner in owners:
        spelling, stored = rows.get(owner, (owner, "{}"))
        state = parse_old(table.name, spelling, stored)
        if isinstance(state, Problem):
            found.unreadable.append(state)
        else:
            found.states[owner] = state
        if spelling != owner:
            found.sharing[owner] = spelling
    return found


def to_old_text(context: UpgradeContext, table: str, owner: Owner, state: Document) -> str:
    text = json.dumps(state)
    check_fit(context.layout, table, owner, {"state": text})
    return text


def ensure_shared_row(tx: Transaction, context: UpgradeContext, scope: Scope, owner: Owner) -> None:
    """An old release refuses to append to a session whose app or user has no row."""
    old = context.old.shared[scope]
    if not old.read(tx, [owner]):
        key = dict(zip(old.owner_names, owner, strict=True))
        check_fit(context.layout, old.name, owner, key)
        tx.upsert(old.table, [key | {"state": "{}", "update_time": _now(context, old.name)}], ())


def write_shared(tx: Transaction, context: UpgradeContext, scope: Scope, owner: Owner, changes: Document) -> None:
    old = context.old.shared[scope]
    ensure_shared_row(tx, context, scope, owner)
    spelling, stored = old.read(tx, [owner], lock=True)[owner]
    state = old_or_empty(tx, old.name, spelling, stored) | storable(changes)
    text = to_old_text(context, old.name, owner, state)
    tx.execute(old.update, where(owner) | {"new_state": text, "new_time": _now(context, old.name)})


def _now(context: UpgradeContext, table: str) -> Any:
    return times.for_column(time.time(), context.layout.columns[table]["update_time"], context.layout.dialect)
