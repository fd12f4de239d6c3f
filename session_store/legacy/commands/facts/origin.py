"""Finds out which of ADK's SDKs wrote the tables. Go's cannot be upgraded, and TypeScript's only with a restart."""

import enum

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


class Sdk(enum.Enum):
    PYTHON = enum.auto()
    TYPESCRIPT = enum.auto()
    GO = enum.auto()


_GO = blocker(
    "go-sdk",
    "ADK's Go SDK wrote these tables: `events.actions` holds JSON and not a pickle. This package cannot read them.",
    "Save the sessions as JSON through that SDK, and store them with `session-store import`.",
)
TYPESCRIPT = warning(
    "typescript-sdk",
    "ADK's TypeScript SDK wrote these tables. It counts time in milliseconds, and would misread the store's seconds.",
    "Stop that application and upgrade without --live. Once the store has taken writes, there is no rollback.",
)


def _sdk_of(row: decode.OldRow) -> Sdk:
    return Sdk.GO if decode.is_from_go(row) else Sdk.TYPESCRIPT if decode.is_from_typescript(row) else Sdk.PYTHON


async def sdk_of_tables(database: Database, context: UpgradeContext) -> Sdk:
    """Samples the first and the newest events. If only some are Go's, the copy reports those as unreadable."""
    old = context.old
    some = sa.select(*old.event_owner, old.events.c.id, old.size).limit(_SAMPLED_EVENTS)
    newest = some.order_by(old.events.c.timestamp.desc())

    def sample(tx: Transaction) -> set[Sdk]:
        events = [OldEvent(SessionKey.of(row), row.id, None, row.size) for row in (*tx.rows(some), *tx.rows(newest))]
        return {_sdk_of(row) for batch in in_batches(events) for row in old.rows(tx, batch).values()}

    found = await database.read(sample)
    return Sdk.GO if found == {Sdk.GO} else Sdk.TYPESCRIPT if Sdk.TYPESCRIPT in found else Sdk.PYTHON


async def findings(database: Database, context: UpgradeContext) -> list[Finding]:
    """What `status` says about the SDK and the time zone. A zone that was forced earlier is only a warning."""
    sdk = await sdk_of_tables(database, context)
    if sdk is Sdk.GO:
        return [_GO]
    found = [TYPESCRIPT] if sdk is Sdk.TYPESCRIPT else []
    if objection := (await zones.judge(database, context)).objection:
        record = await survey.current_record(database)
        accepted = record and record.timezone and times.zone_named(record.timezone) == context.zone
        found.append(blocker_if(not accepted, TIME_ZONE, *objection))
    return found


async def check_sdk(database: Database, context: UpgradeContext, *, live: bool) -> list[str]:
    """Notes for the report. Raises if the tables' SDK rules this upgrade out."""
    sdk = await sdk_of_tables(database, context)
    if refusal := _GO if sdk is Sdk.GO else TYPESCRIPT if sdk is Sdk.TYPESCRIPT and live else None:
        raise UpgradeError(f"{refusal.message} Nothing was changed. {refusal.remedy}")
    return [TYPESCRIPT.message] if sdk is Sdk.TYPESCRIPT else []
