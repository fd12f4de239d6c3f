"""Which SDK wrote ADK's tables and in which time zone, and what that rules out."""

import enum
import functools

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.database.transaction import Transaction
from session_store.errors import UpgradeError
from session_store.legacy.adk_tables import decode, times
from session_store.legacy.adk_tables.statements import OldEvent, in_batches
from session_store.legacy.preflight.finding import TIME_ZONE, Finding, blocker, blocker_if, warning
from session_store.legacy.steps import survey, zones
from session_store.legacy.steps.batches import our_sessions
from session_store.legacy.sync import pull, push
from session_store.legacy.sync.ledger import UpgradeContext
from session_store.storage.owners import SessionKey

_SAMPLED_EVENTS = 100


class Sdk(enum.Enum):
    PYTHON = enum.auto()
    TYPESCRIPT = enum.auto()
    GO = enum.auto()


_GO = blocker(
    "go-sdk",
    "ADK's Go SDK wrote these tables: their actions are JSON. This package cannot read them.",
    "Save the sessions as JSON through that SDK, and store them with `session-store import`.",
)
_TYPESCRIPT = warning(
    "typescript-sdk",
    "ADK's TypeScript SDK wrote these tables. Its milliseconds become seconds, which it would misread.",
    "Stop that application and upgrade without --live. Once the store has taken writes, there is no rollback.",
)


def _sdk_of(row: decode.OldRow) -> Sdk:
    return Sdk.GO if decode.is_from_go(row) else Sdk.TYPESCRIPT if decode.is_from_typescript(row) else Sdk.PYTHON


async def writer(database: Database, context: UpgradeContext) -> Sdk:
    """Judged by the first and the newest events. A few of Go's rows among others are only unreadable rows."""
    old = context.old
    some = sa.select(*old.event_owner, old.events.c.id, old.size).limit(_SAMPLED_EVENTS)
    newest = some.order_by(old.events.c.timestamp.desc())

    def sample(tx: Transaction) -> set[Sdk]:
        events = [OldEvent(SessionKey.of(row), row.id, None, row.size) for row in (*tx.rows(some), *tx.rows(newest))]
        return {_sdk_of(row) for batch in in_batches(events) for row in old.rows(tx, batch).values()}

    found = await database.read(sample)
    return Sdk.GO if found == {Sdk.GO} else Sdk.TYPESCRIPT if Sdk.TYPESCRIPT in found else Sdk.PYTHON


async def findings(database: Database, context: UpgradeContext) -> list[Finding]:
    """For `status`. A zone that an earlier command has recorded is only a warning."""
    sdk = await writer(database, context)
    if sdk is Sdk.GO:
        return [_GO]
    found = [_TYPESCRIPT] if sdk is Sdk.TYPESCRIPT else []
    if contradiction := await zones.contradiction(database, context):
        record = await survey.current_record(database)
        accepted = record and record.timezone and times.zone_named(record.timezone) == context.zone
        found.append(blocker_if(not accepted, TIME_ZONE, *contradiction))
    return found


async def check_writer(database: Database, context: UpgradeContext, *, live: bool) -> list[str]:
    """Notes for the report. Raises if the tables' SDK rules this upgrade out."""
    sdk = await writer(database, context)
    if refusal := _GO if sdk is Sdk.GO else _TYPESCRIPT if sdk is Sdk.TYPESCRIPT and live else None:
        raise UpgradeError(f"{refusal.message} Nothing was changed. {refusal.remedy}")
    return [_TYPESCRIPT.message] if sdk is Sdk.TYPESCRIPT else []


async def refuse_writing_back(database: Database, context: UpgradeContext) -> None:
    """For TypeScript's tables. A rollback with no session to write back only lifts the fence, and may go on."""
    async for keys in our_sessions(database):
        pairs = await database.read(functools.partial(pull.read_pairs, context=context, keys=keys, lock=False))
        for key in (key for key in keys if push.is_ahead(pairs[key])):
            raise UpgradeError(
                f"{_TYPESCRIPT.message} So the {key}, which has changed since the upgrade, cannot be written back. "
                "Stay on the store, or export and delete the changed sessions and repeat the command."
            )
