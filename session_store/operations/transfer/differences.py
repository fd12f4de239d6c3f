"""Compares a whole file with the store, and writes nothing."""

import contextlib
import functools
import itertools
import os
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import IO, Literal

import sqlalchemy as sa

from session_store.database.lookups import KeyScan
from session_store.database.transaction import Transaction
from session_store.events.codec import Codec
from session_store.events.documents import Document
from session_store.events.state import Scope
from session_store.operations.transfer import sources
from session_store.operations.transfer.comparing import differing_fields, differing_keys
from session_store.operations.transfer.exporting import stored_app_names
from session_store.operations.transfer.session_files import FileState
from session_store.service import ColumnSessionService, store_of, unprepared_store_of
from session_store.storage.owners import Owner, where
from session_store.storage.sessions import reading
from session_store.storage.sessions.state import STATE_TABLES
from session_store.storage.store import Store
from session_store.telemetry.progress import OnProgress, Progress

_OWNERS_AT_ONCE = 500
_NAMED = 5


@dataclass(frozen=True)
class FileDifference:
    """A session, or a user's or an app's state, that is not the same in a file and in the store.

    Attributes:
        kind: `"differs"`, `"only_in_file"` or `"only_in_store"`.
        detail: What differs, by the names of fields and keys. It has no values, and may be empty.
        app_name: The app.
        user_id: None for the app's state.
        session_id: None for a user's or the app's state.
    """

    kind: Literal["differs", "only_in_file", "only_in_store"]
    detail: str
    app_name: str
    user_id: str | None = None
    session_id: str | None = None


@dataclass
class FileComparison:
    """What `compare_sessions` found.

    Attributes:
        same_sessions: How many sessions have the same events and state on both sides.
        differences: All that is not the same. It is empty if the two agree.
        other_apps: The store's apps that the file does not have, which were not compared.
    """

    same_sessions: int = 0
    differences: list[FileDifference] = field(default_factory=list)
    other_apps: list[str] = field(default_factory=list)


async def compare_sessions(
    service: ColumnSessionService,
    source: str | os.PathLike[str] | IO[bytes],
    *,
    visible_rows_only: bool = False,
    progress: OnProgress | None = None,
) -> FileComparison:
    """Compares the events and the state in a file with those of the same apps in the store. It writes nothing.

    Args:
        service: The store.
        source: A path or a binary stream, with anything that `import_sessions` takes.
        visible_rows_only: Go on even if row-level security may hide rows from this role.
        progress: Called with the name of the current step, and how many sessions are done.

    Returns:
        What differs, and what only one side has.

    Raises:
        InvalidInputError: The file is faulty.
        StoreError: Row-level security may hide rows.
        UpgradeError: An upgrade or a rollback is unfinished.
    """
    result, step = FileComparison(), Progress(progress).begin("Comparing")
    in_file: set[Owner] = set()
    shared: dict[Owner, _Shared] = {}
    with sources.opened_file(source, unprepared_store_of(service).codec) as file:
        store = await store_of(service)
        await store.require_settled()
        if not visible_rows_only:
            await store.require_every_row()
        for item in file:
            if isinstance(item, FileState):
                shared.setdefault(item.owner, _Shared(item.scope)).add(item)
                continue
            in_file.add(tuple(item.key))
            with sources.spooled(item) as spooled:
                found = await store.read(functools.partial(_of_session, codec=store.codec, spooled=spooled))
            result.differences += [found] if found else []
            result.same_sessions += not found
            step.advance(1)
    for owner, state in shared.items():
        found = await store.read(functools.partial(_of_shared, codec=store.codec, owner=owner, state=state))
        result.differences += [found] if found else []
    in_file |= shared.keys()
    apps, stored_apps = {owner[0] for owner in in_file}, await store.read(stored_app_names)
    # An empty file has no app, and must not pass as the same as any store.
    async with contextlib.aclosing(_stored_owners(store, sorted(apps or stored_apps))) as owners:
        result.differences += [
            FileDifference("only_in_store", "", *each) async for each in owners if each not in in_file
        ]
    result.other_apps = sorted(stored_apps - apps) if apps else []
    return result


@dataclass
class _Shared:
    """Each session of a session file repeats the shared keys. As in an import, the latest value counts."""

    scope: Scope
    values: Document = field(default_factory=dict)
    times: dict[str, float] = field(default_factory=dict)

    def add(self, state: FileState) -> None:
        for (name, value), moment in zip(state.values.items(), state.times, strict=True):
            if moment >= self.times.get(name, moment):
                self.values[name], self.times[name] = value, moment


async def _stored_owners(store: Store, apps: list[str]) -> AsyncGenerator[Owner, None]:
    for app, (scope, state) in itertools.product(apps, STATE_TABLES.items()):
        columns = reading.SESSION_KEY if scope is Scope.SESSION else state.owner_columns
        scan = KeyScan(sa.select(*columns).where(columns[0] == app).distinct(), columns, store.database.dialect.name)
        async for page in store.database.pages(scan, _OWNERS_AT_ONCE):
            for row in page:
                yield tuple(row)


def _stored_state(tx: Transaction, codec: Codec, scope: Scope, owner: Owner) -> Document:
    return codec.decode_state(owner, tx.rows(STATE_TABLES[scope].select, where(owner)))


def _of_shared(tx: Transaction, codec: Codec, owner: Owner, state: _Shared) -> FileDifference | None:
    ours = _stored_state(tx, codec, state.scope, owner)
    if not (how := "; ".join(_of_keys(state.values, ours, state.scope.prefix))):
        return None
    return FileDifference(
        "differs" if ours and state.values else "only_in_store" if ours else "only_in_file", how, *owner
    )


def _of_session(tx: Transaction, codec: Codec, spooled: sources.SpooledSession) -> FileDifference | None:
    session = spooled.session
    if not tx.first(reading.THIS_HEAD, session.key.where):
        return FileDifference("only_in_file", "", *session.key)
    ours = _stored_state(tx, codec, Scope.SESSION, session.key)
    how = "; ".join([*_of_events(tx, codec, spooled), *_of_keys(session.state.values, ours)])
    return FileDifference("differs", how, *session.key) if how else None


def _of_events(tx: Transaction, codec: Codec, spooled: sources.SpooledSession) -> Iterator[str]:
    session, stored, differing = spooled.session, 0, 0
    for new, found in itertools.zip_longest(spooled.events(), reading.all_events(tx, codec, session.key)):
        stored += found is not None
        if new and found and (names := differing_fields(codec, found.row, new.row, session)):
            if not differing:
                yield f"event {stored} differs in {', '.join(sorted(names))}"
            differing += 1
    if differing > 1:
        yield f"{differing - 1:,} later events differ too"
    if stored != session.length:
        yield f"the file has {session.length:,} events and the store {stored:,}"


def _of_keys(in_file: Document, in_store: Document, prefix: str = "") -> Iterator[str]:
    differing = differing_keys(in_file, in_store)
    for names, sentence in (
        (differing & in_file.keys() & in_store.keys(), "the state differs in"),
        (differing - in_store.keys(), "only the file has"),
        (differing - in_file.keys(), "only the store has"),
    ):
        if names:
            more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
            yield f"{sentence} {', '.join(repr(prefix + name) for name in sorted(names)[:_NAMED])}{more}"
