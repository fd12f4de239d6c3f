"""Imports an export or a session file. The whole file is checked first, so a bad one changes nothing.

Then shared state is stored, and after it each session in one transaction. So a client never finds a part of one.
"""

import functools
import logging
import math
import os
from collections import Counter
from typing import IO, Any

from session_store.database.transaction import Transaction
from session_store.errors import DatabaseError, InvalidInputError
from session_store.events.codec import Codec
from session_store.events.ids import hash_of
from session_store.events.jsontext import canonical, loads
from session_store.events.state import Scope
from session_store.operations.transfer import run_records, sources
from session_store.operations.transfer.comparing import SessionDiffers, require_agreement
from session_store.operations.transfer.session_files import FileSession, FileState, SessionFile
from session_store.operations.transfer.spool import Spool
from session_store.service import ColumnSessionService, store_of, unprepared_store_of
from session_store.storage import tables
from session_store.storage.interrupts.index import Histories
from session_store.storage.owners import where
from session_store.storage.runs import run_rows
from session_store.storage.sessions import checksums, reading, writing
from session_store.storage.sessions.records import SessionVersion
from session_store.storage.sessions.state import STATE_TABLES, first_ordinal
from session_store.storage.store import Store
from session_store.telemetry.progress import OnProgress, Progress
from session_store.telemetry.tracing import traced

logger = logging.getLogger("session_store")
_SESSIONS_NAMED = 10
_FIELDS_NAMED = 50
_IF_IT_DIFFERS = "Take such a session out of the file, or add --replace (replace=True) to overwrite the stored one"
_LOCKED_ENTRIES = {
    scope: state.entries.add_columns(state.table.c.name_hash, state.table.c.update_time)
    .where(state.owned)
    .order_by(state.table.c.name_hash)
    .with_for_update()
    for scope, state in STATE_TABLES.items()
}


@traced("import_sessions")
async def import_sessions(
    service: ColumnSessionService,
    source: str | os.PathLike[str] | IO[bytes],
    *,
    replace: bool = False,
    progress: OnProgress | None = None,
) -> dict[str, int]:
    """Stores an export, or a session file of any SDK. Each session appears at once, with its state.

    A session that is stored already is brought up to date, so this can be repeated. What is newer in the store stays.
    A warning in the log names the fields that were not kept.

    Args:
        service: The store.
        source: A path or a binary stream.
        replace: If a stored session differs from the file's, delete it and store the file's.
        progress: Called with the name of the current step, how many sessions are done, and their total.

    Returns:
        How many `sessions` and `events` were new.

    Raises:
        InvalidInputError: The file is faulty, or a stored session differs from the file's. Nothing was imported,
            unless the message says how far it came.
        UpgradeError: An upgrade or a rollback is unfinished.
    """
    counts: Counter[str] = Counter()
    with sources.opened_file(source, unprepared_store_of(service).codec) as file, Spool[FileState]() as shared:
        store = await store_of(service)
        await store.require_settled()
        step = Progress(progress)
        total = await _check(store, file, shared, replace, step.begin("Checking"))
        step.begin("Importing", total)
        for state in shared:
            counts["keys_kept"] += await store.write(functools.partial(_store_shared, codec=store.codec, state=state))
        for done, session in enumerate(item for item in file if isinstance(item, FileSession)):
            try:
                counts.update(await _import_session(store, session, replace))
            except (InvalidInputError, DatabaseError) as error:
                stopped = f"The import stopped at the {session.key}, after {done:,} of {total:,} sessions."
                raise type(error)(f"{stopped} {error} Then run it again.") from error
            step.advance(1)
    _name_fields("The store has no place for these fields of sessions, and did not keep them", file.dropped_fields)
    _name_fields("ADK lacks these fields of events, so only rows and exports have them", file.unknown_fields)
    if counts["ahead"] or counts["keys_kept"]:
        kept = counts["ahead"], counts["keys_kept"]
        logger.warning("The store is newer than the file in %s sessions and %s user: or app: keys, which stay.", *kept)
    return {"sessions": counts["sessions"], "events": counts["events"]}


def _name_fields(sentence: str, names: set[str]) -> None:
    if names:
        more = f", and {len(names) - _FIELDS_NAMED:,} more" if len(names) > _FIELDS_NAMED else ""
        logger.warning("%s: %s%s.", sentence, ", ".join(map(repr, sorted(names)[:_FIELDS_NAMED])), more)


