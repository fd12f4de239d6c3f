"""The way back: writes what happened since the upgrade to ADK's tables, and says what 1.x cannot hold."""

import functools
from collections.abc import Sequence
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
from session_store.legacy.steps.batches import (
    SESSIONS_AT_ONCE,
    our_sessions,
    shared_owners,
)
from session_store.legacy.steps.reports import MOST_NAMED, Findings, Progress
from session_store.legacy.steps.survey import count
from session_store.legacy.sync import ledger, pull, push, states
from session_store.legacy.sync.ledger import Problem, UpgradeContext
from session_store.storage import tables
from session_store.storage.interrupts.history import OPEN
from session_store.storage.owners import Owner, SessionKey, matching, where
from session_store.storage.sessions.reading import EVENTS_AT_ONCE, all_events, events_by_id


async def write_back(database: Database, context: UpgradeContext, progress: Progress) -> int:
    """Returns the number of events written. The service may keep running meanwhile."""

    def push_some(tx: Transaction, key: SessionKey) -> int:
        with fence.passing(tx):
            return push.push_some(tx, context, key)

    def lacking(tx: Transaction, scope: Scope, owners: list[Owner], lock: bool = False) -> dict[Owner, Document]:
        old = states.read_shared(tx, context, scope, owners, lock=lock).states
        # Only keys that the service set. Two users may share an old row, and one's stale copy must not undo a change.
        newer = states.written_since_copy(tx, context.codec, scope, owners)
        return {
            owner: changes
            for owner, ours in states.read_ours(tx, context.codec, scope, owners).items()
            if (
                changes := states.missing_from(
                    old.get(owner, {}), {k: v for k, v in ours.items() if (owner, k) in newer}
                )
            )
        }

    def push_shared(tx: Transaction, scope: Scope, owner: Owner) -> None:
        for changes in lacking(tx, scope, [owner], lock=True).values():
            with fence.passing(tx):
                states.write_shared(tx, context, scope, owner, changes)

    written = 0
    async for keys in our_sessions(database):
        pairs = await database.read(functools.partial(pull.read_pairs, context=context, keys=keys, lock=False))
        for key in (key for key in keys if push.is_ahead(pairs[key])):
            pushed = EVENTS_AT_ONCE
            while pushed == EVENTS_AT_ONCE:
                pushed = await database.run(functools.partial(push_some, key=key), Mode.YIELDING)
                written += pushed
        progress.advance(len(keys))
    for scope in context.old.shared:
        async for owners in shared_owners(database, context, scope):
            for owner in await database.read(functools.partial(lacking, scope=scope, owners=owners)):
                await database.run(functools.partial(push_shared, scope=scope, owner=owner), Mode.YIELDING)
    return written


async def mirror_again_for_older_release(database: Database, context: UpgradeContext) -> None:
    """Rewrites the mirrors that were made for a newer release than the one that is named now."""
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

    for version in [row.adk_version for row in await database.query(sa.select(mirrors.c.adk_version).distinct())]:
        if encode.parse_version(version) > encode.parse_version(context.adk_version):
            scan = KeyScan(sa.select(*key).where(mirrors.c.adk_version == version), key, context.layout.dialect.name)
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
    """The sessions that have an event which ADK's tables hold, or would hold, only in part."""

    def is_whole(row: EventRow, adk_version: str) -> bool:
        columns = context.mirror_of(row, adk_version)
        mirror = decode.to_document(columns, row.timestamp)
        return build_event(mirror) == context.codec.to_event(row)

    def search(tx: Transaction, keys: list[SessionKey]) -> list[Problem]:
        links, mirrors = ledger.read_links(tx, keys), ledger.mirrored_for(tx, keys)
        with_mirrors = {id[:3] for id in mirrors}
        found = []
        for key in keys:
            copied = links[key].seq if key in links else 0
            for seq, row in all_events(tx, context.codec, key, 0 if key in with_mirrors else copied):
                version = context.adk_version if seq > copied else mirrors.get((*key, row.id))
                if version and not is_whole(row, version):
                    found.append(Problem("sessions", key, f"event {seq} has fields that ADK {version} cannot hold"))
                    break
        return found

    findings = Findings()
    async for keys in our_sessions(database):
        findings.add(await database.read(functools.partial(search, keys=keys)))
    return findings
