"""Finds out which SDK wrote the tables. Another than Python's is upgraded only with a restart, or not at all."""

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.transaction import Transaction
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables import decode, times
from session_store.legacy.adk_tables.statements import OldEvent, in_batches
from session_store.legacy.commands.facts import survey, zones
from session_store.legacy.preflight.finding import TIME_ZONE, Finding, blocker, blocker_if, warning
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage.owners import SessionKey

_SAMPLED_EVENTS = 100


_ONLY_WITH_A_RESTART = (
    "Stop that application and upgrade without --live. Once the store has taken writes, there is no rollback."
)
_FINDINGS = {
    decode.Writer.JSON_ACTIONS: blocker(
        "go-sdk",
        "`events.actions` holds JSON and not a pickle, as ADK's Go SDK and some services for Java write it. "
        "This package cannot read that layout.",
        "Load each session through that service, save it as JSON, and store it with `session-store import`.",
    ),
    decode.Writer.TYPESCRIPT: warning(
        "typescript-sdk",
        "ADK's TypeScript SDK wrote these tables. It counts time in milliseconds, and would misread the store's "
        "seconds.",
        _ONLY_WITH_A_RESTART,
    ),
    decode.Writer.CAMEL_CASE: warning(
        "other-sdk",
        "The events in these tables have camelCase keys, as services for Java write them. Such a service would "
        "misread the store's snake_case.",
        _ONLY_WITH_A_RESTART,
    ),
}


async def other_sdk(database: Database, context: UpgradeContext) -> Finding | None:
    """None for Python's. It samples the first and the newest events. If only some are unreadable, the copy says so."""
    old = context.old
    some = sa.select(*old.event_owner, old.events.c.id, old.size).limit(_SAMPLED_EVENTS)
    newest = some.order_by(old.events.c.timestamp.desc())

    def sample(tx: Transaction) -> set[decode.Writer]:
        events = [OldEvent(SessionKey.of(row), row.id, None, row.size) for row in (*tx.rows(some), *tx.rows(newest))]
        return {decode.writer_of(row) for batch in in_batches(events) for row in old.rows(tx, batch).values()}

    found = await database.read(sample)
    if len(found) > 1:
        found.discard(decode.Writer.JSON_ACTIONS)
    return next((finding for writer, finding in _FINDINGS.items() if writer in found), None)


async def findings(database: Database, context: UpgradeContext) -> list[Finding]:
    """What `status` says about the SDK and the time zone. A zone that was forced earlier is only a warning."""
    sdk = await other_sdk(database, context)
    found = [sdk] if sdk else []
    if sdk and sdk.is_blocker:
        return found
    if objection := (await zones.judge(database, context)).objection:
        record = await survey.current_record(database)
        accepted = record and record.timezone and times.zone_named(record.timezone) == context.zone
        found.append(blocker_if(not accepted, TIME_ZONE, *objection))
    return found


async def check_sdk(database: Database, context: UpgradeContext, *, live: bool) -> list[str]:
    """Notes for the report. Raises if the tables' SDK rules this upgrade out."""
    sdk = await other_sdk(database, context)
    if sdk and (sdk.is_blocker or live):
        raise UpgradeError(f"{sdk.message} Nothing was changed. {sdk.remedy}")
    return [sdk.message] if sdk else []