async def _check(store: Store, file: SessionFile, shared: Spool[FileState], replace: bool, step: Progress) -> int:
    """Reads the whole file, and writes nothing. Fills `shared`, and returns the number of sessions."""

    def compare(tx: Transaction, spooled: sources.SpooledSession) -> None:
        if head := tx.first(reading.THIS_HEAD, spooled.session.key.where):
            require_agreement(tx, store.codec, spooled.session, spooled.events(), head.seq)

    seen, differing, named = set(), 0, []
    for item in file:
        if isinstance(item, FileState):
            shared.extend([item] if item.values else [])
            continue
        if (key_hash := hash_of("\0".join(item.key))) in seen:
            raise file.refusal(f"the {item.key} is in the file twice; import its copies one at a time")
        seen.add(key_hash)
        with sources.spooled(item) as spooled:
            try:
                await store.database.read(functools.partial(compare, spooled=spooled))
            except SessionDiffers as how:
                differing += 1
                named += [f"The store has the {item.key}, and {how}."] if differing <= _SESSIONS_NAMED else []
        step.advance(1)
    if differing and not replace:
        more = [f"{differing - len(named):,} more differ."] if differing > len(named) else []
        raise InvalidInputError(" ".join([*named, *more, f"{_IF_IT_DIFFERS}. Nothing was imported."]))
    return len(seen)


async def _import_session(store: Store, session: FileSession, replace: bool) -> dict[str, int]:
    with sources.spooled(session) as spooled:
        write = functools.partial(
            _store_session, codec=store.codec, spooled=spooled, first=SessionVersion.new(store.codec)
        )
        while True:
            try:
                return await store.write_in_phase(write)
            except SessionDiffers as how:
                if not replace:
                    raise InvalidInputError(f"It was written to meanwhile, and {how}. {_IF_IT_DIFFERS}.") from None
            await store.delete(session.key)
            replace = False


def _store_session(
    tx: Transaction, phase: str | None, codec: Codec, spooled: sources.SpooledSession, first: SessionVersion
) -> dict[str, int]:
    """`first` is the version of a new session. Its origin shows an earlier try that did commit."""
    session, table = spooled.session, STATE_TABLES[Scope.SESSION]
    key, values = session.key, session.state.values
    if head := writing.lock_head(tx, key):
        before, differing = head.version, require_agreement(tx, codec, session, spooled.events(), head.version.seq)
    else:
        before, differing = first, set(values)
        writing.insert_session(tx, key, first, session.create_time, session.update_time, phase)
    if before.seq > session.length:
        return {"ahead": 1}
    version = _insert_events(tx, codec, spooled, before)
    if head and differing and version == before:  # The handles that have the old state must become stale.
        checksums.make_handles_stale(tx, codec, key, version)
    if differing or version != before:
        table.store(tx, codec, _state_rows(codec, session.state))
        gone = sorted(differing - values.keys())
        tx.execute_many(table.delete_entry, [key.where | {"item": hash_of(name)} for name in gone])
    if session.runs and (version != before or _has_only_earlier_runs(tx, session)):
        run_records.replace(tx, codec, key, version.origin, session.runs)
    created = before.origin == first.origin
    return {"sessions": int(created), "events": session.length - (0 if created else before.seq)}


def _has_only_earlier_runs(tx: Transaction, session: FileSession) -> bool:
    last = run_rows.last(tx, session.key)
    return last is None or (last.end_time is not None and last.number < session.runs[-1].number)


def _insert_events(
    tx: Transaction, codec: Codec, spooled: sources.SpooledSession, version: SessionVersion
) -> SessionVersion:
    """Inserts those after `version`, and returns the version that they lead to."""
    session, read = spooled.session, 0
    histories: Histories = {}
    for batch in spooled.batches:
        if new := batch[version.seq - read :]:
            numbered = list(enumerate(new, start=version.seq + 1))
            version = version.after(codec, (event.row for event in new))
            row = writing.session_row(session.key, version, session.create_time, session.update_time)
            tx.upsert(tables.sessions, [row], writing.ADVANCING)
            writing.insert_events(tx, codec, {session.key: numbered}, histories=histories)
        read += len(batch)
    return version


def _state_rows(codec: Codec, state: FileState) -> list[dict[str, Any]]:
    table, first = STATE_TABLES[state.scope], first_ordinal(state.scope, 0)
    dated = sorted(zip(codec.encode_state(state.values), state.times, strict=True))
    return [row for entry, when in dated for row in table.rows(state.owner, [entry], first, when)]


def _store_shared(tx: Transaction, codec: Codec, state: FileState) -> int:
    """A `user:` or `app:` key keeps its stored value if that is newer. Returns how many of those differ."""
    table, kept = STATE_TABLES[state.scope], 0
    stored = {row.name_hash: row for row in tx.rows(_LOCKED_ENTRIES[state.scope], where(state.owner))}
    absent, newer = [], []
    for row in _state_rows(codec, state):
        if (ours := stored.get(row["name_hash"])) is None:
            absent.append(row)
        # A key that was copied from ADK's tables has no update time, and is kept.
        elif row["update_time"] >= (math.inf if ours.update_time is None else ours.update_time):
            newer.append(row)
        else:
            kept += canonical(loads(codec.decrypt_value(state.owner, ours))) != canonical(loads(row["value"]))
    # An insert, because an absent key has no lock. If a client sets it first, the transaction runs again.
    tx.insert(table.table, table.as_stored(tx, codec, absent))
    table.store(tx, codec, newer)
    return kept
