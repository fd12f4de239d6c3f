"""The way back: writes what happened since the upgrade to ADK's tables, and says what 1.x cannot hold."""

import functools
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from session_store import codec, pauses, tables
from session_store.codec import Document, EventRow
from session_store.hydrate import build_event
from session_store.legacy import convert, fence, ledger, pull, push, reduce, states
from session_store.legacy.copying import SESSIONS_AT_ONCE
from session_store.legacy.ledger import Move, Problem
from session_store.legacy.old_tables import Owner
from session_store.legacy.reports import MOST_NAMED, Findings, Progress
from session_store.legacy.survey import count
from session_store.storage.database import Database, Mode
from session_store.storage.interrupts import OPEN
from session_store.storage.keys import KeyScan
from session_store.storage.reading import EVENTS_AT_ONCE, all_events, events_by_id
from session_store.storage.records import SessionKey
from session_store.storage.transaction import Row, Transaction, matching, where

_OUR_KEY = list(tables.sessions.primary_key)


def _our_sessions(move: Move) -> KeyScan:
    return KeyScan(sa.select(*_OUR_KEY), _OUR_KEY, move.layout.dialect)


async def write_back(database: Database, move: Move, progress: Progress) -> int:
    """Returns the number of events written. It may run beside the service."""

    def push_some(tx: Transaction, key: SessionKey) -> int:
        with fence.passing(tx):
            return push.push_some(tx, move, key)

    def lacking(tx: Transaction, scope: str, owners: list[Owner], lock: bool = False) -> dict[Owner, Document]:
        old, _, _ = states.read_shared(tx, move, scope, owners, lock=lock)
        # Only what the service set: where two users share an old row, one's copy must not undo the other's change.
        newer = states.written_since_copy(tx, scope, owners)
        return {
            owner: changes
            for owner, ours in states.read_ours(tx, scope, owners).items()
            if (changes := states.not_in(old.get(owner, {}), {k: v for k, v in ours.items() if (owner, k) in newer}))
        }

    def push_shared(tx: Transaction, scope: str, owner: Owner) -> None:
        for changes in lacking(tx, scope, [owner], lock=True).values():
            with fence.passing(tx):
                states.write_shared(tx, move, scope, owner, changes)

    written = 0
    async for page in database.pages(_our_sessions(move), SESSIONS_AT_ONCE):
        keys = [SessionKey(*row) for row in page]
        positions = await database.read(functools.partial(pull.read_positions, move=move, keys=keys, lock=False))
        for key in (key for key in keys if push.is_ahead(positions[key])):
            pushed = EVENTS_AT_ONCE
            while pushed == EVENTS_AT_ONCE:
                pushed = await database.run(functools.partial(push_some, key=key), Mode.YIELDING)
                written += pushed
        progress.advance(len(keys))
    for scope in move.old.shared:
        async for owners in states.shared_owners(database, move, scope):
            for owner in await database.read(functools.partial(lacking, scope=scope, owners=owners)):
                await database.run(functools.partial(push_shared, scope=scope, owner=owner), Mode.YIELDING)
    return written


async def mirror_again_for_older_release(database: Database, move: Move) -> None:
    """Rewrites the mirrors that were made for a newer release than the one that is named now."""
    mirrors, events = tables.legacy_mirrors, move.old.events
    key = list(mirrors.primary_key)
    values: dict[str, Any] = {name: sa.bindparam(f"new_{name}") for name in ("timestamp", *move.layout.payload_columns)}
    update = events.update().where(matching(*move.old.event_owner, events.c.id)).values(**values)

    def rewrite(tx: Transaction, ids: Sequence[Row]) -> None:
        with fence.passing(tx):
            for id, (_, row) in events_by_id(tx, ids).items():
                columns = reduce.event_columns(row, move.layout, move.adk_version, move.zone)
                tx.execute(update, where(id) | {f"new_{name}": columns[name] for name in values})
                marked = dict(zip(mirrors.c.keys(), (*id, move.adk_version), strict=True))
                tx.upsert(mirrors, [marked], ("adk_version",))

    for (version,) in await database.query(sa.select(mirrors.c.adk_version).distinct()):
        if reduce.parse_version(version) > reduce.parse_version(move.adk_version):
            scan = KeyScan(sa.select(*key).where(mirrors.c.adk_version == version), key, move.layout.dialect)
            async for page in database.pages(scan, SESSIONS_AT_ONCE):
                await database.run(functools.partial(rewrite, ids=page), Mode.YIELDING)


async def paused_workflows(database: Database) -> Findings:
    c = tables.interrupts.c
    in_a_workflow = sa.and_(c.answered_seq == OPEN, sa.or_(c.kind == pauses.INPUT, c.node_path.like("%/%")))
    select = sa.select(c.app_name, c.user_id, c.session_id, c.node_path, c.id).where(in_a_workflow)
    rows = await database.query(select.order_by(c.timestamp).limit(MOST_NAMED))
    named = [Problem("sessions", tuple(key), f"waits at {node} for {id!r}") for *key, node, id in rows]
    return Findings(await count(database, tables.interrupts, in_a_workflow), named)


async def only_ours(database: Database, move: Move) -> Findings:
    """The sessions that have an event which ADK's tables hold, or would hold, only in part."""

    def is_whole(row: EventRow, adk_version: str) -> bool:
        columns = reduce.event_columns(row, move.layout, adk_version, move.zone)
        mirror = convert.to_document(columns, row.timestamp)
        return build_event(mirror) == codec.row_to_event(row)

    def search(tx: Transaction, keys: list[SessionKey]) -> list[Problem]:
        links, mirrors = ledger.read_links(tx, keys), ledger.mirrored_for(tx, keys)
        with_mirrors = {id[:3] for id in mirrors}
        found = []
        for key in keys:
            copied = links[key].seq if key in links else 0
            for seq, row in all_events(tx, key, 0 if key in with_mirrors else copied):
                version = move.adk_version if seq > copied else mirrors.get((*key, row.id))
                if version and not is_whole(row, version):
                    found.append(Problem("sessions", key, f"event {seq} has fields that ADK {version} cannot hold"))
                    break
        return found

    findings = Findings()
    async for page in database.pages(_our_sessions(move), SESSIONS_AT_ONCE):
        findings.add(await database.read(functools.partial(search, keys=[SessionKey(*row) for row in page])))
    return findings
