"""The service's operations while the bridge is on, each in one transaction.

A write first pulls what 1.x wrote to the session, and goes to both sides. Locks are always taken in one order:
the old session, our session, the app's state, the user's state.
"""

import copy
from collections.abc import Sequence

from session_store.database.transaction import Transaction
from session_store.events.codec import Codec, NewEvent
from session_store.events.documents import Document
from session_store.events.state import Scope, StateChanges, split_state
from session_store.legacy.adk_tables import fence
from session_store.legacy.adk_tables.statements import OldSession
from session_store.legacy.sync import current, pull, push, states
from session_store.legacy.sync.ledger import SessionLink, UpgradeContext
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.runs.run_rows import Lease
from session_store.storage.sessions import appending, loading, reading, writing
from session_store.storage.sessions.loading import Selection
from session_store.storage.sessions.records import Appended, SessionVersion, StoredSession, Unmarked


def create(
    tx: Transaction, context: UpgradeContext, key: SessionKey, first: SessionVersion, now: float, state: StateChanges
) -> StoredSession:
    version = pull.pull_session(tx, context, key).version
    if version is None:
        changes = _values(context.codec, [state])
        with fence.passing(tx):
            push.create_old_session(tx, context, key, now, changes.get(Scope.SESSION, {}))
            _write_shared(tx, context, key, changes)
        writing.create(tx, context.codec, key, first, now, state)
    elif version.origin != first.origin:
        raise writing.already_exists(key)
    created = load(tx, context, key, Selection())
    assert created is not None
    return created


def load(tx: Transaction, context: UpgradeContext, key: SessionKey, selection: Selection) -> StoredSession | None:
    """The caller has brought our copy up to date."""
    session = loading.load(tx, context.codec, key, selection)
    return _with_old_shared_state(tx, context, [session])[0] if session else None


def list_sessions(tx: Transaction, context: UpgradeContext, app_name: str, user_id: str | None) -> list[StoredSession]:
    """The caller has pulled these sessions: there may be too many for one transaction."""
    return _with_old_shared_state(tx, context, reading.list_sessions(tx, context.codec, app_name, user_id))


def user_state(tx: Transaction, context: UpgradeContext, app_name: str, user_id: str) -> Document:
    owner = (app_name, user_id)
    old = _old_shared(tx, context, Scope.USER, [owner])[owner]
    return states.reconciled(reading.user_state(tx, context.codec, app_name, user_id), old)


def append(
    tx: Transaction,
    context: UpgradeContext,
    key: SessionKey,
    seen: SessionVersion | Unmarked,
    events: Sequence[NewEvent],
    quiet_period: float | None,
    lease: Lease | None,
) -> Appended:
    old, link = _lock_and_pull(tx, context, key)
    # Lock ADK's rows of app and user state before the append locks ours.
    for scope, table in context.old.shared.items():
        if any(scope in event.state for event in events):
            table.read(tx, [table.owner_of_session(key)], lock=True)
    appended = appending.append(tx, context.codec, key, seen, events, quiet_period, lease)
    if (new := [events[place] for place in appended.written]) and old and link:
        changes = _values(context.codec, [event.state for event in new])
        rows = list(enumerate((event.row for event in new), start=appended.version.seq - len(new) + 1))
        with fence.passing(tx):
            push.mirror(tx, context, key, old, link, rows, changes.get(Scope.SESSION, {}))
            _write_shared(tx, context, key, changes)
    return appended


def _values(codec: Codec, changes: Sequence[StateChanges]) -> dict[Scope, Document]:
    """The changes as plain data, with later ones over earlier ones."""
    values: dict[Scope, Document] = {}
    for delta in changes:
        for scope, entries in delta.items():
            values.setdefault(scope, {}).update(codec.decode_entries(entries))
    return values


def _write_shared(tx: Transaction, context: UpgradeContext, key: SessionKey, changes: dict[Scope, Document]) -> None:
    for scope, table in context.old.shared.items():
        if scope in changes:
            states.write_shared(tx, context, scope, table.owner_of_session(key), changes[scope])


def _lock_and_pull(
    tx: Transaction, context: UpgradeContext, key: SessionKey
) -> tuple[OldSession | None, SessionLink | None]:
    """Locks the old session, and pulls it only if a count of its events shows that 1.x has written.

    The count is a second statement, because one that waited for the lock would miss the events of the lock's holder.
    """
    old = context.old.read_sessions(tx, [key], lock=True).get(key)
    if old and (link := current.link_if_same_events(tx, context, key, old)):
        return old, link
    pulled = pull.pull_session(tx, context, key)
    return pulled.old, pulled.link


def _old_shared(
    tx: Transaction, context: UpgradeContext, scope: Scope, owners: Sequence[Owner]
) -> dict[Owner, Document]:
    found = states.read_shared(tx, context, scope, owners, lock=False)
    states.refuse_unreadable(tx, found.unreadable)
    return {owner: found.states.get(owner, {}) for owner in owners}


def _with_old_shared_state(
    tx: Transaction, context: UpgradeContext, sessions: Sequence[StoredSession]
) -> list[StoredSession]:
    """Merges in ADK's app and user state. Copying it to our tables would make a read lock rows that others share."""
    old: dict[Owner, Document] = {}
    for scope, table in context.old.shared.items():
        old |= _old_shared(tx, context, scope, list({table.owner_of_session(session.key) for session in sessions}))
    merged = []
    for session in sessions:
        ours = split_state(session.state)
        state = ours.get(Scope.SESSION, {})
        for scope, table in context.old.shared.items():
            values = states.reconciled(ours.get(scope, {}), copy.deepcopy(old[table.owner_of_session(session.key)]))
            state |= {scope.prefix + name: value for name, value in values.items()}
        merged.append(session._replace(state=state))
    return merged
