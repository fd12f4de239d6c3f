"""What `doctor` checks about an upgrade: its phase, and the fence around ADK's tables."""

from session_store.database.base import Database, Mode
from session_store.legacy.adk_tables import fence
from session_store.legacy.adk_tables.layouts import find_layout
from session_store.legacy.commands.facts import survey
from session_store.storage.faults import Fault
from session_store.storage.phases import SETTLED_PHASES, Phase

_UPGRADE = "Run `session-store upgrade URL`"


async def faults(database: Database) -> list[Fault]:
    layout, record = await find_layout(database), await survey.current_record(database)
    if record and record.phase not in SETTLED_PHASES:
        is_usable = record.phase is Phase.LIVE and layout is not None
        message = f"The move from ADK's tables is in the phase {record.phase}, so they may be newer than the store's."
        remedy = f"Next: {survey.NEXT_COMMAND[record.phase]}."
        return [Fault("unfinished-upgrade", "warning" if is_usable else "blocker", message, remedy)]
    if layout is None:
        return []
    if record is None or record.phase is Phase.DROPPED:
        message = "ADK's own tables are here without a fence. The store would not see what an old process writes there."
        return [Fault("adk-tables", "warning", message, "Stop the process that made them, and drop them.")]
    if flaw := await database.connected(lambda connection: fence.flaw(connection, database.prefix), Mode.STATEMENT):
        return [Fault("broken-fence", "damage", flaw, f"{_UPGRADE}, which puts it up again and verifies.")]
    return []
