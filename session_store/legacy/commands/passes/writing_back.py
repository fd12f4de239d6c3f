"""Writes what happened since the upgrade back to ADK's tables, and finds what 1.x cannot store or resume."""

import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.lookups import KeyScan
from session_store.database.transaction import Transaction
from session_store.events.codec import EventRow
from session_store.events.documents import Document
from session_store.events.hydrate import build_event
from session_store.events.interrupts import INPUT
from session_store.events.state import Scope
from session_store.legacy.adk_tables import decode, encode, fence
from session_store.legacy.adk_tables.statements import EventKey, event_key_of
from session_store.legacy.commands.facts.reports import MOST_NAMED, Findings
from session_store.legacy.commands.facts.survey import count
from session_store.legacy.commands.passes.batches import SESSIONS_AT_ONCE, our_sessions, shared_owners
from session_store.legacy.sync import ledger, pull, push, states
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.storage import tables
from session_store.storage.interrupts.history import OPEN
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.sessions.reading import EVENTS_AT_ONCE, all_events, events_by_id
from session_store.telemetry.progress import Progress


async def sessions_to_write_back(
    database: Database, context: UpgradeContext, progress: Progress | None = None
) -> AsyncIterator[SessionKey]:
    async for keys in our_sessions(database):
        pairs = await database.read(functools.partial(pull.read_pairs, context=context, keys=keys, lock=False))
        for key in (key for key in keys if push.is_ahead(pairs[key])):
            yield key
        if progress:
            progress.advance(len(keys))


async def write_back(database: Database, context: UpgradeContext, progress: Progress) -> int:
    """Returns the number of events written. The service may keep running meanwhile."""

    def push_some(tx: Transaction, key: SessionKey) -> int:
        with fence.passing(tx):
            return push.push_some(tx, context, key)

    def lacking(tx: Transaction, scope: Scope, owners: list[Owner], lock: bool = False) -> dict[Owner, Document]:
        old = states.read_shared(tx, context, scope, owners, lock=lock).states
        # Only the state keys that the service has set. `alice` and `Alice` may share an old row, and the value that
        # was merely copied for one must not overwrite the other's change.
        newer = states.written_since_copy(tx, context.codec, scope, owners)
        changes = {
            owner: states.missing_from(old.get(owner, {}), {k: v for k, v in ours.items() if (owner, k) in newer})
            for owner, ours in states.read_ours(tx, context.codec, scope, owners).items()
        }
        return {owner: values for owner, values in changes.items() if values}

    def push_shared(tx: Transaction, scope: Scope, owner: Owner) -> None:
        for changes in lacking(tx, scope, [owner], lock=True).values():
            with fence.passing(tx):
                states.write_shared(tx, context, scope, owner, changes)

    written = 0
    async for key in sessions_to_write_back(database, context, progress):
        pushed = EVENTS_AT_ONCE
        while pushed == EVENTS_AT_ONCE:
            pushed = await database.run(functools.partial(push_some, key=key), Mode.YIELDING)
            written += pushed
    for scope in context.old.shared:
        async for owners in shared_owners(database, context, scope):
            for owner in await database.read(functools.partial(lacking, scope=scope, owners=owners)):
                await database.run(functools.partial(push_shared, scope=scope, owner=owner), Mode.YIELDING)
    return written


async def mirror_again(database: Database, context: UpgradeContext) -> None:
    """Rewrites the mirrors that were made for another ADK release than the context's."""
    mirrors, events = tables.legacy_mirrors, context.old.events
    key = list(mirrors.primary_key)
    values: dict[str, Any] = {
        name: sa.bindparam(f"new_{name}") for name in ("timestamp", *context.layout.payload_columns)
    }
    update = events.update().where(matching(*context.old.event_owner, events.c.id)).values(**values)

    def rewrite(tx: Transaction, ids: Sequence[EventKey]) -> None:
        with fence.passing(tx):
            for id, (_, row) in events_by_id(tx, context.codec, ids).items():
                columns = context.mirror_of(row, context.adk_version)
                tx.execute(update, where(id) | {f"new_{name}": columns[name] for name in values})
                marked = dict(zip(mirrors.c.keys(), (*id, context.adk_version), strict=True))
                tx.upsert(mirrors, [marked], ("adk_version",))

    for release in [row.adk_version for row in await database.query(sa.select(mirrors.c.adk_version).distinct())]:
        if encode.parse_release(release) != encode.parse_release(context.adk_version):
            scan = KeyScan(sa.select(*key).where(mirrors.c.adk_version == release), key, context.layout.dialect.name)
            async for page in database.pages(scan, SESSIONS_AT_ONCE):
                await database.run(functools.partial(rewrite, ids=[event_key_of(row) for row in page]), Mode.YIELDING)


async def paused_workflows(database: Database) -> Findings:
    """The open interrupts inside workflows, which 1.x cannot resume."""
    c = tables.interrupts.c
    in_a_workflow = sa.and_(c.answered_seq == OPEN, sa.or_(c.kind == INPUT, c.node_path.like("%/%")))
    select = sa.select(c.app_name, c.user_id, c.session_id, c.node_path, c.id).where(in_a_workflow)
    rows = await database.query(select.order_by(c.timestamp).limit(MOST_NAMED))
    named = [Problem("sessions", tuple(SessionKey.of(row)), f"waits at {row.node_path} for {row.id!r}") for row in rows]
    return Findings(await count(database, tables.interrupts, in_a_workflow), named)


async def sessions_with_2x_data(database: Database, context: UpgradeContext) -> Findings:
    """The sessions with an event whose mirror would lack some of its fields after a rollback."""

    def loses_fields(row: EventRow) -> bool:
        mirror = decode.to_document(context.mirror_of(row, context.adk_version), row.timestamp)
        return build_event(mirror) != context.codec.to_event(row)

    return await _sessions_where(database, context, loses_fields)


async def sessions_of_a_later_release(database: Database, context: UpgradeContext) -> Findings:
    """The sessions with an event whose mirror would keep more fields if it were written for a later release."""
    return await _sessions_where(
        database, context, lambda row: encode.needs_later_release(context.codec.to_document(row), context.adk_version)
    )


async def _sessions_where(
    database: Database, context: UpgradeContext, loses_fields: Callable[[EventRow], bool]
) -> Findings:
    """Looks at the events that have a mirror, or would get one."""

    def search(tx: Transaction, keys: list[SessionKey]) -> list[Problem]:
        links, mirrors = ledger.read_links(tx, keys), ledger.mirrored_for(tx, keys)
        with_mirrors = {id[:3] for id in mirrors}
        found = []
        for key in keys:
            copied = links[key].seq if key in links else 0
            for seq, row in all_events(tx, context.codec, key, 0 if key in with_mirrors else copied):
                if (seq > copied or (*key, row.id) in mirrors) and loses_fields(row):
                    found.append(
                        Problem("sessions", key, f"event {seq} has fields that ADK {context.adk_version} lacks")
                    )
                    break
        return found

    findings = Findings()
    async for keys in our_sessions(database):
        findings.add(await database.read(functools.partial(search, keys=keys)))
    return findings
